"""Shows that a long run is alive, and how long it has to go."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TypeAlias

from . import _native

Show: TypeAlias = Callable[[str, float], object]
"""Given a state such as "12 of 200 cases, 0 failed", and the share that is done. That is 1 only at the end."""


def shown(progress: bool | Show, label: str) -> Show:
    """What a `progress` argument stands for. The clock starts now."""
    if callable(progress):
        return progress
    line, start = _native.ProgressLine(sys.stderr.isatty()), time.monotonic()

    def show(state: str, share: float) -> None:
        if progress and (text := line.update(time.monotonic() - start, f"{label}: {state}", share)):
            print(text, end="", file=sys.stderr, flush=True)

    return show
