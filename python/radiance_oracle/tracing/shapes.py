"""The axes of an op of the user's, and the extents that follow from them."""

from __future__ import annotations

import ast
import bisect
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from .._native import InputError
from ..references import Axis

Sizes: TypeAlias = Mapping[str, int]

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


class Extent:
    """One word of a shape, such as "rows", "3" or "heads*size"."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = ast.parse(text, mode="eval").body
            self.axes = list(dict.fromkeys(node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)))
            self(dict.fromkeys(self.axes, 1))
        except (SyntaxError, KeyError, ZeroDivisionError):
            raise InputError(f"{text!r} is no axis, number, or sum, product or quotient of those") from None

    def __call__(self, sizes: Sizes) -> int:
        def value(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            if isinstance(node, ast.Constant) and isinstance(node.value, int):
                return node.value
            return sizes[getattr(node, "id", "")]

        return value(self._tree)

    def solved(self, axis: str, sizes: Sizes) -> int:
        """The least size of one of its axes that gives the extent in `sizes`."""
        return bisect.bisect_left(range(1, 1 << 31), sizes[self.text], key=lambda size: self({**sizes, axis: size})) + 1


def shape_of(text: str) -> list[Extent]:
    return [Extent(word) for word in text.replace(",", " ").split()]


def bounds_of(name: str, given: object) -> Axis:
    """With ends that are multiples."""
    if isinstance(given, int):
        given = Axis(given, given)
    elif isinstance(given, range) and given and given.step > 0 and given.start % given.step == 0:
        given = Axis(given.start, given[-1], given.step)
    if not isinstance(given, Axis) or min(given.min, given.multiple) < 1:
        raise InputError(f"the axis {name} takes an Axis, a size, or a range of multiples, all from 1; not {given!r}")
    least, most = -(-given.min // given.multiple) * given.multiple, given.max // given.multiple * given.multiple
    if least > most:
        raise InputError(f"no size of {name} fits {given}")
    return Axis(least, most, given.multiple)


def samples(axes: Mapping[str, Axis]) -> Sequence[Sizes]:
    """Sizes that tell the axes apart: a first set, then that with each axis changed, and last one of odd sizes."""

    def near(axis: Axis, size: int) -> int:
        return min(max(-(-size // axis.multiple) * axis.multiple, axis.min), axis.max)

    first = {name: near(axis, 128 * step) for (name, axis), step in zip(axes.items(), itertools.count(3, 2))}
    others = {
        name: near(axis, first[name] * 2 if first[name] < axis.max else first[name] // 2) for name, axis in axes.items()
    }
    odd = {name: near(axis, first[name] + axis.multiple) for name, axis in axes.items()}
    return [first, *({**first, name: others[name]} for name in axes), odd]
