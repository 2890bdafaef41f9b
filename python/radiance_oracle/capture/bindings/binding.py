"""Ties a function or class of another package, by its full name, to the op that it computes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

from ..plan import Plan, Unsupported

Kind = Literal["function", "module", "torch", "patch"]

BINDINGS: list[Binding] = []
# Among the harmless arguments: whatever the function does not name, unless it is a tensor.
OTHER_OPTIONS = "**"


@functools.cache
def signature_of(function: Any) -> inspect.Signature:
    """Hub kernels turn a function into a module."""
    return inspect.signature(getattr(function, "forward", function))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclasses.dataclass(frozen=True)
class Binding:
    """`plan` turns a call's arguments into plans. It gives none if it cannot confirm what the call means.

    Kind       A place names                     `plan` takes
    function   a function or a method            arguments by their names; `module` and `function` say what was called
                                                 or `function`, and all its `arguments` as a dict
    module     the class that defines `forward`  the module, then its arguments
    torch      a function or op of torch         its arguments
    patch      a function to replace             that function. It returns the replacement
    """

    kind: Kind
    ops: str
    places: tuple[str, ...]
    """Each is "module:name", and may hold globs."""
    plan: Callable[..., Any]
    harmless: frozenset[str]
    """Any other argument that `plan` does not take must have its default."""
    is_stage: bool
    """It is recorded even within a call that is, because its own verdict is sharper."""
    prepare: Callable[[Any], object]
    """Is shown each function or class as its module is loaded."""

    def plan_in_order(self, /, *positional: Any, **keywords: Any) -> list[Plan]:
        try:
            signature_of(self.plan).bind(*positional, **keywords)
        except TypeError:
            return []
        return self.plan(*positional, **keywords)

    def plan_by_name(self, function: Any, module: Any, arguments: dict[str, Any]) -> list[Plan]:
        taken, own = signature_of(self.plan).parameters, signature_of(function).parameters
        if "arguments" in taken:
            return self.plan(function, arguments)
        for name in arguments.keys() - taken.keys() - self.harmless:
            value, default = arguments[name], own[name].default if name in own else False
            is_plain = isinstance(value, (bool, int, float, str))
            is_option = OTHER_OPTIONS in self.harmless and name not in own and not hasattr(value, "shape")
            require(value is None or (is_plain and value == default) or is_option, f"no op has its argument {name}")
        given = {"module": module, "function": function, **arguments}
        return self.plan_in_order(**{name: value for name, value in given.items() if name in taken})


def binds(
    ops: str,
    *places: str,
    kind: Kind = "function",
    harmless: str = "",
    is_stage: bool = False,
    prepare: Callable[[Any], object] = lambda _: None,
) -> Callable[[Callable[..., Any]], Binding]:
    def register(plan: Callable[..., Any]) -> Binding:
        BINDINGS.append(Binding(kind, ops, places, plan, frozenset(harmless.split()), is_stage, prepare))
        return BINDINGS[-1]

    return register
