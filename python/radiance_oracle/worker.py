"""What a forked worker does before it rehearses its first case."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence

import torch

from . import _native
from .binding import Binding
from .call import Call
from .declare import Function, Kernel
from .memory import TorchMemory

STUCK = "in a worker it raises "
"""Begins the note on a case, for as long as the kernel has never returned in that worker."""

# Time in these is little sign of a hang: they compile or load a kernel, wait for a process that does, or interpret one.
_BUILDERS = (
    "filelock",
    "importlib",
    "subprocess",
    "torch._dynamo.convert_frame",
    "torch.utils.cpp_extension",
    "triton.compiler",
    "triton.runtime.interpreter",
)

_for_life = contextlib.ExitStack()
is_worker = False


def _excuse_builds() -> None:
    kernel_thread = threading.get_ident()

    last_opened = 0.0

    def watch() -> None:
        while True:
            frame = sys._current_frames().get(kernel_thread)
            modules = [str(caller.f_globals.get("__name__")) for caller, _ in traceback.walk_stack(frame)]
            # A frame that is held keeps its operands mapped.
            del frame
            is_loading = time.monotonic() < last_opened + 0.5
            _native.set_building(is_loading or any(module.startswith(_BUILDERS) for module in modules))
            time.sleep(0.1)

    def on_event(event: str, _: object) -> None:
        nonlocal last_opened
        # An autotuner that loads one cached kernel after another is too quick for the samples.
        if event == "open":
            last_opened = time.monotonic()

    sys.addaudithook(on_event)
    threading.Thread(target=watch, daemon=True).start()


def _be_quiet() -> None:
    """The caller's own run prints the same. What C code writes to standard error before it aborts gets through."""
    faulthandler.disable()
    sys.stdin = sys.stdout = sys.stderr = nothing = _for_life.enter_context(open(os.devnull, "r+"))  # noqa: SIM115
    for descriptor in (0, 1):
        os.dup2(nothing.fileno(), descriptor)


def _telling_if_stuck(function: Function) -> Function:
    has_returned = False

    def launch(call: Call) -> object:
        nonlocal has_returned
        try:
            result = function(call)
        except Exception as error:
            if has_returned or isinstance(error, _native.Decline):
                raise
            raise _native.Decline(f"{STUCK}{type(error).__name__}: {error}") from None
        has_returned = True
        return result

    return launch  # type: ignore[return-value]


def rehearsal(
    memory: TorchMemory, load: Callable[[], Sequence[Kernel]], workers: int, timeout: float | None
) -> _native.Rehearsal:
    """Workers are forked from this process, and each calls `load`."""

    def prepare() -> list[_native.Kernel]:
        global is_worker
        is_worker = True
        _be_quiet()
        _excuse_builds()
        torch.set_num_threads(1)
        memory.why_not_capturable = ""
        _for_life.enter_context(memory.current())
        kernels = [dataclasses.replace(kernel, function=_telling_if_stuck(kernel.function)) for kernel in load()]
        return [Binding(kernel, memory, learns=False).native() for kernel in kernels]

    return _native.Rehearsal(memory, prepare, workers, timeout)
