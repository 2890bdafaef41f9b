"""What a run or a check found."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from . import _native

_MOST_REMARKS = 10

Accept: TypeAlias = str | Iterable[str]
"""What passes too: "coarse" or a recipe, either of them perhaps after "OP:"; or several of those."""


def entries_of(accept: Accept) -> list[str]:
    return [accept] if isinstance(accept, str) else list(accept)


class NotCheckedWarning(UserWarning):
    """A run passed, but left something unchecked."""


@dataclasses.dataclass(frozen=True)
class Result:
    """The verdict on one case or one file."""

    op: str
    kernel: str
    status: str
    """pass, fail, coarse, crashed, inconclusive, declined or unreadable."""
    case: str
    """A case line, or the path of a capture."""
    shrunk: str | None
    """The smallest case line that fails in the same way."""
    details: Mapping[str, Any] = dataclasses.field(repr=False)
    """Its entry in the JSON report: findings, margins and notes."""


class Report:
    """True if nothing failed and every kernel passed a case. `str(report)` explains."""

    def __init__(self, json_text: str) -> None:
        self._json = json_text

    @classmethod
    def joined(cls, reports: Iterable[Report]) -> Report:
        return cls(_native.join([report._json for report in reports], []))

    def noting(self, note: str) -> Report:
        """The same report, with one more note."""
        return Report(_native.join([self._json], [note]))

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    @property
    def exit_code(self) -> int:
        """0: ok. 1: a wrong or coarse result, or a crash. 2: unreadable input. 3: not everything was checked."""
        return int(self._data["exit_code"])

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def counts(self) -> dict[str, int]:
        """The number of results of each status."""
        return dict(self._data["counts"])

    @property
    def notes(self) -> list[str]:
        """About the whole run or folder."""
        return list(self._data["notes"])

    @property
    def unchecked(self) -> dict[str, int]:
        """By rule that could not be checked, in how many passes."""
        return dict(self._data["unchecked"])

    @property
    def accept(self) -> list[str]:
        """With this as `accept`, every coarse result passes."""
        return list(self._data["accept"])

    @property
    def not_covered(self) -> dict[str, list[str]]:
        """By kernel, the features that no passing case had."""
        coverage = self._data["coverage"].items()
        gaps = {kernel: [feature for feature, cases in counts.items() if not cases] for kernel, counts in coverage}
        return {kernel: features for kernel, features in gaps.items() if features}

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
        """The results that make the exit code 1. Coarse ones come last."""
        return [result for result in self.results if result.status in ("fail", "crashed")] + self.coarse

    @property
    def coarse(self) -> list[Result]:
        """Those that are no further off than 16-bit arithmetic can leave them."""
        return [result for result in self.results if result.status == "coarse"]

    def complaint(self) -> str:
        """Why it is not ok, with the whole report."""
        if len(self.failures) > len(self.coarse):
            return f"the kernel is wrong\n{self}"
        if self.coarse:
            return f"the kernel is coarse; accept={self.accept!r} lets that pass\n{self}"
        return f"{'not everything was checked' if self.counts['pass'] else 'nothing was shown'}\n{self}"

    def to_json(self) -> str:
        return self._json

    def to_junit(self) -> str:
        return _native.to_junit(self._json)

    def to_html(self) -> str:
        return _native.to_html(self._json)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return _native.to_text(self._json)

    def __repr__(self) -> str:
        return f"<Report: {', '.join(f'{count} {status}' for status, count in self.counts.items() if count)}>"


def _briefly(features: list[str]) -> str:
    singles = [feature for feature in features if "pair" not in feature.split() and not feature.endswith(" pairs")]
    return "; ".join(singles + ["some pairs, which report.not_covered lists"] * (len(singles) < len(features)))


def warn_under_pytest(report: Report) -> Report:
    """Pytest shows nothing else of a test that passes."""
    if not report.ok or "PYTEST_CURRENT_TEST" not in os.environ:
        return report
    gaps = [f"{kernel}: not covered: {_briefly(features)}" for kernel, features in report.not_covered.items()]
    remarks = collections.Counter(
        f"{result.status}: {note}" for result in report.results for note in result.details["notes"]
    )
    lines = [f"{count} x {remark}" for remark, count in remarks.most_common(_MOST_REMARKS)]
    if len(remarks) > len(lines):
        lines.append(f"and {len(remarks) - len(lines)} more")
    for text in report.notes + gaps + ([f"notes on cases: {'; '.join(lines)}"] if lines else []):
        warnings.warn(_native.printable(text), NotCheckedWarning, stacklevel=3)
    return report
