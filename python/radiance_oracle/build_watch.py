"""Tells a worker's watchdog when its kernel is being compiled."""

from __future__ import annotations

import sys
import threading
import time
import traceback

from . import _native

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


def excuse_builds() -> None:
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
