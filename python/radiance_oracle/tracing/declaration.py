"""Declares an op from a torch function and the shapes of its arguments."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._native import InputError
from ..formats import DTYPES
from ..references import Axis, Operand
from .shapes import Extent, Sizes, bounds_of, samples, shape_of
from .terms import format_of
from .trace import Trace, name_of, native, signature_of, trace

_SHARED = "dtype"
_active: dict[str, TracedOp] = {}


def _listed(dtypes: torch.dtype | Sequence[torch.dtype]) -> list[str]:
    return [format_of(dtype) for dtype in ([dtypes] if isinstance(dtypes, torch.dtype) else dtypes)]


def _word(value: object) -> str:
    return str(int(value)) if isinstance(value, bool) else re.sub(r"[^\w.+-]+", "_", str(value).lower()).strip("_")


class TracedOp(str):
    """The op's name, which brings its declaration along to any process that it is sent to."""

    def __new__(cls, function: Callable[..., Any], arguments: Mapping[str, Any]) -> TracedOp:
        name = re.sub(r"\W", "_", name_of(function))
        is_taken = name not in _active and any(op.name == name for op in _native.ops())
        return super().__new__(cls, f"my_{name}" if is_taken else name)

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.function = function
        self._arguments = dict(arguments)
        self._read_arguments(dict(arguments))
        self._graphs: dict[str, _native.Graph] = {}
        self._constants: dict[int, tuple[torch.Tensor, _native.HostTensor]] = {}
        self._declaration = self._declare()
        self.activate()

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedOp, (self.function, self._arguments)

    def activate(self) -> None:
        """Makes the name stand for this op, rather than for another function of that name."""
        if _active.get(self) is not self:
            self._declaration.finish(self._work, self._graph)
            _active[self] = self

    def natural(self, param: _native.Param, text: str) -> Any:
        """What a kernel is given for a parameter."""
        return self._value(param.name, text)

    def _value(self, name: str, text: str) -> Any:
        if self._type_of(name) == "word":
            return {_word(value): value for value in self._params[name]}[text]
        return int(text) if self._type_of(name) == "integer" else float(text)

    def _type_of(self, param: str) -> str:
        types = {type(value) for value in self._params[param]}
        return (
            "integer"
            if types == {int}
            else "real"
            if types <= {int, float} and all(map(math.isfinite, self._params[param]))
            else "word"
        )

    def _read_arguments(self, given: dict[str, Any]) -> None:
        self._operands: dict[str, Operand] = {}
        self._params: dict[str, list[Any]] = {}
        for name, parameter in signature_of(self.function).parameters.items():
            value = given.pop(name, parameter.default)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if value is parameter.empty or (isinstance(value, list) and not value):
                raise InputError(f'give {self}\'s argument {name} a shape, such as "rows hidden", or a list of values')
            if isinstance(value, Operand) or (isinstance(value, str) and name in self._arguments):
                self._operands[name] = Operand(value) if isinstance(value, str) else value
            else:
                self._params[name] = value if isinstance(value, list) and name in self._arguments else [value]
        if not self._operands:
            raise InputError(f'{self} has no tensor argument; give each its shape as a string, such as "rows hidden"')
        self._shapes = {name: shape_of(operand.shape) for name, operand in self._operands.items()}
        extents = [
            *itertools.chain(*self._shapes.values()),
            *(Extent(operand.index) for operand in self._operands.values() if operand.index),
        ]
        self._axes = {
            axis: bounds_of(axis, given.pop(axis, Axis()))
            for axis in dict.fromkeys(axis for extent in extents for axis in extent.axes)
        }
        self._derived = {extent.text: extent for extent in extents if extent.text not in self._axes}
        self._choices = {_SHARED: _listed(given.pop("dtypes", ()))}
        for name in given:
            raise InputError(f"{name} is neither an argument of {self} nor one of its axes ({', '.join(self._axes)})")
        self._formats = dict.fromkeys(self._operands, _SHARED)
        for name, operand in self._operands.items():
            formats = _listed(operand.dtypes) or (["i32", "i64"] if operand.index else [])
            if {"i32", "i64"} & set(formats) and not operand.index and operand.range is None:
                raise InputError(f"{name} holds integers, so give its range, or the axis that it indexes")
            if operand.range is not None and not -math.inf < operand.range[0] <= operand.range[1] < math.inf:
                raise InputError(f"the range of {name} must be two finite numbers in order, not {operand.range}")
            if formats:
                self._formats[name] = f"{name}_dtype"
                self._choices[f"{name}_dtype"] = formats

    def _trace(self, kinds: Mapping[str, tuple[str, Sequence[int]]], params: Mapping[str, Any]) -> Trace:
        tensors = {
            name: torch.empty(tuple(kinds[name][1]), dtype=DTYPES[kinds[name][0]], device="meta")
            for name in self._operands
        }
        try:
            return trace(self.function, (), {**tensors, **params})[0]
        except Exception as error:
            shapes = ", ".join(f"{name} {dtype}{list(shape)}" for name, (dtype, shape) in kinds.items())
            raise InputError(
                f"{error}\nThat was with {shapes}. If {self} cannot take those, bound its axes or dtypes"
            ) from error

    def _sample(self, sizes: Sizes, chosen: Mapping[str, str] | None = None, **params: Any) -> Trace:
        formats = {choice: values[0] for choice, values in self._choices.items() if values} | dict(chosen or {})
        kinds = {
            name: (formats[self._formats[name]], [extent(sizes) for extent in shape])
            for name, shape in self._shapes.items()
        }
        return self._trace(kinds, {name: values[0] for name, values in self._params.items()} | params)

    def _graph(self, kinds: Mapping[str, tuple[str, Sequence[int]]], texts: Mapping[str, str]) -> _native.Graph:
        kinds = {name: kinds[name] for name in self._operands}
        key = repr((kinds, texts))
        if key not in self._graphs:
            self._graphs[key] = self._with_constants(
                self._trace(kinds, {name: self._value(name, texts[name]) for name in self._params})
            )
        return self._graphs[key]

    def _with_constants(self, traced: Trace) -> _native.Graph:
        for tensor in traced.constants.values():
            if id(tensor) not in self._constants:
                self._constants[id(tensor)] = tensor, native(tensor)
        return traced.graph.with_constants(
            {name: self._constants[id(tensor)][1] for name, tensor in traced.constants.items()}
        )

    def _named(self, values: Sequence[int]) -> Sizes:
        return dict(zip([*self._axes, *self._derived], values, strict=False))

    def _work(self, values: Sequence[int]) -> int:
        """A sixteenth of the graph's steps, taken as a product of powers of the axes."""
        return int(
            min(
                self._unit_work * math.prod(self._named(values)[axis] ** power for axis, power in self._powers.items()),
                2**62,
            )
        )

    def _fit_work(self, sizes: Sequence[Sizes], traces: Sequence[Trace]) -> None:
        first, work = sizes[0], max(traces[0].graph.work, 1)
        self._powers = {
            axis: max(math.log(max(traced.graph.work, 1) / work, other[axis] / first[axis]), 0)
            for axis, other, traced in zip(self._axes, sizes[1:], traces[1:], strict=False)
            if other[axis] != first[axis]
        }
        self._unit_work = work / 16 / math.prod(first[axis] ** power for axis, power in self._powers.items())

    def _output_format(self, name: str, by_choice: Sequence[tuple[Mapping[str, str], Trace]]) -> str:
        formats = [format_of(traced.outputs[name][1]) for _, traced in by_choice]
        for choice in self._choices:
            if formats == [chosen[choice] for chosen, _ in by_choice] and len(set(formats)) > 1:
                return choice
        if len(set(formats)) > 1:
            raise InputError(f"the dtype of {name} follows that of no one argument; end {self} with a cast")
        return formats[0]

    def _declare(self) -> _native.OpDeclaration:
        sizes = samples(self._axes)
        if not self._choices[_SHARED]:
            # Weights that the function closes over settle the dtype.
            held = {format_of(tensor.dtype) for tensor in getattr(self.function, "parameters", list)()}
            self._choices[_SHARED] = list(held) if len(held) == 1 else ["bf16", "bf16", "f16", "f32"]
        traces = [self._sample(each) for each in sizes]
        self._with_constants(traces[0])
        self._fit_work(sizes, traces)
        self.returned = traces[0].returned
        for name, values in self._params.items():
            if any(self._sample(sizes[0], **{name: value}).outputs != traces[0].outputs for value in values[1:]):
                raise InputError(
                    f"the shapes or dtypes of {self}'s results depend on {name}; make an op for each of its values"
                )
        first = {choice: values[0] for choice, values in self._choices.items()}
        varied = [
            first | {choice: value} for choice, values in self._choices.items() for value in dict.fromkeys(values)
        ]
        by_choice = [(chosen, self._sample(sizes[0], chosen)) for chosen in varied]

        declaration = _native.OpDeclaration(self)
        for choice, values in self._choices.items():
            if choice in self._formats.values():
                declaration.choice(choice, values)
        for name, values in self._params.items():
            declaration.param(name, self._type_of(name), list(map(_word, values)))
        for name, axis in self._axes.items():
            declaration.axis(name, axis.min, axis.max, axis.multiple, functools.partial(self._infer, name))
        for text, extent in self._derived.items():
            declaration.derived(text, text, lambda values, extent=extent: extent(self._named(values)))
        numbers = {name: number for number, name in enumerate([*self._axes, *self._derived])}
        for name, operand in self._operands.items():
            axes = [numbers[extent.text] for extent in self._shapes[name]]
            declaration.operand(
                name,
                axes,
                self._formats[name],
                True,
                name in traces[0].outputs,
                operand.range,
                numbers.get(operand.index),
                operand.distinct,
            )
        extents = {name: Extent(name) for name in self._axes} | self._derived
        for name, (shape, _) in traces[0].outputs.items():
            if name in self._operands:
                continue
            axes = []
            for place in range(len(shape)):
                seen = [traced.outputs[name][0][place] for traced in traces]
                text = next(
                    (text for text, extent in extents.items() if seen == list(map(extent, sizes))), f"{name}.{place}"
                )
                if text not in numbers:
                    numbers[text] = len(numbers)
                    size = (
                        functools.partial(self._extent, name, place)
                        if len(set(seen)) > 1
                        else lambda _, size=seen[0]: size
                    )
                    declaration.derived(text, "column" if place + 1 == len(shape) else "row", size)
                axes.append(numbers[text])
            declaration.operand(name, axes, self._output_format(name, by_choice), False, True, None, None, False)
        return declaration

    def _extent(self, output: str, place: int, values: Sequence[int]) -> int:
        return self._sample(self._named(values)).outputs[output][0][place]

    def _infer(self, axis: str, values: Sequence[int]) -> int:
        """For an axis that is no extent of any argument by itself."""
        sizes = self._named(values)
        for text, extent in self._derived.items():
            if axis in extent.axes and all(sizes[name] >= 0 for name in (text, *extent.axes) if name != axis):
                return extent.solved(axis, sizes)
        raise InputError(f"the size of {axis} does not follow from the shapes of {self}'s arguments")
