"""What the launcher and the recording processes share: the settings, and the folder's record of what it lacks."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

SETTINGS_VARIABLE = "RADIANCE_CAPTURE"
STATUS_NAME = "capture-status.json"


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"radiance capture: {message}", file=sys.stderr, flush=True)


@dataclasses.dataclass
class Status:
    """The counts of all processes. Workers are often killed, so nothing waits for their exit."""

    finished: bool = False  # The launcher saw the command end.
    ended: str = ""  # Why the recording was cut short.
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    bytes: int = 0
    ranks: list[int] = dataclasses.field(default_factory=list)

    def skip(self, reason: str, calls: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + calls


@dataclasses.dataclass
class Settings:
    folder: str
    ops: list[str]
    steps: tuple[int, int | None]
    max_bytes: int
    modules: list[str]

    def wants(self, op: str) -> bool:
        return not self.ops or any(fnmatchcase(op, glob) for glob in self.ops)

    @functools.cached_property
    def status_path(self) -> Path:
        return Path(self.folder, STATUS_NAME)

    def claim_folder(self) -> None:
        """Raises a ValueError if the folder is taken. A capture that finished with no call gives it up."""
        descriptor = os.open(self.status_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            earlier = file.read()
            if any(Path(self.folder).glob("*.safetensors")):
                if not earlier:
                    self.status_path.unlink()
                raise ValueError("it already has captures, and two runs in one folder cannot be told apart")
            if earlier and b'"finished": true' not in earlier:
                raise ValueError(f"another capture is recording there. If that was killed, remove {STATUS_NAME}")
            _rewrite(file, Status())

    @contextlib.contextmanager
    def status(self) -> Iterator[Status]:
        """Locks the status, and saves what was changed in it."""
        try:
            with open(self.status_path, "r+b", buffering=0) as file:
                fcntl.lockf(file, fcntl.LOCK_EX)
                status = Status(**json.loads(file.read().decode()))
                yield status
                _rewrite(file, status)
        except (OSError, ValueError) as error:
            # This needs neither space nor a descriptor, and `check` takes such a status as cut short.
            with contextlib.suppress(OSError):
                os.truncate(self.status_path, 1)
            raise OSError(f"{STATUS_NAME}: {error}") from error


def _rewrite(file: BinaryIO, status: Status) -> None:
    """In place, which works on a full disk, and in one write, which a kill cannot split."""
    text = json.dumps(vars(status)).encode().ljust(file.tell())
    if os.pwrite(file.fileno(), text, 0) < len(text):
        raise OSError("it was written only in part")
