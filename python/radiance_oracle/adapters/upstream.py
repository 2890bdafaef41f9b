"""What the adapters share: finding a function in the user's installation, and reshaping operands for it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._native import Decline
from ..call import Call


class Upstream:
    """A function of another package, given as every "module:name" at which some version keeps it.

    Where the capture hook binds the function, these are its binding's places.
    It is imported on first use. A call that the package's own checks refuse is declined.
    """

    def __init__(self, *places: str) -> None:
        self._places = places
        self._package = places[0].partition(".")[0]

    @functools.cached_property
    def _function(self) -> Callable[..., Any] | None:
        for place in self._places:
            module, _, name = place.partition(":")
            try:
                function: Callable[..., Any] | None = getattr(importlib.import_module(module), name, None)
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise
            else:
                if function is not None:
                    return function
        return None

    def exists(self) -> bool:
        return self._function is not None

    def takes(self, argument: str) -> bool:
        return self._function is not None and argument in inspect.signature(self._function).parameters

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._function is None:
            raise Decline(f"this version of {self._package} has no {self._places[0].partition(':')[2]}")
        try:
            return self._function(*arguments, **keywords)
        except (AssertionError, ValueError, NotImplementedError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals["__name__"].startswith(f"{self._package}."):
                raise
            raise Decline(f"{frame.f_code.co_name} refuses it: {error}") from error


def batch(tensor: torch.Tensor) -> torch.Tensor:
    """A dense batch of one, the form in which chunked kernels take packed sequences."""
    return tensor.contiguous().unsqueeze(0)


def with_pad_rows(live: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """Extends a result that has only the leading rows of `output`."""
    return torch.cat([live, live.new_zeros((len(output) - len(live), *live.shape[1:]))])


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """An aligned copy, with dense strides even on axes of size 1."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


@contextlib.contextmanager
def pool_or_copy(call: Call, pool: torch.Tensor, *, as_it_is: bool) -> Iterator[torch.Tensor]:
    """The pool itself, or for a kernel that cannot be told its strides, a dense copy that is written back."""
    if as_it_is:
        yield pool
        return
    if "slot_reach=2^" in call.case:
        raise Decline("the kernel does not take this pool's strides, and its unmapped slots forbid a copy")
    copy = dense(pool)
    yield copy
    pool.copy_(copy)


def state_with_dense_slots(call: Call) -> contextlib.AbstractContextManager[torch.Tensor]:
    """Of a state's strides, the decode kernels take only that of the slots."""
    return pool_or_copy(call, call.state, as_it_is=call.state[0].is_contiguous())
