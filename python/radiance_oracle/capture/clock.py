"""Numbers the steps and layers of a program's calls."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any


class Clock:
    """Works out the step and layer of each call, in a program that does not announce them."""

    def __init__(self) -> None:
        self.step = 0
        self.layer: int | None = None
        self.marked: dict[str, int] = {}
        self._seen: set[Any] = set()
        self._weights: dict[str, dict[int, int]] = {}

    def tick(self, function: str, arguments: Mapping[str, Any], callers: Sequence[types.FrameType]) -> None:
        weight = next((arguments[name] for name in ("weight", "A_log") if arguments.get(name) is not None), None)
        address = weight.data_ptr() if hasattr(weight, "data_ptr") and weight is not None else None
        layer = self.marked.get("layer", self._named_layer(callers))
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
        self.step, self.layer = self.marked.get("step", self.step), layer

    @staticmethod
    def _named_layer(callers: Sequence[types.FrameType]) -> int | None:
        """The layers of vLLM, transformers and flash-linear-attention all know their index by this name."""
        for frame in callers:
            if frame.f_code.co_varnames[:1] == ("self",):
                index = getattr(frame.f_locals.get("self"), "__dict__", {}).get("layer_idx")
                if isinstance(index, int):
                    return index
        return None
