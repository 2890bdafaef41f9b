"""Brings tensors to the host, and bytes to the disk."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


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


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """The file appears whole or not at all, replaces nothing, and only its owner can read it."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, f"{path.name} exists already")
        os.rename(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
