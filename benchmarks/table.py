"""The rows of the table in docs/speed.md, and how a time on the host is taken."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

HEADER = "| What | Shape | Ours | Peer | Its time | Result |\n|---|---|--:|---|--:|--:|"
NOT_TUNED = " †"


@dataclass(frozen=True)
class Row:
    what: str
    shape: str = ""
    ours: str = ""
    peer: str = ""
    theirs: str = ""
    result: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(vars(self).values())} |"


def heading(text: str, machine: str) -> Row:
    return Row(f"**{text}**", f"**{machine}**")


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.{1 if seconds < 0.02 else 0}f} ms"


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_seconds(action: Callable[[], object], rounds: int) -> float:
    """The first run only warms up, unless it takes so long that it is the only one."""
    first = seconds_of(action)
    return first if first > 2 else statistics.median(seconds_of(action) for _ in range(rounds))
