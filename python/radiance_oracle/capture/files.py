"""Brings tensors to the host, and bytes to the disk."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

UNFINISHED_GLOB = ".unfinished-*.tmp"


def _storable(tensor: Tensor) -> Tensor:
    import torch

    is_fp4 = tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None)
    return tensor.detach().view(torch.uint8) if is_fp4 else tensor.detach()


def host_copy(tensor: Tensor) -> Tensor:
    """Dense, and sharing nothing."""
    import torch

    tensor = _storable(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def host_view(tensor: Tensor) -> Tensor:
    """Dense, and a copy only where it must be."""
    return _storable(tensor) if tensor.is_cpu and tensor.is_contiguous() else host_copy(tensor)


class Unfinished:
    """A file that appears whole or not at all, replaces nothing, and that only its owner can read."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder
        self._path = os.path.join(folder, UNFINISHED_GLOB.replace("*", os.urandom(8).hex()))
        self._file = open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115

    def finish(self, name: str, content: bytes | memoryview) -> None:
        with self._file:
            self._file.write(content)
        path = os.path.join(self._folder, name)
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, f"{name} exists already")
        os.rename(self._path, path)
        self._path = ""

    def close(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            self._file.close()


def remove_unfinished(folder: Path) -> int:
    """Returns how many there were."""
    paths = list(folder.rglob(UNFINISHED_GLOB))
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with contextlib.closing(Unfinished(path.parent)) as file:
        file.finish(path.name, content)
