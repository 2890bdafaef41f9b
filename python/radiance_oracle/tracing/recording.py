"""What `@capture(function)` records of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._native import InputError
from ..capture.plan import Plan, Unsupported, describe, scalar
from .close import outputs_among
from .trace import name_of, signature_of, trace


def _matched(reference: Callable[..., Any], arguments: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The reference's arguments, each by its name or else by its place, and the kernel's that were left over."""
    wanted, given = list(signature_of(reference).parameters), list(arguments)
    sources = {name: name for name in wanted if name in arguments}
    sources |= {
        name: other for name, other in zip(wanted, given, strict=False) if name not in arguments and other not in wanted
    }
    return {name: arguments[source] for name, source in sources.items()}, arguments.keys() - sources.values()


def planner(
    reference: Callable[..., Any], written: Sequence[str], names: Mapping[str, str | None], params: Mapping[str, Any]
) -> Callable[[dict[str, Any]], list[Plan]]:
    def plan(given: dict[str, Any]) -> list[Plan]:
        arguments = {names.get(name, name) or "": value for name, value in given.items()}
        buffers = {
            name: arguments.pop(name)
            for name in ("", "self", *written)
            if name in arguments and name not in signature_of(reference).parameters
        }
        keywords, unused = _matched(reference, arguments)
        keywords |= params
        try:
            traced, inputs = trace(reference, (), keywords)
        except InputError as error:
            raise Unsupported(str(error)) from None

        def results(result: Any) -> Mapping[str, torch.Tensor]:
            changed = {name: inputs[name] for name in traced.outputs if name not in traced.returned.values()}
            if result is None or not traced.returned:
                result = [(buffers | inputs).get(name) for name in written if traced.returned]
            try:
                return outputs_among(
                    {**result, **changed} if isinstance(result, Mapping) else [result, *changed.values()],
                    traced,
                    name_of(reference),
                )
            except AssertionError as error:
                raise Unsupported(str(error)) from None

        constants = {f"constant.{name}": tensor for name, tensor in traced.constants.items()}
        scalars = {
            name: value for name, value in keywords.items() if not torch.is_tensor(value) and scalar(value) is not None
        }
        ignored = {f"ignored.arguments/{name}": describe(arguments[name]) for name in unused}
        return [
            Plan(name_of(reference), {**inputs, **constants}, results, scalars, meta=ignored, graph=traced.graph.text())
        ]

    return plan
