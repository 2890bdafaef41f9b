"""Stores each weight once, beside the calls that use it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import checksum
from .files import host_view, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS_FOLDER = "weights"
# Anything smaller costs less to copy than to recognise.
SMALLEST_BYTES = 2**16
WEIGHT_NAMES = re.compile(r"weight|w13|w2|cos_sin|constant\..*")
# Another input counts as a weight once more calls had it than share one activation.
REPEATS = 6
MOST_REMEMBERED = 2**16


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in (folder / WEIGHTS_FOLDER).glob("*.weight"))


@dataclasses.dataclass
class Sighting:
    checksum: str
    calls: int = 0
    entry: dict[str, Any] | None = None


class Weights:
    """Remembers where tensors lay, and holds none of them."""

    def __init__(self, folder: str, reserve: Callable[[int], None]) -> None:
        self._folder = Path(folder, WEIGHTS_FOLDER)
        self._reserve = reserve
        self._seen: dict[Any, Sighting] = {}

    def entry(self, name: str, tensor: Tensor) -> dict[str, Any] | None:
        """What a capture says in place of this input. None if the capture is to hold the input itself."""
        import torch

        if tensor.nbytes < SMALLEST_BYTES:
            return None
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        # Only the contents tell: torch's version counter misses a write through `.data`, NumPy or a kernel.
        now = checksum.of_tensor(tensor)
        seen = self._seen.pop(place, None)
        seen = self._seen[place] = seen if seen is not None and seen.checksum == now else Sighting(now)
        seen.calls += 1
        if len(self._seen) > MOST_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        is_parameter = isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
        if seen.entry is None and (is_parameter or WEIGHT_NAMES.fullmatch(name) or seen.calls >= REPEATS):
            seen.entry = self._store(host_view(tensor))
        return seen.entry

    def _store(self, tensor: Tensor) -> dict[str, Any]:
        content = checksum.as_integers(tensor).numpy().data
        name = hashlib.sha256(content).hexdigest()
        path = self._folder / f"{name}.weight"
        if not path.exists():
            self._reserve(content.nbytes)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            # Another rank may have come first.
            with contextlib.suppress(FileExistsError):
                write_atomically(path, content)
        return {"sha256": name, "crc32": zlib.crc32(content), "dtype": str(tensor.dtype), "shape": list(tensor.shape)}
