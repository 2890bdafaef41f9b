"""Calls a Python kernel on behalf of the C++ harness."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping

import torch

from . import _native
from .call import Call
from .declare import Kernel
from .formats import DTYPES
from .memory import TorchMemory

# A kernel has one way of padding, so other values than the default must be declared.
_CONVENTIONS = ("null_slot", "pad_rows")


class KernelError(Exception):
    """Fails the case. The message goes into the report."""


def _natural(param: _native.Param, text: str) -> str | int | float:
    if param.type == "real":
        return float(text)
    # A switch is a word parameter with the values 0 and 1, and "0" would be true.
    return int(text) if param.type == "integer" or text.isdigit() else text


def _compiling_every_shape() -> contextlib.AbstractContextManager[object]:
    """After 8 shapes torch.compile would fall back to eager mode, and so leave the compiled kernel untested."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return contextlib.nullcontext()
    return dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def _reaches_far(operand: torch.Tensor) -> bool:
    return operand.untyped_storage().nbytes() >= 1 << 31


class Binding:
    """A kernel on a device."""

    def __init__(self, kernel: Kernel, memory: TorchMemory) -> None:
        self.function = kernel.function
        self.before_call: Callable[[], None] = lambda: None
        self._kernel = kernel
        self._memory = memory
        self._op = _native.find_op(kernel.op)

    def native(self) -> _native.Kernel:
        kernel = self._kernel
        serves = {param.name: [param.default] for param in self._op.params if param.name in _CONVENTIONS}
        return _native.Kernel(kernel.name, kernel.op, self._launch, kernel.recipe, serves | kernel.serves, kernel.laws)

    def _launch(self, operands: Mapping[str, torch.Tensor], params: Mapping[str, str], case: str) -> dict[str, str]:
        # The kernel gets views of its own, so that an in-place squeeze or transpose leaves ours as they are.
        values: dict[str, object] = dict.fromkeys(spec.name for spec in self._op.operands)
        values |= {name: operand.detach() for name, operand in operands.items()}
        natural = getattr(self._kernel.op, "natural", _natural)
        values |= {param.name: natural(param, params[param.name]) for param in self._op.params}
        call = Call(self._op.name, case, values, self._memory.stream())
        self.before_call()
        with torch.no_grad(), _compiling_every_shape():
            result = self._call(call, operands.values())
            self._memory.shared.has_returned = True
            return self._store(result, operands)

    def _call(self, call: Call, operands: Iterable[torch.Tensor]) -> object:
        try:
            return self.function(call)
        except _native.Decline:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, torch.OutOfMemoryError) and any(map(_reaches_far, operands)):
                raise _native.Decline("there is no room for a copy of an operand with far rows or slots") from None
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            raise KernelError("".join(traceback.format_exception(type(error), error, frames))) from None

    def _store(self, result: object, operands: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """Gives the formats of the results that were narrower than their buffers."""
        copies = []
        narrower = {}
        for name, tensor in self._by_name(result).items():
            target = operands[name]
            if not isinstance(tensor, torch.Tensor):
                raise KernelError(f"the kernel returned {type(tensor).__name__} for {name}, not a tensor")
            if tensor.shape != target.shape or not self._allows(name, tensor.dtype, operands):
                raise KernelError(
                    f"the kernel returned {name} as {tensor.dtype} of shape {list(tensor.shape)}; "
                    f"it must be {target.dtype} of shape {list(target.shape)}"
                )
            copies.append((target, tensor))
            if tensor.dtype != target.dtype and tensor.itemsize <= target.itemsize:
                narrower[name] = next(word for word, dtype in DTYPES.items() if dtype == tensor.dtype)
        if copies:
            # The kernel may have filled its result on a stream of its own.
            self._memory.settle()
        # A result may be a view of another operand.
        for target, tensor in [(target, tensor.clone()) for target, tensor in copies]:
            target.copy_(tensor)
        return narrower

    def _by_name(self, result: object) -> Mapping[str, object]:
        written = [spec.name for spec in self._op.operands if spec.direction != "input"]
        outputs = [spec.name for spec in self._op.operands if spec.direction == "output"]
        if result is None:
            return {}
        # A kernel of a traced op returns what its function does.
        returned: Mapping[str, str] = getattr(self._kernel.op, "returned", {name: name for name in outputs})
        listed = [result] if isinstance(result, torch.Tensor) else result
        if isinstance(listed, (tuple, list)) and len(listed) == len(returned):
            return dict(zip(returned.values(), listed, strict=True))
        if not isinstance(result, Mapping):
            raise KernelError(
                f"the kernel returned a {type(result).__name__}; "
                f"return a dict with the keys {', '.join(outputs)}, or write in place and return None"
            )
        result = {returned.get(name, name): tensor for name, tensor in result.items()}
        for name in result.keys() - written:
            raise KernelError(f"the kernel returned {name!r}, but {self._op.name} writes {', '.join(written)}")
        return result

    def _allows(self, output: str, dtype: torch.dtype, operands: Mapping[str, torch.Tensor]) -> bool:
        """An output with a choice of dtype to itself may be returned in any of them, unless that is declared."""
        if dtype == operands[output].dtype:
            return True
        formats = {spec.name: spec.format for spec in self._op.operands}
        choice = formats[output]
        if choice in self._kernel.serves or list(formats.values()).count(choice) > 1 or not dtype.is_floating_point:
            return False
        # A value of the choice is a format, or another choice that some operand follows.
        meanings = DTYPES | {formats[name]: operand.dtype for name, operand in operands.items()}
        return any(meanings.get(value) == dtype for value in self._op.settings.get(choice, ()))
