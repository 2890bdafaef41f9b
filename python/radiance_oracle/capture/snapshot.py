"""Copies what one call uses of its tensors, and lays that out as a capture."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import checksum
from .files import host_copy
from .plan import Plan, Unsupported, describe

if TYPE_CHECKING:
    from torch import Tensor

    from .weights import Weights

CACHES = ("k_cache", "v_cache")


def _places(indices: Iterable[int], pool_size: int) -> dict[int, int]:
    """The new number of each slot, in order of first use, so that runs which were given other slots compare equal.

    An index that is out of range gets none, and stays as it is for `check` to report.
    """
    kept = [index for index in dict.fromkeys(indices) if 0 <= index < pool_size] or [0][:pool_size]
    return {index: place for place, index in enumerate(kept)}


def _slots_of(pool: Tensor, kept: list[int]) -> Tensor:
    return host_copy(checksum.as_integers(pool)[kept].view(pool.dtype))


class Snapshot:
    """Made before the kernel runs, and completed after. The caches of the attention ops need no entry in `pools`."""

    def __init__(self, plan: Plan, weights: Weights | None = None) -> None:
        self.plan = plan
        self.params = {name: describe(value) for name, value in plan.params.items() if value is not None}
        self.live = {name: tensor for name, tensor in plan.inputs.items() if tensor is not None}
        self.strides = {f"inputs/{name}": tensor.stride() for name, tensor in self.live.items()}
        self.tensors: dict[str, Tensor] = {}
        self.pools: dict[str, dict[str, Any]] = {}
        self.weights: dict[str, dict[str, Any]] = {}
        is_paged = not plan.graph and all(name in self.live and self.live[name].ndim == 4 for name in CACHES)
        if is_paged and plan.op == "paged_attention" and {"block_table", "kv_lengths"} <= self.live.keys():
            self._keep_pages_read()
        elif is_paged and plan.op == "kv_cache_write" and "slot" in self.live:
            self._keep_pages_written()
        else:
            for name, table in plan.pools.items():
                self._keep_slots(name, table)
        for name, tensor in self.live.items():
            key = f"inputs/{name}"
            if key in self.tensors:
                continue
            if entry := weights and weights.entry(name, tensor):
                self.weights[key] = entry
            else:
                self.tensors[key] = host_copy(tensor)

    def _renumber(self, table: str, indices: list[int], shape: Sequence[int]) -> None:
        import torch

        self.tensors[f"inputs/{table}"] = torch.tensor(indices, dtype=self.live[table].dtype, device="cpu").view(shape)

    def _keep_state(self, name: str, kept: list[int]) -> None:
        self.tensors[f"inputs/{name}"] = _slots_of(self.live[name], kept)
        self.pools[name] = {"slots": kept, "before": checksum.of_other_slots(self.live[name], kept)}

    def _keep_slots(self, name: str, table: str) -> None:
        slots, null_slot = self.live[table].flatten().tolist(), int(describe(self.plan.params.get("null_slot") or 0))
        places = _places([null_slot, *slots], len(self.live[name]))
        self._renumber(table, [places.get(slot, slot) for slot in slots], self.live[table].shape)
        self.params["null_slot"] = places.get(null_slot, null_slot)
        self._keep_state(name, list(places))

    def _keep_pages_written(self) -> None:
        blocks, page_size = self.live["k_cache"].shape[:2]
        rows = [divmod(slot, page_size) for slot in self.live["slot"].flatten().tolist()]
        places = _places((block for block, _ in rows), blocks)
        slots = [places.get(block, block) * page_size + row for block, row in rows]
        self._renumber("slot", slots, self.live["slot"].shape)
        for name in CACHES:
            self._keep_state(name, list(places))

    def _keep_pages_read(self) -> None:
        blocks, page_size = self.live["k_cache"].shape[:2]
        lengths, table = self.live["kv_lengths"].flatten().tolist(), self.live["block_table"]
        starts = self.live["cu_seqlens"].flatten().tolist() if "cu_seqlens" in self.live else range(len(lengths) + 1)
        window = int(self.params.get("window", 0))
        pages = [
            range(
                max(length - (end - start) - window + 1, 0) // page_size if window > 0 else 0, -(-length // page_size)
            )
            for length, start, end in zip(lengths, starts[:-1], starts[1:], strict=True)
        ]
        table = table[:, : max([1, *(each.stop for each in pages)])]
        entries = [
            (block, page in seen)
            for row, seen in zip(table.tolist(), pages, strict=True)
            for page, block in enumerate(row)
        ]
        places = _places((block for block, is_seen in entries if is_seen), blocks)
        self._renumber(
            "block_table", [places.get(block, block) if is_seen else 0 for block, is_seen in entries], table.shape
        )
        for name in CACHES:
            self.tensors[f"inputs/{name}"] = _slots_of(self.live[name], list(places))

    def complete(self, result: Any, meta: Mapping[str, Any]) -> bytes:
        from safetensors.torch import save

        for name, tensor in self.plan.outputs(result).items():
            if tensor is None:
                raise Unsupported(f"it returns no {name}")
            self.strides[f"outputs/{name}"] = tensor.stride()
            if name not in self.pools:
                self.tensors[f"outputs/{name}"] = host_copy(tensor)
        for name, pool in self.pools.items():
            self.tensors[f"outputs/{name}"] = _slots_of(self.live[name], pool["slots"])
            pool["after"] = checksum.of_other_slots(self.live[name], pool["slots"])
        fields = {
            "params": self.params,
            "meta": {**meta, **self.plan.meta},
            "strides": self.strides,
            "pools": self.pools,
        }
        metadata = {key: json.dumps(value, default=describe) for key, value in fields.items()}
        if self.plan.graph:
            metadata |= {"format_version": "2", "graph": self.plan.graph}
        if self.weights:
            metadata |= {"format_version": "2", "weights": json.dumps(self.weights)}
        return save(self.tensors, {"op": self.plan.op, **metadata})
