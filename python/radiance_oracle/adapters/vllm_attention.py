"""vLLM's Triton kernels for the KV write, attention and the merge of its parts."""

from __future__ import annotations

from typing import Any

import torch

from ..call import Call
from ..declare import kernel
from .upstream import Upstream, dense, pool_or_copy

_write = Upstream("vllm.v1.attention.ops.triton_reshape_and_cache_flash:triton_reshape_and_cache_flash")
_attention = Upstream("vllm.v1.attention.ops.triton_unified_attention:unified_attention")
_quant_mode = Upstream("vllm.v1.kv_cache_interface:KVQuantMode")
_merge = Upstream("vllm.v1.attention.ops.triton_merge_attn_states:merge_attn_states")

_served = kernel(
    "paged_attention",
    cache_dtype=("dtype", "dtype", "e4m3fn"),
    lse=False,
    pad_rows="free",
    page_size=(16, 16, 32, 64, 528, 784),  # The backend states that it takes only multiples of 16.
    head_size=(32, 64, 72, 96, 128, 192, 256),
    launch=("eager", "alternate"),
)


def _or_one(scale: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    return torch.ones(1, device=like.device) if scale is None else scale


@kernel("kv_cache_write", name="vllm.reshape_and_cache_flash", cache_dtype=("dtype", "e4m3fn"))
def write(call: Call) -> None:
    # The kernel takes the strides of one cache for both.
    are_alike = call.k_cache.stride() == call.v_cache.stride()
    k, v = (rows if rows[0].is_contiguous() else dense(rows) for rows in (call.k, call.v))
    form = "fp8" if call.k_cache.element_size() == 1 else "auto"
    with (
        pool_or_copy(call, call.k_cache, as_it_is=are_alike) as k_cache,
        pool_or_copy(call, call.v_cache, as_it_is=are_alike) as v_cache,
    ):
        _write(k, v, k_cache, v_cache, call.slot, form, _or_one(call.k_scale, k), _or_one(call.v_scale, k))


def _attend(call: Call, **splits: Any) -> None:
    is_fp8 = call.k_cache.element_size() == 1
    _attention(
        call.q,
        call.k_cache,
        call.v_cache,
        call.out,
        cu_seqlens_q=call.cu_seqlens,
        max_seqlen_q=int(call.cu_seqlens.diff().max()),
        seqused_k=call.kv_lengths,
        max_seqlen_k=int(call.kv_lengths.max()),
        softmax_scale=call.scale,
        causal=bool(call.causal),
        window_size=(call.window - 1, 0 if call.window else -1),
        block_table=call.block_table,
        softcap=call.softcap,
        q_descale=call.q_scale if call.q.element_size() == 1 else None,
        k_descale=_or_one(call.k_scale, call.q),
        v_descale=_or_one(call.v_scale, call.q),
        sinks=call.sinks,
        kv_quant_mode=_quant_mode(int(is_fp8)),
        **splits,
    )


# Without the causal mask its window reaches both ways, which is another op.
@kernel("paged_attention", name="vllm.unified_attention", causal=True)
@_served
def attention(call: Call) -> None:
    _attend(call)


@kernel("paged_attention", name="vllm.unified_attention.split", causal=True)
@_served
def split_attention(call: Call) -> None:
    """vLLM splits the keys if no sequence has many queries."""
    tokens, heads, size = call.q.shape
    shape = (tokens, heads, 16)
    _attend(
        call,
        seq_threshold_3D=128,
        num_par_softmax_segments=shape[-1],
        softmax_segm_output=torch.full((*shape, 1 << (size - 1).bit_length()), torch.nan, device=call.q.device),
        softmax_segm_max=torch.full(shape, torch.nan, device=call.q.device),
        softmax_segm_expsum=torch.full(shape, torch.nan, device=call.q.device),
    )


@kernel("merge_attention_states", name="vllm.merge_attn_states", parts=2, lse_base="e", empty_outs="finite")
def merge(call: Call) -> dict[str, torch.Tensor]:
    outs, out = dense(call.outs), dense(call.out)
    _merge(out, outs[0], call.lses[0], outs[1], call.lses[1], call.lse)
    return {"out": out}
