"""What a run or a check found."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native


@dataclasses.dataclass(frozen=True)
class Result:
    """The verdict on one case or one file."""

    op: str
    kernel: str
    status: str
    """pass, fail, crashed, inconclusive, declined or unreadable."""
    case: str
    """A case line, or the path of a capture."""
    shrunk: str | None
    """The smallest case line that fails in the same way."""
    details: Mapping[str, Any] = dataclasses.field(repr=False)
    """Its entry in the JSON report: findings, margins and notes."""


class Report:
    """True if at least one case passed and none failed. `str(report)` explains."""

    def __init__(self, json_text: str, notes: Sequence[str] = ()) -> None:
        self._json = json_text
        self.notes = list(notes)

    @classmethod
    def joined(cls, reports: Iterable[Report]) -> Report:
        parts = list(reports)
        return cls(
            _native.join([part._json for part in parts]),
            list(dict.fromkeys(note for part in parts for note in part.notes)),
        )

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    @property
    def exit_code(self) -> int:
        """0: ok. 1: a wrong result or a crash. 2: unreadable input. 3: nothing was shown."""
        return int(self._data["exit_code"])

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def counts(self) -> dict[str, int]:
        """The number of results of each status."""
        return dict(self._data["counts"])

    @property
    def results(self) -> list[Result]:
        return [
            Result(
                entry["op"],
                entry["kernel"],
                entry["status"],
                entry["case" if "case" in entry else "path"],
                entry.get("shrunk", {}).get("case"),
                entry,
            )
            for entry in self._data["results"]
        ]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status in ("fail", "crashed")]

    def to_json(self) -> str:
        return json.dumps(self._data | {"notes": self.notes}, indent=2) + "\n"

    def to_junit(self) -> str:
        return _native.to_junit(self._json)

    def to_html(self) -> str:
        return _native.to_html(self._json)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "".join([_native.to_text(self._json), *(f"note: {_native.printable(note)}\n" for note in self.notes)])

    def __repr__(self) -> str:
        return f"<Report: {', '.join(f'{count} {status}' for status, count in self.counts.items() if count)}>"
