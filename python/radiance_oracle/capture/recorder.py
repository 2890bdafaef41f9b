"""Records the calls of one process."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import shutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from .call import Call
from .clock import Clock
from .files import Unfinished
from .plan import Plan
from .snapshot import Snapshot
from .status import Settings, say
from .weights import Weights

# What is left free on the disk, for the server's own logs and caches.
SPARE_BYTES = 256 * 2**20
# A process takes its share of --max-bytes this much at a time at most, to spare the shared status a visit.
SHARE_BYTES = 2**22
# vLLM runs its kernels on dummy data below these functions, or traces a model that it takes from transformers.
WARM_UP_FUNCTIONS = (
    *("_dummy_run", "profile_run", "compile_or_warm_up_model", "_warmup_prefill_kernels"),
    *("get_fusers", "probe_output_head", "trace_tokenwise_head"),
)

# The launcher loads this package under one name, and a program that uses the decorator may import it under another.
process: Any = sys.modules.setdefault("_radiance_capture_process", types.ModuleType("_radiance_capture_process"))
vars(process).setdefault("recorder", None)


def calling_frames() -> list[types.FrameType]:
    frames, frame, here = [], inspect.currentframe(), os.path.dirname(__file__) + os.sep
    while frame is not None:
        if not frame.f_code.co_filename.startswith(here):
            frames.append(frame)
        frame = frame.f_back
    return frames


@functools.cache
def _gpu(index: int) -> dict[str, str]:
    import torch

    gpu = torch.cuda.get_device_properties(index)
    architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return {"device": gpu.name, "architecture": architecture}


def _version(package: str) -> Any:
    return getattr(sys.modules.get(package), "__version__", None)


class Full(Exception):
    """There is no room for more captures."""


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.clock = Clock()
        self.is_over = False
        self._calls = 0
        self._weights = Weights(settings.folder, self._reserve)
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self.rank: int | None = None
        self._lock = threading.RLock()
        self._is_busy = False
        self._share = 0

    def call(self, call: Call, plan: Callable[[], list[Plan]]) -> Any:
        name = call.name
        # Each file is begun before the kernel runs, so a process that dies in a call leaves that behind.
        begun: list[tuple[Snapshot, Unfinished]] = []
        moment: dict[str, Any] = {}
        try:
            with self._guard(name) as is_outermost:
                if is_outermost:
                    for snapshot in self._before(call, plan):
                        begun.append((snapshot, Unfinished(self.settings.folder)))
                moment = {"step": self.clock.step, "layer": self.clock.layer}
            result = call.run()
            for snapshot, file in begun:
                with self._guard(name):
                    self._write(snapshot, file, result, {"source": f"{call.package}.{name}", **moment})
            return result
        except BaseException as error:
            if begun:
                self.skip(f"{name}: it raised {type(error).__name__}")
            raise
        finally:
            for _, file in begun:
                file.close()

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[bool]:
        """Nothing that goes wrong in recording reaches the program, and no call made for it is recorded."""
        import torch

        with self._lock, torch.no_grad():
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield not was_busy
            except Exception as error:
                # From Python 3.12 on it forms a cycle with this frame, which would keep the caller's tensors alive.
                error.__traceback__ = None
                if isinstance(error, Full):
                    self._end(str(error))
                elif isinstance(error, OSError):
                    self._end(f"cannot write to {self.settings.folder}: {error.strerror or error}")
                else:
                    self.skip(f"{name}: {error!r:.200}")
            finally:
                self._is_busy = was_busy

    def _before(self, call: Call, plan: Callable[[], list[Plan]]) -> list[Snapshot]:
        import torch

        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            self.skip("made during graph capture. Replays are not seen either, so run the server eagerly")
            return []
        # A model knows its layers, and is not watched at all during a warm-up.
        callers = [] if call.is_in_model else calling_frames()
        if any(frame.f_code.co_name in WARM_UP_FUNCTIONS for frame in callers):
            self.skip("made on dummy data while the server warmed up")
            return []
        self.clock.tick(call, callers)
        if not self.is_in_range():
            return []
        return [Snapshot(each, self._weights) for each in plan() if self.settings.wants(each.op)]

    def is_in_range(self) -> bool:
        first, end = self.settings.steps
        return first <= self.clock.step and (end is None or self.clock.step < end)

    def _claim_rank(self) -> int:
        """That of torch.distributed or torchrun; if another process has it, the next that is free."""
        import torch

        is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        given = os.environ.get("RANK", "")
        rank = torch.distributed.get_rank() if is_grouped else int(given) if given.isdecimal() else 0
        with self.settings.status() as status:
            while rank in status.ranks:
                rank += 1
            status.ranks.append(rank)
        return rank

    def _reserve(self, size: int) -> None:
        if size > self._share:
            disk = shutil.disk_usage(self.settings.folder)
            if disk.free - size < min(SPARE_BYTES, disk.total // 20):
                raise Full(f"the disk of {self.settings.folder} is nearly full")
            with self.settings.status() as status:
                wanted = max(size - self._share, min(SHARE_BYTES, self.settings.max_bytes // 1000))
                taken = min(wanted, self.settings.max_bytes - status.bytes)
                status.bytes += taken
            if status.ended:
                raise Full(status.ended)
            self._share += taken
        if size > self._share:
            raise Full(f"the next call would pass --max-bytes {self.settings.max_bytes}")
        self._share -= size

    def _write(self, snapshot: Snapshot, file: Unfinished, result: Any, meta: dict[str, Any]) -> None:
        if self.is_over:
            return
        if self.rank is None:
            self.rank = self._claim_rank()
        gpu = next((tensor.device.index for tensor in snapshot.live.values() if tensor.is_cuda), None)
        meta |= {"rank": self.rank, "call": self._calls, "torch": _version("torch")}
        meta |= {"device": "cpu"} if gpu is None else {**_gpu(gpu), "triton": _version("triton")}
        meta["version"] = _version(meta["source"].partition(".")[0])
        content = snapshot.complete(result, {key: value for key, value in meta.items() if value is not None})
        self._reserve(len(content))
        layer = f"-layer{meta['layer']:02}" if meta["layer"] is not None else ""
        op = re.sub(r"\W", "_", snapshot.plan.op)
        name = f"step{meta['step']:05}-call{self._calls:06}{layer}-rank{self.rank}-{op}.safetensors"
        file.finish(name, content)
        self._calls += 1

    def skip(self, reason: str) -> None:
        with self._lock, contextlib.suppress(OSError), self.settings.status() as status:
            if reason not in status.skipped:
                say(f"skipping calls: {reason}")
            status.skip(reason)

    def _end(self, reason: str) -> None:
        self.is_over = True
        is_news = True
        with contextlib.suppress(OSError), self.settings.status() as status:
            is_news = not status.ended
            status.ended = status.ended or reason
        if is_news:
            say(f"the capture ends here, and the program goes on: {reason}")
