"""The buffers and the stream of one torch device, as the C++ harness uses them."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

from ._native import InputError, NoDevice
from .formats import DTYPES

_ALIGNMENT = 256

# After a capture that broke, torch's allocator still points at the graph.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


def _find_device(wanted: str | torch.device | None) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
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
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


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


class TorchMemory:
    """It holds nothing of the device's, so a worker can be sent a copy."""

    def __init__(self, device: str | torch.device | None) -> None:
        self.device = _find_device(device)
        self.ordinal = self.device.index or 0
        self._is_gpu = self.device.type == "cuda"
        self.vendor = ("amd" if torch.version.hip else "nvidia") if self._is_gpu else ""
        self.description = f"the CPU (torch {torch.__version__})"
        self.profile = ""
        self.why_not_capturable = ""
        """If it is known, no capture is tried."""
        if self._is_gpu:
            try:
                self.synchronize()
            except RuntimeError as error:
                raise NoDevice(f"this process cannot use {self.device}; after a GPU fault, start a new one") from error
            properties = torch.cuda.get_device_properties(self.device)
            self.description = f"{properties.name} (torch {torch.__version__})"
            self.profile = "rdna3" if getattr(properties, "gcnArchName", "").startswith("gfx11") else ""

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes Triton and torch launch on this device and, as in a server, on a stream that is not the default."""
        if not self._is_gpu:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(_side_stream(self.ordinal)):
            self.synchronize()
            yield

    def room_for_workers(self) -> int:
        """Each takes about 1 GiB, and most of the memory is left to the caller. More than 8 only take turns."""
        return min(max(torch.cuda.mem_get_info(self.device)[0] >> 32, 1), 8) if self._is_gpu else 8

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

    def upload(self, buffer: torch.Tensor, offset: int, host: memoryview) -> None:
        buffer[offset : offset + len(host)].copy_(torch.frombuffer(host, dtype=torch.uint8))

    def download(self, buffer: torch.Tensor, offset: int, host: memoryview) -> None:
        try:
            torch.frombuffer(host, dtype=torch.uint8).copy_(buffer[offset : offset + len(host)])
        except RuntimeError:
            self.synchronize()
            raise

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
        if self.why_not_capturable:
            raise RuntimeError(self.why_not_capturable)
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
