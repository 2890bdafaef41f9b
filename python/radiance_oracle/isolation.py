"""Runs kernels in worker processes, where each launch is judged and where a crash or a hang costs one case."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import cloudpickle
import torch

from . import _native, fork_server, pickling, plugins, torch_settings, tuning
from ._native import InputError, NoDevice
from .binding import Binding
from .build_watch import excuse_builds
from .declare import Function, Kernel
from .memory import TorchMemory
from .report import Report

Hooks: TypeAlias = Sequence[Callable[..., object]]

_ASKS_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_for_life = contextlib.ExitStack()
_is_worker = False


class NoWorkers(NoDevice):
    """The kernel cannot be brought into a worker."""


class NeverReturned(BaseException):
    """Two workers died or hung before any launch had returned."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What is to be done with a kernel, in a form that another process can be sent."""

    work: Callable[[_native.Session, Hooks], str]
    device: torch.device
    workers: int
    timeout: float | None
    settings: dict[int, Any] = dataclasses.field(default_factory=lambda: dict(torch_settings.read()))
    plugins: list[str] = dataclasses.field(default_factory=plugins.loaded.copy)
    tunes: str = dataclasses.field(default_factory=tuning.mode)
    gives_up_early: bool = False

    def _host(self, kernels: Sequence[Kernel], load: Callable[[], Sequence[Function]], hooks: Hooks) -> str:
        """Does the work with forks of this process, which get their functions from `load`."""
        for path in self.plugins:
            plugins.load_ops(path)
        memory = TorchMemory(self.device)
        bindings = [Binding(kernel, memory) for kernel in kernels]
        ration = tuning.Ration(self.tunes, lambda: setattr(memory.shared, "has_skipped_tuning", True))
        deaths = 0

        def prepare() -> None:
            _become_worker(stdout)
            torch_settings.apply(self.settings)
            _for_life.enter_context(memory.current())
            for binding, function in zip(bindings, load(), strict=True):
                binding.function, binding.before_call = function, ration.enforce

        def on_death() -> None:
            nonlocal deaths
            deaths += 1
            if self.gives_up_early and deaths == 2 and not memory.shared.has_returned:
                raise NeverReturned

        with (
            open(os.dup(1), "w", buffering=1) as stdout,
            contextlib.nullcontext() if self.workers else memory.current(),
        ):
            natives = [binding.native() for binding in bindings]
            report = self.work(_native.Session(natives, memory, prepare, self.workers, self.timeout, on_death), hooks)
        return Report(report).noting(tuning.NOTE).to_json() if memory.shared.has_skipped_tuning else report

    def in_forks(self, kernels: Sequence[Kernel], hooks: Hooks) -> Report:
        return Report(self._host(kernels, lambda: [kernel.function for kernel in kernels], hooks))

    def on_copies(self, kernels: Sequence[Kernel], hooks: Hooks) -> Report:
        """Only workers unpack the functions, which may open a GPU."""
        bare = [dataclasses.replace(kernel, op=str(kernel.op), function=print) for kernel in kernels]
        ops = [kernel.op for kernel in kernels]
        try:
            traced = pickling.pack_ops(ops) if any(type(op) is not str for op in ops) else None
            parcel, imported = pickling.pack([kernel.function for kernel in kernels])
            task = cloudpickle.dumps(
                lambda *hooks: self._host(_with_ops(bare, traced), lambda: pickling.unpack(parcel), hooks)
            )
        except Exception as error:
            raise NoDevice(f"{type(error).__name__}: {error}") from error
        report = Report(fork_server.call(task, *hooks))
        note = f"workers took these from a fresh import, since they cannot be copied: {', '.join(imported)}"
        return report.noting(note) if imported else report


def _with_ops(kernels: Sequence[Kernel], parcel: bytes | None) -> Sequence[Kernel]:
    if parcel is None:
        return kernels
    # Else a library that asks for a GPU as it is imported would start the runtime, which no fork could then use.
    is_set = _ASKS_NVML in os.environ
    os.environ.setdefault(_ASKS_NVML, "1")
    ops = pickling.unpack(parcel)
    if not is_set:
        os.environ.pop(_ASKS_NVML, None)
    return [dataclasses.replace(kernel, op=op) for kernel, op in zip(kernels, ops, strict=True)]


def _become_worker(stdout: Any) -> None:
    global _is_worker
    _is_worker = True
    faulthandler.disable()
    # Collecting the caller's objects would copy all their pages.
    gc.freeze()
    # The caller's streams may be buffers in its memory. They are kept, or else they would be flushed a second time.
    _for_life.callback(id, (sys.stdin, sys.stdout, sys.stderr))
    sys.stdin, sys.stdout, sys.stderr = open(os.devnull), stdout, open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    excuse_builds()
    torch.set_num_threads(1)


def _in_some_worker(job: Job, kernels: Sequence[Kernel], hooks: Hooks) -> Report:
    """A fork has all of the caller's state, so it comes first. But a GPU runtime does not survive one."""
    if not job.workers:
        return job.in_forks(kernels, hooks)
    name = kernels[0].name
    wary = dataclasses.replace(job, gives_up_early=True)
    try:
        with contextlib.suppress(NoDevice):
            if job.device.type == "cpu" or not torch.cuda.is_initialized():
                return wary.in_forks(kernels, hooks)
    except NeverReturned:
        # Nor do threads, so a kernel that waits for a pool of them, as JAX does, dies or hangs in every fork.
        with contextlib.suppress(NoDevice, NeverReturned, fork_server.Ended):
            if not (report := wary.on_copies(kernels, hooks)).counts["crashed"]:
                return report.noting(f"{name} dies or hangs in a fork of this process, so a copy ran in a new one")
        return job.in_forks(kernels, hooks)
    try:
        report = job.on_copies(kernels, hooks)
    except (NoDevice, fork_server.Ended) as error:
        raise NoWorkers(f"{name} cannot run in a worker ({error}). With workers=0 it runs in this process") from None
    if report.counts["crashed"] == len(report.results):
        return report.noting(f"a copy of {name} ran in a new process. If it needs this one, pass workers=0")
    return report


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def perform(job: Job, kernels: Sequence[Kernel], hooks: Hooks = ()) -> Report:
    """The hooks are called in this process, wherever the job is done."""
    if _is_worker:
        raise InputError("a run cannot start inside a kernel, or while a worker imports the kernel's module")
    try:
        return _in_some_worker(job, kernels, hooks)
    except _native.Escape as escape:
        # Such as pytest.skip's exception, which cannot be pickled.
        *names, message = str(escape).split("\n", 2)
        kinds = (kind for kind in _subclasses(BaseException) if [kind.__module__, kind.__qualname__] == names)
        raise next(kinds, BaseException)(message) from None
