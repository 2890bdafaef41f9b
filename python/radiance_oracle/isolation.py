"""Keeps a kernel's crashes and hangs out of the caller's process.

Each case is first rehearsed in a worker. If the worker lives, the case runs in the caller's process for its verdict,
because only there does the function have its side effects and all of torch's settings.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from . import _native, worker
from ._native import InputError, NoDevice
from .binding import Relearned
from .declare import Kernel, Narrowing
from .memory import TorchMemory


class _Rehearsal(Protocol):
    def attempt(self, subjects: Sequence[str], time_scale: float) -> str: ...
    def close(self) -> None: ...


class Isolation:
    """With `learns`, a kernel that touches unmapped gaps meets no more of them. Otherwise such a case is declined."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        memory: TorchMemory,
        workers: int | None,
        timeout: float | None,
        *,
        learns: bool,
    ) -> None:
        if worker.is_worker:
            raise InputError("the kernel's module starts a run when it is imported")
        self._kernels = kernels
        self._memory = memory
        self._learns = learns
        self._obstacle = ""
        self._stuck = ""
        self._doubts_fork = False
        self._ways = iter(()) if workers == 0 else self._find_ways(workers, timeout)
        self._rehearsal = next(self._ways, None)
        self.reaches_far = all(kernel.far_offsets for kernel in kernels)
        self.narrowing: Narrowing = {}
        self._gap_notes: list[str] = []

    def _find_ways(self, workers: int | None, timeout: float | None) -> Iterator[_Rehearsal]:
        workers = workers or min(max(len(os.sched_getaffinity(0)) - 1, 1), self._memory.room_for_workers())
        # Neither a GPU runtime nor a thread that the kernel may wait for survives a fork.
        if not self._memory.vendor and threading.active_count() == 1:
            self._doubts_fork = True
            yield worker.rehearsal(self._memory, lambda: self._kernels, workers, timeout)
        self._doubts_fork = False
        for with_globals in (True, False):
            try:
                from . import fork_server, pickling

                kernels = pickling.pack(self._kernels, with_globals=with_globals)
            except Exception as error:
                self._obstacle = f"{type(error).__name__}: {error}"
            else:
                yield fork_server.RemoteRehearsal(self._memory, kernels, workers, timeout)

    @property
    def is_exposed(self) -> bool:
        """Whether the kernel could not be isolated, so that it must not meet unmapped pages."""
        return self._rehearsal is None and bool(self._obstacle)

    def notes(self) -> list[str]:
        exposed = (
            f"{self._kernels[0].name} cannot run in a worker ({self._obstacle}), so it met no guard pages and no far "
            "offsets. With workers=0 it meets them in this process"
        )
        return [exposed] if self.is_exposed else self._gap_notes

    def rehearse(self, subjects: list[str], time_scale: float) -> str | None:
        """The result of the first subject, if it must not run in this process."""
        self._stuck = self._memory.why_not_capturable = ""
        if self._rehearsal is None:
            return None
        try:
            text = self._rehearsal.attempt(subjects, time_scale)
        except NoDevice as error:
            raise self._try_another_way(str(error)) from None
        if self._doubts_fork and json.loads(text)["status"] == "crashed":
            text = self._second_opinion(subjects[0], time_scale) or text
        self._doubts_fork = False
        result = json.loads(text)
        if result["status"] == "declined" and self._learns:
            raise self._avoid_gaps(subjects[0])
        if result["status"] != "pass":
            return text
        for note in result["notes"]:
            if note.startswith(worker.STUCK):
                self._stuck = note
            elif note.startswith(_native.not_capturable):
                # A capture that breaks leaves torch's allocator in a bad way, so it is not repeated here.
                self._memory.why_not_capturable = note.partition(": ")[2]
        return None

    def _second_opinion(self, subject: str, time_scale: float) -> str | None:
        """Some thread pools, such as JAX's, end or hang in any forked child. Then workers are started another way."""
        other = next(self._ways, None)
        if other is None:
            return None
        with contextlib.ExitStack() as unless_kept, contextlib.suppress(NoDevice):
            unless_kept.callback(other.close)
            text = other.attempt([subject], time_scale)
            result = json.loads(text)
            if result["status"] == "pass" and not any(note.startswith(worker.STUCK) for note in result["notes"]):
                unless_kept.pop_all()
                self.close()
                self._rehearsal = other
                return text
        return None

    def saw_return(self) -> None:
        """The kernel has returned in this process."""
        if self._stuck:
            raise self._try_another_way(self._stuck)

    def _try_another_way(self, obstacle: str) -> Relearned:
        self._obstacle = obstacle.splitlines()[0]
        self._stuck = ""
        self.close()
        self._rehearsal = next(self._ways, None)
        return Relearned()

    def _avoid_gaps(self, line: str) -> Relearned:
        name = self._kernels[0].name
        if "slot_reach=" in line and not self.narrowing:
            self.narrowing = {"slot_reach": ["0"]}
            self._gap_notes.append(f"{name} touches slots that no sequence owns, so far slots were not tested")
        elif self.reaches_far:
            self._gap_notes.append(f"{name} touches the gaps between rows, so far offsets were not tested")
            self.reaches_far = False
        else:
            # The caller has pinned the gaps.
            self._learns = False
        return Relearned()

    def close(self) -> None:
        rehearsal, self._rehearsal = self._rehearsal, None
        if rehearsal is not None:
            rehearsal.close()
