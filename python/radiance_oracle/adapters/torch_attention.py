"""PyTorch's fused attention kernels. They take no pages, so each sequence's keys are gathered first."""

from __future__ import annotations

import itertools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from .._native import Decline
from ..call import Call
from ..declare import kernel

_served = kernel(
    "paged_attention",
    cache_dtype="dtype",
    softcap=0,
    sinks=False,
    lse=False,
    pad_rows=("free", "untouched"),
    head_size=(32, 64, 72, 96, 128, 192, 256),
    launch=("eager", "alternate"),
)


def _mask(call: Call, queries: int, keys: torch.Tensor) -> torch.Tensor | None:
    if not call.window:
        return causal_lower_right(queries, len(keys)) if call.causal else None
    ahead = keys - (keys[-1] + 1 - queries + torch.arange(queries, device=keys.device))[:, None]
    return (ahead > -call.window) & (ahead <= 0) if call.causal else ahead > -call.window


def _attend(call: Call, backend: SDPBackend) -> None:
    page_size, kv_heads = call.k_cache.shape[1:3]
    spans = itertools.pairwise(call.cu_seqlens.tolist())
    for (begin, end), length, table in zip(spans, call.kv_lengths.tolist(), call.block_table.long(), strict=True):
        if begin == end or length == 0:
            continue
        first = max(length - (end - begin) - call.window + 1, 0) if call.window else 0
        keys = torch.arange(first, length, device=table.device)
        k, v = (
            cache[table[keys // page_size], keys % page_size].repeat_interleave(call.q.shape[1] // kv_heads, 1)
            for cache in (call.k_cache, call.v_cache)
        )
        q = call.q[begin:end].clone(memory_format=torch.contiguous_format)
        q, k, v = (rows.transpose(0, 1)[None] for rows in (q, k, v))
        mask = _mask(call, end - begin, keys)
        if backend == SDPBackend.CUDNN_ATTENTION and call.causal and not call.window:
            mask = torch.ones(end - begin, length, dtype=torch.bool, device=q.device).tril(length - end + begin)
        try:
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=call.scale)
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
            raise Decline(f"torch has no {backend.name} kernel for this call") from error
        call.out[begin:end] = out[0].transpose(0, 1)


@kernel("paged_attention", name="torch.flash_attention", window=0)
@_served
def flash(call: Call) -> None:
    _attend(call, SDPBackend.FLASH_ATTENTION)


@kernel("paged_attention", name="torch.cudnn_attention")
@_served
def cudnn(call: Call) -> None:
    _attend(call, SDPBackend.CUDNN_ATTENTION)


@kernel("paged_attention", name="torch.efficient_attention")
@_served
def efficient(call: Call) -> None:
    _attend(call, SDPBackend.EFFICIENT_ATTENTION)
