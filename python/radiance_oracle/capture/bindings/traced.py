"""Plans whose reference is a torch function. They need the whole package, so the zipapp gives none."""

from __future__ import annotations

import copy
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..plan import Plan, scalar
from ..recorder import process

_untraceable: set[str] = set()


class Named:
    """The tracer takes an op's name and its operands' names from the function."""

    def __init__(self, name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.__name__, self._function = name, function
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in arguments]
        )

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**arguments)


def traced(
    name: str, reference: Callable[..., Any], arguments: dict[str, Any], results: Callable[[Any], Any] = lambda r: r
) -> list[Plan]:
    """`results` turns what the kernel returns into what the reference does."""
    if name in _untraceable or importlib.util.find_spec("radiance_oracle") is None:
        return []
    process.watcher.thread.is_tracing = True
    try:
        from radiance_oracle.tracing.recording import planner

        (plan,) = planner(Named(name, reference, arguments), (), {}, {})(arguments)
    except Exception:
        _untraceable.add(name)
        raise
    finally:
        process.watcher.thread.is_tracing = False
    return [Plan(plan.op, plan.inputs, lambda result: plan.outputs(results(result)), plan.params, graph=plan.graph)]


def _stand_in(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Whatever the definition stores in its module while it is traced must not reach the program."""
    twin = copy.copy(module)
    for table in ("_parameters", "_buffers"):
        vars(twin)[table] = {name: tensors.get(name, own) for name, own in vars(module)[table].items()}
    vars(twin)["_modules"] = {name: _stand_in(child, {}) for name, child in module.named_children()}
    return twin


def by_definition(module: nn.Module, method: str, positional: Any, keywords: Any) -> list[Plan]:
    """Judges a module that is one op by one of its own methods."""
    if not hasattr(module, method) or any(True for child in module.children() for _ in child.parameters()):
        return []
    given = inspect.signature(getattr(module, method)).bind(*positional, **keywords).arguments
    if not all(value is None or isinstance(value, Tensor) or scalar(value) is not None for value in given.values()):
        return []
    own: dict[str, Tensor] = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])

    def reference(**arguments: Any) -> Any:
        twin = _stand_in(module, {name: arguments[name] for name in own if name not in given})
        return getattr(twin, method)(**{name: arguments[name] for name in given})

    return traced(type(module).__name__, reference, {**given, **own, **given})
