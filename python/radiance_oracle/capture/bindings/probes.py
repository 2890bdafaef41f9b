"""Finds out which of a few meanings a norm or a rope function has, by trying it on a tiny input.

Models use the same names for different mathematics. The inputs put those far apart, so that the test can be loose: a
kernel that is some percent off is still recognised, and `check` then reports it. Those of transformers are tried as
they are loaded, before a program can replace them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .binding import signature_of

LOOSENESS = 0.1
# With so few channels, a mean over one fewer differs by 15%.
WIDTH = 4
EPS = 0.25

Options = tuple[tuple[str, Any], ...]


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        yield


def _f32(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _gives(expected: Tensor, function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        actual = function(*(each.clone() for each in arguments))
        is_near = (actual - expected).norm(dim=-1) <= LOOSENESS * expected.norm(dim=-1)
        return actual.shape == expected.shape and bool(is_near.all())
    except Exception:
        return False


def eps_name(norm: nn.Module) -> str:
    names = [name for name, value in vars(norm).items() if "eps" in name and isinstance(value, float)]
    return names[0] if len(names) == 1 else ""


def norm_options(norm: nn.Module, width: int) -> Options:
    """What may change its meaning."""
    return tuple(
        (name, value)
        for name, value in vars(norm).items()
        if (value is None or isinstance(value, (int, float, str)))
        and not (name.startswith("_") or name == "training" or "eps" in name or value == width)
    )


@functools.cache
def norm_meaning(kind: type, options: Options, has_weight: bool) -> int | str | None:
    """What it adds to its weight or, if it takes a gate, the gate's activation."""
    with _apart(), contextlib.suppress(Exception):
        norm = kind(WIDTH)
        vars(norm).update(options, **{eps_name(norm): EPS})
        # The second row is so small that eps rules it.
        x = _f32([[9, 3, 1, -2], [0.02, -0.03, 0.05, 0.07]])
        weight, gate = _f32([0.5, -1.5, 2, 0.75]), _f32([[-1, 3, 0.5, 2], [2, -0.5, 3, -2]])
        if has_weight:
            norm.weight = nn.Parameter(weight.clone())
        unit = x / ((x * x).sum(-1, keepdim=True) / WIDTH + EPS) ** 0.5
        for offset in (0, 1):
            if _gives(unit * (offset + weight) if has_weight else unit, norm.forward, x):
                return offset
        sigmoid = 1 / (1 + (-gate).exp())
        for name, factor in (("silu", gate * sigmoid), ("sigmoid", sigmoid)):
            if has_weight and _gives(unit * weight * factor, norm.forward, x, gate):
                return name
    return None


def try_norm(kind: type) -> None:
    with _apart(), contextlib.suppress(Exception):
        norm = kind(WIDTH)
        norm_meaning(kind, norm_options(norm, WIDTH), hasattr(norm, "weight"))


# How a table of cosines may be laid out: how to get one from a value for each pair, and the values back.
TABLES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "twice": (lambda pairs: pairs.repeat(1, 1, 2), lambda table: table[..., : table.shape[-1] // 2]),
    "neighbours": (lambda pairs: pairs.repeat_interleave(2, -1), lambda table: table[..., ::2]),
    "once": (lambda pairs: pairs, lambda table: table),
}


@functools.cache
def rope_meanings(function: Any) -> dict[tuple[str, bool], str]:
    """Its style, by the table's layout and by whether some channels do not turn."""
    count = list(signature_of(function).parameters).index("cos") if "cos" in signature_of(function).parameters else 0
    meanings = {}

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        result = function(*(x.clone() for _ in range(count)), cos, sin)
        return result if count == 1 else (result[0] + result[1]) / 2

    with _apart():
        angles = _f32([[[1, 2, 4], [5, 0.7, 2.5]]])
        for size in (6, 8):
            x = (torch.arange(3 * 2 * size, dtype=torch.float32) * 7 % 11 + 1).view(1, 3, 2, size)
            for style, a, b in (("neox", slice(3), slice(3, 6)), ("interleaved", slice(0, 6, 2), slice(1, 6, 2))):
                cos, sin, expected = angles.cos(), angles.sin(), x.clone()
                expected[..., a], expected[..., b] = (
                    x[..., a] * cos - x[..., b] * sin,
                    x[..., b] * cos + x[..., a] * sin,
                )
                for table, (spread, _) in TABLES.items():
                    if _gives(expected, rotate, x, spread(cos), spread(sin)):
                        meanings[table, size > 6] = style
    return meanings
