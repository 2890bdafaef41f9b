"""Watches the torch calls that a user's function makes, as it is traced and whenever its trace is used again."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .._native import InputError
from .reductions import attention

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_READERS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__", "is_nonzero")
_ON_VALUES = "control flow or a shape depends on a tensor's values; use torch.where, or pass a Python number"
_PLAIN = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Torch 2.7's own reads the values."""
    if num_classes < 0:
        raise InputError("give num_classes, since the shape would depend on a tensor's values")
    return (tensor[..., None] == torch.arange(num_classes, device="cpu")).long()


def _search_sorted(
    edges: torch.Tensor, x: torch.Tensor, *, right: bool = False, side: str = "", out_int32: bool = False
) -> torch.Tensor:
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], torch.as_tensor(x)[..., None]
    return (edges <= x if right or side == "right" else edges < x).sum(
        -1, dtype=torch.int32 if out_int32 else torch.int64
    )


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.scaled_dot_product_attention: attention,
    torch.nn.functional.one_hot: _one_hot,
    torch.searchsorted: _search_sorted,
    torch.Tensor.cuda: torch.Tensor.cpu,
}


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refusal(place: str, cause: object) -> InputError:
    """`place` is FILE:LINE and the name of what was called there."""
    line, _, name = place.rpartition(" ")
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number or 0)).strip()
    return InputError(f"cannot trace {name} at {line}: {cause}" + (f"\n    {source}" if source else ""))


def _fingerprint(value: Any) -> Any:
    """Equal only for arguments that mean the same."""
    if isinstance(value, torch.Tensor):
        return torch.Tensor, id(value)
    if isinstance(value, (list, tuple, slice, dict)):
        parts = (
            (value.start, value.stop, value.step)
            if isinstance(value, slice)
            else value.items()
            if isinstance(value, dict)
            else value
        )
        return type(value), *map(_fingerprint, parts)
    return repr(value) if isinstance(value, _PLAIN) else object()


class Recording(TorchFunctionMode):
    """Keeps the trace on the CPU, notes where each node came from, and logs the calls."""

    def __init__(self, arguments: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.log: list[tuple[Any, Any, Any]] = []
        self.traced = {id(tensor) for tensor in arguments}
        self.constants: dict[int, tuple[torch.Tensor, torch.Tensor, Any]] = {}
        """By id: each tensor that the function closes over, its stand-in on the CPU, and its shape and dtype."""

    def _on_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda")):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or id(value) in self.traced:
            return value
        if id(value) not in self.constants:
            with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
                self.constants[id(value)] = (
                    value,
                    torch.empty(value.shape, dtype=value.dtype, device="cpu"),
                    (value.shape, value.dtype),
                )
        return self.constants[id(value)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        place = f"{_users_line()} {name}"
        own_args, own_kwargs = pytree.tree_map(self._on_cpu, (args, kwargs or {}))
        own = _STAND_INS.get(func, func)
        try:
            if name in _READERS:
                raise DataDependentOutputException(func)  # type: ignore[arg-type]
            result = own(*own_args, **own_kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            raise refusal(place, _ON_VALUES) from None
        except (InputError, RuntimeError) as error:
            raise refusal(place, error) from None
        for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
            if node.meta.setdefault("place", place) is not place:
                break
        self.traced.update(id(leaf) for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.log.append((func, _fingerprint((args, kwargs or {})), result))
        return result


class Stale(BaseException):
    """The function no longer does what was traced, as when a variable that it closes over has changed."""


class Replaying(TorchFunctionMode):
    """Answers each call from the log, with no tensor work, for as long as the function makes the same calls."""

    def __init__(self, log: Sequence[tuple[Any, Any, Any]]) -> None:
        super().__init__()
        self.rest = iter(log)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        logged, fingerprint, result = next(self.rest, (None, None, None))
        if logged != func or fingerprint != _fingerprint((args, kwargs or {})):
            raise Stale
        return result
