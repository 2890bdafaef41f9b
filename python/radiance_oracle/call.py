"""What a kernel is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Call:
    """The operands and parameters of one launch, as attributes.

    Operands are torch tensors, and absent optional ones are None. Outputs arrive poisoned and states hold their earlier
    contents. Parameters are str, int or float. `stream` is the current stream's handle, for a kernel behind ctypes.
    `case` is the case line, or empty for a recorded call.
    """

    __slots__ = ("_values", "case", "op", "stream")
    _values: Mapping[str, Any]
    op: str
    case: str
    stream: int

    def __init__(self, op: str, case: str, values: Mapping[str, Any], stream: int) -> None:
        for name, value in {"op": op, "case": case, "_values": values, "stream": stream}.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._values:
            raise AttributeError(f"{self.op} has no operand or parameter {name!r}; it has {', '.join(self._values)}")
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # `call.out *= 2` works in place, then assigns the same tensor back.
        if value is not getattr(self, name):
            raise AttributeError(f"assigning to call.{name} writes nothing; use call.{name}.copy_(), or return it")

    def __dir__(self) -> list[str]:
        return ["op", "case", "stream", *self._values]

    def __repr__(self) -> str:
        def brief(value: Any) -> str:
            return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)

        return f"{self.op}({', '.join(f'{name}={brief(value)}' for name, value in self._values.items())})"
