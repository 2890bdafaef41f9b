"""Calls a Python kernel on behalf of the C++ harness, and learns which variants of the op it serves."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping

import torch

from . import _native
from .call import Call
from .declare import Kernel, Narrowing
from .formats import DTYPES
from .memory import TorchMemory

# A kernel has one way of padding, so other values than the default must be declared.
_CONVENTIONS = ("null_slot", "pad_rows")


class Relearned(BaseException):
    """The kernel serves other cases than was assumed, so the run starts again."""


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
    """A kernel on a device.

    A function that never reads `call.activation` can only be a kernel for the default activation, and one that never
    looks at `call.beta` has its own idea of that output's dtype. With `learns`, cases keep to what it shows of itself.
    """

    def __init__(
        self, kernel: Kernel, memory: TorchMemory, *, learns: bool, on_return: Callable[[], None] = lambda: None
    ) -> None:
        self.name = kernel.name
        self._kernel = kernel
        self._memory = memory
        self._op = _native.find_op(kernel.op)
        self._learns = learns
        self._on_return = on_return
        self._read: set[str] = set()
        self._output_formats: Narrowing = {}
        undeclared = [param for param in self._op.params if param.name not in kernel.serves]
        self._conventions = {param.name: [param.default] for param in undeclared if param.name in _CONVENTIONS}
        self._unread = {
            param.name: [param.default]
            for param in undeclared
            if learns
            and param.type != "real"
            and param.name not in _CONVENTIONS
            and len(set(self._op.settings[param.name])) > 1
        }

    def native(self, unless_declared: Narrowing | None = None) -> _native.Kernel:
        kernel = self._kernel
        serves = (unless_declared or {}) | self._conventions | self._unread | self._output_formats | kernel.serves
        return _native.Kernel(kernel.name, kernel.op, self._launch, kernel.recipe, serves, list(kernel.laws))

    def notes(self) -> list[str]:
        """What was left untested without the user's asking."""
        name = self.name
        return [
            *(
                f"{name} never reads call.{param}, so only {value} was tested"
                for param, (value,) in self._unread.items()
            ),
            *(f"{name} sets its own {choice}: {value}" for choice, (value,) in self._output_formats.items()),
        ]

    def _launch(self, operands: Mapping[str, torch.Tensor], params: Mapping[str, str], case: str) -> None:
        # The kernel gets views of its own, so that an in-place squeeze or transpose leaves ours as they are.
        values: dict[str, object] = dict.fromkeys(spec.name for spec in self._op.operands)
        values |= {name: operand.detach() for name, operand in operands.items()}
        values |= {param.name: _natural(param, params[param.name]) for param in self._op.params}
        call = Call(self._op.name, case, values, self._memory.stream(), self._read)
        with torch.no_grad(), _compiling_every_shape():
            result = self._call(call, operands.values())
            self._on_return()
            self._store(result, operands)
        self._relearn_params()

    def _call(self, call: Call, operands: Iterable[torch.Tensor]) -> object:
        try:
            return self._kernel.function(call)
        except (Exception, SystemExit) as error:
            # A kernel that declines the default of a parameter may serve its other values.
            self._relearn_params()
            if isinstance(error, _native.Decline):
                raise
            if isinstance(error, torch.OutOfMemoryError) and any(map(_reaches_far, operands)):
                raise _native.Decline("there is no room for a copy of an operand with far rows or slots") from None
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            raise KernelError("".join(traceback.format_exception(type(error), error, frames))) from None

    def _relearn_params(self) -> None:
        if self._unread.keys() & self._read:
            self._unread = {name: value for name, value in self._unread.items() if name not in self._read}
            raise Relearned

    def _store(self, result: object, operands: Mapping[str, torch.Tensor]) -> None:
        copies = []
        for name, tensor in self._by_name(result).items():
            target = operands[name]
            if not isinstance(tensor, torch.Tensor):
                raise KernelError(f"the kernel returned {type(tensor).__name__} for {name}, not a tensor")
            if tensor.dtype != target.dtype:
                self._relearn_format(name, tensor.dtype, operands)
            if (tensor.dtype, tensor.shape) != (target.dtype, target.shape):
                raise KernelError(
                    f"the kernel returned {name} as {tensor.dtype} of shape {list(tensor.shape)}; "
                    f"it must be {target.dtype} of shape {list(target.shape)}"
                )
            copies.append((target, tensor))
        if copies:
            # The kernel may have filled its result on a stream of its own.
            self._memory.settle()
        # A result may be a view of another operand.
        for target, tensor in [(target, tensor.clone()) for target, tensor in copies]:
            target.copy_(tensor)

    def _by_name(self, result: object) -> Mapping[str, object]:
        written = [spec.name for spec in self._op.operands if spec.direction != "input"]
        outputs = [spec.name for spec in self._op.operands if spec.direction == "output"]
        if result is None:
            return {}
        if isinstance(result, torch.Tensor) and len(outputs) == 1:
            return {outputs[0]: result}
        if not isinstance(result, Mapping):
            raise KernelError(
                f"the kernel returned a {type(result).__name__}; "
                f"return a dict with the keys {', '.join(outputs)}, or write in place and return None"
            )
        for name in result.keys() - written:
            raise KernelError(f"the kernel returned {name!r}, but {self._op.name} writes {', '.join(written)}")
        return result

    def _relearn_format(self, output: str, dtype: torch.dtype, operands: Mapping[str, torch.Tensor]) -> None:
        formats = {spec.name: spec.format for spec in self._op.operands}
        choice = formats[output]
        is_settled = choice in self._kernel.serves or choice in self._output_formats
        if not self._learns or is_settled or output in self._read or list(formats.values()).count(choice) > 1:
            return
        # A value of the choice is a format, or another choice that some operand follows.
        meanings = DTYPES | {formats[name]: operand.dtype for name, operand in operands.items()}
        for value in self._op.settings.get(choice, ()):
            if choice.endswith("_dtype") and meanings.get(value) == dtype:
                self._output_formats[choice] = [value]
                raise Relearned
