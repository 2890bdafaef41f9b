"""vLLM's attention back ends, at the two methods that they share. Each lays out its cache in its own way."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan
from .binding import binds, require

_BACK_ENDS = (
    "flash_attn:FlashAttentionImpl",
    "triton_attn:TritonAttentionImpl",
    "rocm_attn:RocmAttentionImpl",
    "rocm_aiter_unified_attn:RocmAiterUnifiedAttentionImpl",
    "cpu_attn:CPUAttentionBackendImpl",
)
# Each of these changes which keys a query sees.
_MASKS = (
    "mm_prefix_range",
    "mm_prefix_query_range_tensor",
    "rswa_prefix_lens",
    "dynamic_causal",
    "dcp_context_kv_lens",
)


def _places(method: str) -> list[str]:
    return [f"vllm.v1.attention.backends.{each}.{method}" for each in _BACK_ENDS]


def _caches(back_end: Any, layer: Any, kv_cache: Tensor) -> tuple[Tensor, ...]:
    """Views of [blocks, page size, heads, channels]. ROCm's keys have their channels on two axes."""
    name, heads, size = type(back_end).__name__, back_end.num_kv_heads, back_end.head_size
    require(str(getattr(back_end.attn_type, "value", back_end.attn_type)) == "decoder", "it is no decoder's attention")
    if kv_cache.element_size() == 1:
        is_fp8 = back_end.kv_cache_dtype in ("fp8", "fp8_e4m3") and layer._k_scale.numel() == 1
        require(is_fp8 and name != "CPUAttentionBackendImpl", "its cache's format is unknown")
        kv_cache = kv_cache.view(sys.modules["vllm.platforms"].current_platform.fp8_dtype())
    is_shuffled = any(getattr(back_end, flag, False) for flag in ("_shuffle_kv_layout", "_use_interleaved_v_cache"))
    require(kv_cache.ndim == 4 and not is_shuffled, "its cache's layout is unknown")
    blocks, _, page, _ = kv_cache.shape
    if name == "RocmAttentionImpl":
        require(kv_cache.shape[1::2] == (2, heads * size), "its cache's layout is unknown")
        k = kv_cache[:, 0].view(blocks, heads, -1, page, 16 // kv_cache.element_size())
        return k.permute(0, 3, 1, 2, 4), kv_cache[:, 1].view(blocks, heads, size, page).permute(0, 3, 1, 2)
    require(kv_cache.shape[1::2] == (heads, 2 * size), "its cache's layout is unknown")
    if name == "CPUAttentionBackendImpl":
        require(getattr(layer, "isa", "") in ("vec", "vec16"), "its cache's layout is unknown")
        k, v = kv_cache.view(blocks, heads, 2, page, size).unbind(2)
        return k.view(blocks, heads, size, page).permute(0, 3, 1, 2), v.transpose(1, 2)
    return kv_cache.transpose(1, 2).split(size, -1)


def _scales(layer: Any, **operands: Tensor) -> dict[str, Tensor | None]:
    quantised = [name for name, operand in operands.items() if operand.element_size() == 1]
    return {f"{name}_scale": getattr(layer, f"_{name}_scale").reshape(1) for name in quantised}


@binds("kv_cache_write", *_places("do_kv_cache_update"))
def write(self: Any, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> list[Plan]:
    k_cache, v_cache = _caches(self, layer, kv_cache)
    inputs: dict[str, Tensor | None] = {"k": key[: len(slot_mapping)], "v": value[: len(slot_mapping)]}
    inputs |= _scales(layer, k=k_cache, v=v_cache)
    if k_cache.ndim == 4:
        return [
            Plan(
                "kv_cache_write", inputs | {"slot": slot_mapping, "k_cache": k_cache, "v_cache": v_cache}, lambda _: {}
            )
        ]
    # No view has the op's shape, so the pages in use are copied, and the others go unchecked.
    page = k_cache.shape[1]
    blocks, places = (slot_mapping.clamp(min=0) // page).unique(return_inverse=True)

    def pages() -> dict[str, Tensor]:
        return {"k_cache": k_cache[blocks].flatten(3), "v_cache": v_cache[blocks]}

    copies = pages()

    def outputs(result: Any) -> dict[str, Tensor]:
        # The recorder reads a cache back from where it found it.
        return {name: copies[name].copy_(now) for name, now in pages().items()}

    inputs["slot"] = torch.where(slot_mapping < 0, slot_mapping, places * page + slot_mapping % page)
    return [Plan("kv_cache_write", inputs | copies, outputs)]


@binds("paged_attention", *_places("forward"), harmless="key value")
def attend(self: Any, layer: Any, query: Tensor, kv_cache: Tensor, attn_metadata: Any, output: Tensor) -> list[Plan]:
    # Without that method, the new keys are written within this call.
    if attn_metadata is None or not hasattr(self, "do_kv_cache_update"):
        return []
    k_cache, v_cache = _caches(self, layer, kv_cache)
    is_masked = any(getattr(attn_metadata, name, None) is not None for name in _MASKS)
    is_plain = self.alibi_slopes is None and getattr(self, "chunk_lookback", -1) < 0 and not is_masked
    require(is_plain and getattr(attn_metadata, "causal", True) is True, "it has ALiBi, or a mask that is not causal")
    count, lengths = attn_metadata.num_actual_tokens, attn_metadata.seq_lens
    table = attn_metadata.block_table[: len(lengths)]
    if k_cache.ndim == 5:
        require(kv_cache.element_size() > 1, "its prefill reads the new keys before they are quantised")
        blocks, table = table[:, : -(-int(lengths.max()) // k_cache.shape[1])].unique(return_inverse=True)
        k_cache, v_cache = k_cache[blocks].flatten(3), v_cache[blocks]
    inputs = {"q": query[:count], "k_cache": k_cache, "v_cache": v_cache, "block_table": table.int()}
    inputs |= {"cu_seqlens": attn_metadata.query_start_loc[: len(lengths) + 1], "kv_lengths": lengths}
    inputs |= _scales(layer, q=query, k=k_cache, v=v_cache)
    inputs["sinks"] = None if self.sinks is None else self.sinks.float()
    window = self.sliding_window[0] + 1 if isinstance(self.sliding_window, tuple) else max(self.sliding_window, 0)
    params = {"scale": self.scale, "window": window, "softcap": self.logits_soft_cap}
    return [Plan("paged_attention", inputs, lambda _: {"out": output[:count]}, params)]
