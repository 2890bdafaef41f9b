"""Numbers the steps and layers of a program's calls."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

from .call import Call


def _layer_of_caller(callers: Sequence[types.FrameType]) -> int | None:
    """The layers of vLLM, transformers and flash-linear-attention all know their index by this name."""
    for frame in callers:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = frame.f_locals
            index = getattr(variables.get("self"), "__dict__", {}).get("layer_idx")
            # Before Python 3.13 this is a copy that stays with the frame, and would keep deleted tensors alive.
            # Beside the frame, this variable and the argument, only the program's own locals() can refer to it.
            if isinstance(variables, dict) and sys.getrefcount(variables) <= 3:
                variables.clear()
            if isinstance(index, int):
                return index
    return None


class Clock:
    """A step is one run of a model. In a program that has no such module, steps and layers are worked out."""

    def __init__(self) -> None:
        self.step = 0
        self.layer: int | None = None
        self.marked: dict[str, int] = {}
        self._has_model = False
        self._seen: set[Any] = set()
        self._weights: dict[str, dict[int, int]] = {}

    def start_model(self) -> None:
        self.step = self.marked.get("step", self.step + self._has_model)
        self._has_model = True

    def tick(self, call: Call, callers: Sequence[types.FrameType]) -> None:
        layer = self.marked.get("layer", call.layer)
        if not self._has_model:
            layer = self._follow(
                call.name, call.weight(), _layer_of_caller(callers) if layer is None else layer, callers
            )
        self.step, self.layer = self.marked.get("step", self.step), layer

    def _follow(self, function: str, weight: Any, layer: int | None, callers: Sequence[types.FrameType]) -> int | None:
        address = weight.data_ptr() if hasattr(weight, "data_ptr") else None
        if layer is not None:
            self._weights.clear()
        elif address is not None and (self._weights or self.layer is None):
            known = self._weights.setdefault(function, {})
            layer = known.setdefault(address, len(known))
        else:
            layer = self.layer
        # A step is over when the layers start again, or when one line makes the same call for the same layer.
        call = (function, layer, address, *((frame.f_code, frame.f_lasti) for frame in callers))
        if call in self._seen or (layer is not None and self.layer is not None and layer < self.layer):
            self.step += 1
            self._seen.clear()
        self._seen.add(call)
        return layer
