"""Shows that a long run is alive."""

from __future__ import annotations

import sys
import time

_TERMINAL_INTERVAL = 0.5
_LOG_INTERVAL = 15.0


class Progress:
    """Rewrites one line on a terminal, and adds an occasional line to a log. A short run prints nothing."""

    def __init__(self, label: str, *, enabled: bool) -> None:
        self._label = label
        self._enabled = enabled
        self._is_terminal = sys.stderr.isatty()
        self._interval = _TERMINAL_INTERVAL if self._is_terminal else _LOG_INTERVAL
        self._due = time.monotonic() + self._interval
        self._has_line = False

    def __call__(self, done: int, total: int, failed: int) -> None:
        if not self._enabled or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._interval
        self._has_line = self._is_terminal
        line = f"{self._label}: {done}{f' of {total}' if total else ''} cases, {failed} failed"
        print(f"\r{line}\033[K" if self._is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._has_line:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
