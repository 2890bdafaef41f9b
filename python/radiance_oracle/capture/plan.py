"""What a program's call means in the oracle's terms."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Unsupported(Exception):
    """No op describes the call. It is skipped and counted."""

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass
class Plan:
    """A call in the oracle's terms. The tensors are views of the program's own."""

    op: str
    inputs: dict[str, Tensor | None]
    outputs: Callable[[Any], Mapping[str, Tensor | None]]  # From what the function returns.
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    pools: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Each state, and the operand with its slots.
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    graph: str = ""  # Of a traced function.


def scalar(value: Any) -> bool | int | float | str | None:
    """A number or word as JSON can hold it, be it NumPy's, a 0-d tensor or an enum. None for anything else."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value, int) or not isinstance(value.value, int) else value.name
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, (bool, int, float, str)):
        return value
    return float(value) if isinstance(value, numbers.Real) else None


def is_parameter(value: Any) -> bool:
    """An op may have a 0-d operand, such as a scale, so `check` tells which a 0-d tensor is."""
    import torch

    return scalar(value) is not None and not torch.is_tensor(value)


def describe(value: Any) -> Any:
    """What a capture says of a value: a scalar itself, and otherwise its type."""
    plain = scalar(value)
    return f"a {type(value).__name__}" if plain is None else plain


def gate_name(activation: Any) -> str:
    activation = describe(activation) if activation else "none"
    return "silu" if activation in (True, "swish") else str(activation)
