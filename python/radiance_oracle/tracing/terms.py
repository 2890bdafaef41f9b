"""What every translation of a torch operator works with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .._native import Expression, Graph, InputError
from ..formats import DTYPES

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""By the operator's bare name. A rule takes a `Site` and the operator's arguments. Torch decomposes all the others."""

_FORMATS = {dtype: name for name, dtype in DTYPES.items() if not name.endswith("x2")}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def format_of(dtype: torch.dtype) -> str:
    if dtype not in _FORMATS:
        raise InputError(f"{dtype} is not supported")
    return _FORMATS[dtype]


@dataclasses.dataclass(frozen=True)
class Term:
    """A tensor of the function: its expression, and the fake tensor that has its dtype and shape."""

    value: Expression
    fake: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an operator."""

    graph: Graph
    narrow: str
    """The 16-bit format of the function's inputs, or f32."""
    name: str
    fake: torch.Tensor
    """Its result, or the first of them."""

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype

    @property
    def shape(self) -> list[int]:
        return list(self.fake.shape)

    def integer(self, value: int) -> Expression:
        return self.graph.constant(value, True)

    def cast(self, x: Term | float, dtype: torch.dtype | None = None) -> Expression:
        """To `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        is_real = dtype.is_floating_point
        if isinstance(x, Term):
            value, source = x.value, x.fake.dtype
        elif is_real or dtype == torch.bool:
            value, source = self.graph.constant(float(x if is_real else bool(x)), not is_real), torch.float64
        else:
            value, source = self.graph.constant(x, isinstance(x, int)), torch.float64
        if source == dtype and not (is_real and value.is_integer):
            return value
        if dtype == torch.bool:
            return self.integer(1) - value.apply("equal", [self.integer(0)])
        if is_real and dtype.itemsize > 2:
            return value.convert("may_round", "f32") if value.is_integer else value
        return value.convert(
            ("may_round" if dtype.itemsize == 2 else "round") if is_real else "to_integer", format_of(dtype)
        )

    def held(self, value: Expression) -> Expression:
        """A result of arithmetic, as the function holds it."""
        if self.dtype == torch.int64 and value.is_integer:
            return value
        return self.cast(Term(value, _WIDE))

    def wide(self, x: Term | float) -> Expression:
        """An operand of arithmetic that torch does in f32, where a Python number is not first rounded to 16 bits."""
        return self.cast(x, torch.float32 if self.dtype.is_floating_point and not isinstance(x, Term) else None)


_WIDE = torch.empty(0, dtype=torch.float64, device="meta")


def axes_of(x: Term, dim: int | Sequence[int] | None) -> list[int]:
    """From the last. None and [] mean all, and a scalar has none."""
    rank = x.fake.ndim
    listed = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted((axis % rank for axis in listed if rank), reverse=True)


def on_axis(value: Expression, axis: int, rank: int) -> Expression:
    """Its elements along one of `rank` axes."""
    return value.reshape([-1 if each == axis % rank else 1 for each in range(rank)])
