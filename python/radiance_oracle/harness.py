"""Kernels on a device, ready for the C++ library to run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from . import _native
from .binding import Binding, Relearned
from .declare import Kernel
from .isolation import Isolation
from .memory import TorchMemory

Outcome = TypeVar("Outcome")


class Harness:
    def __init__(self, kernels: Sequence[Kernel], memory: TorchMemory, isolation: Isolation, *, learns: bool) -> None:
        self._memory = memory
        self.isolation = isolation
        self.bindings = [Binding(kernel, memory, learns=learns, on_return=isolation.saw_return) for kernel in kernels]

    def perform(
        self, job: Callable[[_native.Session], Outcome], on_case: Callable[[str], None] | None = None
    ) -> Outcome:
        """Starts the job again whenever it shows something new about the kernels."""

        def rehearse(subjects: list[str], time_scale: float) -> str | None:
            if on_case is not None:
                on_case(subjects[0])
            return self.isolation.rehearse(subjects, time_scale)

        while True:
            with contextlib.suppress(Relearned):
                return job(_native.Session(self._memory, not self.isolation.is_exposed, rehearse))

    def notes(self) -> list[str]:
        return [note for binding in self.bindings for note in binding.notes()] + self.isolation.notes()


@contextlib.contextmanager
def open_harness(
    kernels: Sequence[Kernel],
    device: str | torch.device | None,
    workers: int | None,
    timeout: float | None,
    *,
    learns: bool,
) -> Iterator[Harness]:
    memory = TorchMemory(device)
    with memory.current(), contextlib.closing(Isolation(kernels, memory, workers, timeout, learns=learns)) as isolation:
        yield Harness(kernels, memory, isolation, learns=learns)
