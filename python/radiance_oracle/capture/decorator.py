"""Records a program's own functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .plan import Plan, describe, gate_name, is_parameter
from .recorder import process
from .watcher import Function, hooked

if TYPE_CHECKING:
    from torch import Tensor


def capture(
    op: str | Callable[..., Any],
    *,
    outputs: Sequence[str] = ("out",),
    names: Mapping[str, str | None] | None = None,
    params: Mapping[str, Any] | None = None,
) -> Callable[[Function], Function]:
    """Records each call of the decorated function as a call of `op`, when the program runs under the capture command.

    Tensor arguments are inputs, and scalar or 0-d ones are parameters, by their own names; `names` renames some, or
    drops them with None. `params` are those that the function does not take. `outputs` names what it returns (a tensor,
    a tuple or a dict) or, if it returns None, the arguments that it writes.
    `state` and `conv_state` are pools.

    `op` may be a plain torch function instead. It is traced for each call, and the capture carries the graph.
    """
    if not isinstance(op, str) or hasattr(op, "function"):
        # This needs the whole package, which a container with only the zipapp lacks.
        from radiance_oracle.tracing.recording import planner

        reference: Any = getattr(op, "function", op)
        return lambda function: hooked(function, planner(reference, outputs, names or {}, params or {}), is_stage=True)

    def plan(given: dict[str, Any]) -> list[Plan]:
        import torch

        arguments = {(names or {}).get(name, name) or "": value for name, value in given.items()}
        arguments.pop("", None)
        inputs: dict[str, Tensor | None] = {}
        scalars: dict[str, Any] = {}
        ignored: dict[str, Any] = {}
        for name, value in arguments.items():
            if is_parameter(value):
                scalars[name] = value
            elif isinstance(value, torch.Tensor):
                inputs[name] = value
            elif value is not None:
                # `check` refuses the call if the op has a use for it.
                ignored[f"ignored.arguments/{name}"] = describe(value)
        if "activation" in arguments:
            scalars["activation"] = gate_name(arguments["activation"])
        slots = {"state": "slot", "conv_state": "conv_slot" if "conv_slot" in inputs else "slot"}
        pools = {pool: table for pool, table in slots.items() if pool in inputs and table in inputs}

        def results(result: Any) -> Mapping[str, Tensor | None]:
            if isinstance(result, (tuple, list)):
                return dict(zip(outputs, result, strict=False))
            if result is None or isinstance(result, Mapping):
                return result or {name: inputs.get(name) for name in outputs}
            return {outputs[0]: result}

        return [Plan(op, inputs, results, {**scalars, **(params or {})}, pools, ignored)]

    return lambda function: hooked(function, plan, is_stage=True)


def mark(**moment: int) -> None:
    """Sets the `step` or `layer` of the calls that follow, in a program where they cannot be worked out."""
    if process.recorder is not None:
        process.recorder.clock.marked.update({name: describe(value) for name, value in moment.items()})
