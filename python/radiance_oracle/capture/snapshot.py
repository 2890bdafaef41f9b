"""Copies one call's tensors, and writes them as a capture."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .plan import Plan, Unsupported, describe

if TYPE_CHECKING:
    from torch import Tensor


# The device memory that a checksum borrows is 16 bytes for each of these.
CHECKSUM_ELEMENTS = 2**21


def host_copy(tensor: Tensor) -> Tensor:
    """Dense, and sharing nothing."""
    import torch

    if tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None):
        tensor = tensor.view(torch.uint8)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def write_atomically(path: Path, content: bytes) -> None:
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


def _checksum(pool: Tensor, kept: Sequence[int]) -> str:
    """Of the bits of every other slot. A pool can take gigabytes, so it is summed where it lies, a piece at a time."""
    import torch

    bits = pool.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[pool.element_size()])
    scattered = torch.arange(1, bits[0].numel() + 1, device=pool.device) * 0x2545F4914F6CDD1D
    # An odd weight has an inverse modulo 2^64, so no change of a single element goes unseen.
    weights = ((scattered ^ (scattered >> 29)) | 1).view(bits.shape[1:])
    piece = max(1, CHECKSUM_ELEMENTS // weights.numel())
    sums = torch.cat(
        [(bits[first : first + piece] * weights).flatten(1).sum(1) for first in range(0, len(bits), piece)]
    )
    sums[list(kept)] = 0
    return hashlib.blake2b(repr(sums.tolist()).encode(), digest_size=16).hexdigest()


class Snapshot:
    """Made before the kernel runs, and completed after."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.params = {name: describe(value) for name, value in plan.params.items() if value is not None}
        self.live = {name: tensor for name, tensor in plan.inputs.items() if tensor is not None}
        self.strides = {f"inputs/{name}": tensor.stride() for name, tensor in self.live.items()}
        self.tensors = {f"inputs/{name}": host_copy(x) for name, x in self.live.items() if name not in plan.pools}
        self.pools: dict[str, dict[str, Any]] = {}
        for name, slots in plan.pools.items():
            pool = self.live[name]
            kept = self._renumber(slots, len(pool))
            self.tensors[f"inputs/{name}"] = host_copy(pool[kept])
            self.pools[name] = {"slots": kept, "before": _checksum(pool, kept)}

    def _renumber(self, slots: str, pool_size: int) -> list[int]:
        """In order of first use, so that runs which were given different slots still compare equal."""
        table = self.live[slots]
        indices, null_slot = table.flatten().tolist(), int(self.params.get("null_slot") or 0)
        # An index that is out of range stays so, for `check` to report.
        kept = [slot for slot in dict.fromkeys([null_slot, *indices]) if 0 <= slot < pool_size] or [0]
        places = {slot: place for place, slot in enumerate(kept)}
        recorded = self.tensors[f"inputs/{slots}"].view(-1)
        recorded.copy_(recorded.new_tensor([places.get(slot, slot) for slot in indices]))
        self.params["null_slot"] = places.get(null_slot, null_slot)
        return kept

    def complete(self, result: Any, meta: Mapping[str, Any]) -> bytes:
        from safetensors.torch import save

        for name, tensor in self.plan.outputs(result).items():
            if tensor is None:
                raise Unsupported(f"it returns no {name}")
            self.tensors[f"outputs/{name}"] = host_copy(tensor)
            self.strides[f"outputs/{name}"] = tensor.stride()
        for name, pool in self.pools.items():
            self.tensors[f"outputs/{name}"] = host_copy(self.live[name][pool["slots"]])
            pool["after"] = _checksum(self.live[name], pool["slots"])
        fields = {
            "params": self.params,
            "meta": {**meta, **self.plan.meta},
            "strides": self.strides,
            "pools": self.pools,
        }
        metadata = {key: json.dumps(value, default=describe) for key, value in fields.items()}
        if self.plan.graph:
            metadata |= {"format_version": "2", "graph": self.plan.graph}
        return save(self.tensors, {"op": self.plan.op, **metadata})
