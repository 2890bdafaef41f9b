"""What a kernel says of itself."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ._native import InputError, find_op, intersect
from .call import Call

if TYPE_CHECKING:
    import torch

Function: TypeAlias = Callable[[Call], "Mapping[str, torch.Tensor] | torch.Tensor | None"]
Value: TypeAlias = "str | int | float | bool | torch.dtype"
Values: TypeAlias = "Value | Iterable[Value]"
Narrowing: TypeAlias = dict[str, list[str]]


def narrowing(op: str, settings: Mapping[str, Values]) -> Narrowing:
    """Spells settings as case lines do. `x_layout` stands for `x.layout`, which is no Python name."""
    described = find_op(op)
    layouts = {f"{operand.name}_layout": f"{operand.name}.layout" for operand in described.operands}
    params = {param.name for param in described.params}

    def spell(name: str, value: Value) -> str:
        words = ("0", "1") if name in params else ("no", "yes")
        return words[value] if isinstance(value, bool) else str(value)

    result = {}
    for name, values in settings.items():
        if name in ("atol", "rtol") and name not in params:
            raise InputError(f"leave out {name}: the bounds follow from the op and its inputs")
        listed = [values] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
        if not listed:
            raise InputError(f"{name} is given no value")
        result[name if name in params else layouts.get(name, name)] = [spell(name, value) for value in listed]
    return result


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function with its declarations. Calling it calls the function."""

    op: str
    function: Function
    name: str
    recipe: str = ""
    laws: Sequence[str] = ()
    serves: Narrowing = dataclasses.field(default_factory=dict)
    far_offsets: bool = True

    def __call__(self, call: Call) -> Any:
        return self.function(call)


def kernel(
    op: str,
    *,
    name: str | None = None,
    recipe: str = "",
    laws: Sequence[str] = (),
    far_offsets: bool = True,
    **serves: Values,
) -> Callable[[Function], Kernel]:
    """Declares a kernel of `op`.

    Args:
        name: What reports call it.
        recipe: The only arithmetic to accept, such as "plain" or "round-products". By default any mainstream one.
        laws: The laws that it claims, such as "graph".
        far_offsets: False for a kernel that keeps 32-bit offsets on purpose.
        **serves: The values that cases keep to: `null_slot=-1`, `pad_rows="zero"`, `channels=[64, 128]`. `where`
            takes constraints on sizes: `where="key_size == value_size"`, `where=["k % 64 == 0", "m <= 16"]`.
    """
    if not isinstance(op, str):
        raise TypeError('name the op: @kernel("gated_rmsnorm")')
    if hasattr(op, "activate"):
        op.activate()

    def declare(function: Function) -> Kernel:
        if not callable(function):
            raise TypeError(f"a kernel is a function of one argument, not {type(function).__name__}")
        if inspect.isfunction(function):
            try:
                inspect.signature(function, follow_wrapped=False).bind(None)
            except TypeError:
                raise TypeError(
                    f"{function.__name__} must take one argument, `call`, which holds the operands"
                ) from None
        bare = Kernel(op, function, getattr(function, "__name__", type(function).__name__))
        earlier = function if isinstance(function, Kernel) else bare
        if earlier.op != op:
            raise InputError(f"{earlier.name} is a kernel of {earlier.op}, not of {op}")
        return Kernel(
            op,
            earlier.function,
            name or earlier.name,
            recipe or earlier.recipe,
            ((laws,) if isinstance(laws, str) else tuple(laws)) or earlier.laws,
            intersect(find_op(op), earlier.serves, narrowing(op, serves)),
            far_offsets and earlier.far_offsets,
        )

    return declare


def declared(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The same kernels, each with a name of its own that a schedule can hold."""
    if not kernels:
        raise InputError("no kernel was given")
    named: dict[str, Kernel] = {}
    for number, each in enumerate(kernels, 1):
        if not isinstance(each, Kernel):
            raise InputError(f'{each!r} is no declared kernel; put @radiance_oracle.kernel("OP") before its function')
        name = re.sub(r"[\s;#]", "_", each.name)
        while name in named:
            name += f".{number}"
        named[name] = dataclasses.replace(each, name=name)
    return list(named.values())
