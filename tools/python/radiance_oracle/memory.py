"""The buffers and the stream of one torch device, as the C++ harness uses them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch

from ._native import InputError, NoDevice
from .formats import DTYPES

_ALIGNMENT = 256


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
    return device


class TorchMemory:
    """Work runs on torch's current stream. The whole device is waited for, in case a kernel uses another."""

    def __init__(self, device: str | torch.device | None) -> None:
        self.device = _find_device(device)
        self._is_gpu = self.device.type == "cuda"
        self.description = f"the CPU (torch {torch.__version__})"
        self.profile = ""
        if self._is_gpu:
            try:
                self.synchronize()
            except RuntimeError as error:
                raise NoDevice(f"this process cannot use {self.device}; after a GPU fault, start a new one") from error
            properties = torch.cuda.get_device_properties(self.device)
            self.description = f"{properties.name} (torch {torch.__version__})"
            self.profile = "rdna3" if getattr(properties, "gcnArchName", "").startswith("gfx11") else ""

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Makes this the device on which Triton and torch launch."""
        return torch.cuda.device(self.device) if self._is_gpu else contextlib.nullcontext()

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
        self.synchronize()
        torch.frombuffer(host, dtype=torch.uint8).copy_(buffer[offset : offset + len(host)])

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

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        if not self._is_gpu:
            return None
        graph = torch.cuda.CUDAGraph()
        # A failed capture leaves torch's own side stream current; the outer context puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream(self.device)), torch.cuda.graph(graph):
            enqueue()
        return graph.replay
