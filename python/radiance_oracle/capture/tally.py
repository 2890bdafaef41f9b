"""Counts the calls that no binding covered, for every report to repeat."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from pathlib import Path

from .status import say

FILE_GLOB = "unseen-*.json"


def listed(counts: collections.Counter[str], most: int = 8) -> str:
    names = [f"{name} ({count})" for name, count in counts.most_common(most)]
    return ", ".join(names + ["..."] * (len(counts) > most))


def total(folder: Path) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for path in folder.glob(FILE_GLOB):
        with contextlib.suppress(OSError, ValueError):
            counts.update(json.loads(path.read_text())["not_seen"])
    return counts


class Tally:
    """Of one process."""

    def __init__(self, folder: str) -> None:
        self.not_seen: collections.Counter[str] = collections.Counter()
        self.layers: set[int] = set()
        self.has_recorded = False
        self._has_warned = False
        self._path = Path(folder, FILE_GLOB.replace("*", str(os.getpid())))
        self._saved = ""
        self._lock = threading.Lock()

    def save(self, rank: int) -> None:
        """Workers are often killed, so this does not wait for the exit."""
        with self._lock:
            text = json.dumps({"rank": rank, "layers": sorted(self.layers), "not_seen": dict(self.not_seen)})
            if text == self._saved or not (self.layers or self.not_seen):
                return
            temporary = self._path.with_name(f".{self._path.name}.tmp")
            try:
                descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
                with open(descriptor, "w") as file:
                    file.write(text)
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)
            self._saved = text

    def warn_if_empty(self, ops: list[str]) -> None:
        if not self.has_recorded and not self._has_warned:
            self._has_warned = True
            chosen = f" that --op {' '.join(ops)} selects" if ops else ""
            unseen = f" Not seen: {listed(self.not_seen)}." if self.not_seen else ""
            say(
                f"the first step has ended, and no call{chosen} was hooked.{unseen} "
                "Run the model eagerly (vLLM: --enforce-eager). `capture --list` shows what can be hooked"
            )
