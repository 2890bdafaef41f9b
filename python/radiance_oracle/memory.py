"""The buffers and the stream of one torch device, as the C++ harness uses them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

from ._native import InputError, NoDevice
from .formats import DTYPES

_ALIGNMENT = 256

# After a capture that broke, torch's allocator still points at the graph.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


def find_device(wanted: str | torch.device | None) -> torch.device:
    """Without starting the GPU runtime, which forks of this process could then not use."""
    if wanted is None:
        wanted = "cuda" if torch.cuda.device_count() else "cpu"
    try:
        device = torch.device(wanted)
    except RuntimeError as error:
        raise InputError(f"device must be cpu, cuda or cuda:N, not {wanted!r}") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(
            f"device must be cpu, cuda or cuda:N, not {wanted!r}. A ROCm build of torch calls its GPUs cuda"
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise NoDevice(f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs, so there is no {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", current if device.index is None else device.index)


@functools.cache
def _side_stream(ordinal: int) -> torch.cuda.Stream:
    """Always the same, since torch keeps memory for each stream that it has used."""
    return torch.cuda.Stream(ordinal)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Torch then raises before it waits for the GPU, which would break a capture."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        # Torch also warns of this mode itself, and of an empty graph.
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)


class _Shared(ctypes.Structure):
    """What workers tell the process that forked them."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("room", ctypes.c_int),
        ("has_returned", ctypes.c_bool),
        ("has_skipped_tuning", ctypes.c_bool),
    )


class TorchMemory:
    """The device is not opened before `current`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ordinal = device.index or 0
        self._is_gpu = device.type == "cuda"
        self.vendor = ("amd" if torch.version.hip else "nvidia") if self._is_gpu else ""
        self.profile = ""
        self.shared = _Shared.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Shared)))
        self.shared.name = str(device).encode() if self._is_gpu else b"the CPU"

    @property
    def description(self) -> str:
        return f"{self.shared.name.decode()} (torch {torch.__version__})"

    @property
    def most_workers(self) -> int:
        return self.shared.room or 256

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes Triton and torch launch on this device and, as in a server, on a stream that is not the default."""
        if not self._is_gpu:
            yield
            return
        try:
            self.synchronize()
        except RuntimeError as error:
            raise NoDevice(f"this process cannot use {self.device}: {error}") from error
        properties = torch.cuda.get_device_properties(self.device)
        self.profile = "rdna3" if getattr(properties, "gcnArchName", "").startswith("gfx11") else ""
        self.shared.name = properties.name.encode()
        # Each worker takes about 1 GiB, and most of the memory is left to the kernels.
        self.shared.room = self.shared.room or max(torch.cuda.mem_get_info(self.device)[0] >> 32, 1)
        with torch.cuda.device(self.device), torch.cuda.stream(_side_stream(self.ordinal)):
            yield

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream if self._is_gpu else 0

    def allocate(self, size: int) -> torch.Tensor:
        storage = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=self.device)
        start = -storage.data_ptr() % _ALIGNMENT
        return storage[start : start + max(size, 1)]

    def view(
        self, buffer: torch.Tensor, offset: int, format_name: str, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        dtype = DTYPES[format_name]
        first = (int(buffer.storage_offset()) + offset) // dtype.itemsize
        return torch.empty(0, dtype=dtype, device=self.device).set_(buffer.untyped_storage(), first, shape, strides)

    def synchronize(self) -> None:
        if not self._is_gpu:
            return
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            raise RuntimeError(f"the GPU faulted: {str(error).splitlines()[0]}") from None

    def settle(self) -> None:
        """Waits for what a kernel has enqueued, unless that is being recorded into a graph."""
        if self._is_gpu and not torch.cuda.is_current_stream_capturing():
            self.synchronize()

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        if not _broken_graphs:
            # Frees the memory of earlier graphs.
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        with _refusing_to_wait():
            try:
                enqueue()
            finally:
                _end_capture(graph)
        return graph.replay


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _broken_graphs.append(graph)
        # Torch's random generator stays unusable until some capture has ended well.
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise
