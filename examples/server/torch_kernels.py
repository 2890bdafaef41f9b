"""The kernels that server.py calls, in plain torch under vLLM's names, so that it runs without a GPU."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def _convolve(x: Tensor, history: Tensor, weight: Tensor) -> Tensor:
    """x is [channels, tokens]. The history moves on."""
    window = torch.cat([history, x], dim=1)
    history.copy_(window[:, -history.shape[1] :])
    products = window.float().unfold(1, weight.shape[1], 1) * weight.float()[:, None]
    return silu(products.sum(-1)).to(x.dtype)


def _normalised(x: Tensor) -> Tensor:
    return x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _gates(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return -A_log.exp() * softplus(a.float() + dt_bias.float()), b.float().sigmoid()


def _split(mixed: Tensor, key_heads: int, head_size: int) -> tuple[Tensor, Tensor, Tensor]:
    heads = mixed.unfold(1, head_size, head_size)
    return heads[:, :key_heads], heads[:, key_heads : 2 * key_heads], heads[:, 2 * key_heads :]


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """One token of the delta rule, on a state of [value heads, V, K]."""
    q, k = (x.float().repeat_interleave(len(v) // len(x), dim=0)[:, None] for x in (q, k))
    state *= g.exp()[:, None, None]
    state += (beta[:, None] * (v.float() - (state * k).sum(-1)))[..., None] * k
    return (state * q).sum(-1)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str,
    null_block_id: int = 0,
) -> Tensor:
    out = torch.empty_like(x)
    for n, (begin, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        history = conv_states[int(cache_indices[n])]
        out[:, begin:end] = _convolve(x[:, begin:end], history if has_initial_state[n] else history.zero_(), weight)
    return out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: None,
    activation: str,
    conv_state_indices: Tensor,
    null_block_id: int = 0,
) -> Tensor:
    for row, slot in zip(x, conv_state_indices.tolist(), strict=True):
        if slot != null_block_id:
            row.copy_(_convolve(row[:, None], conv_state[slot], weight)[:, 0])
    return x


def fused_post_conv_prep(
    conv_output: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    num_k_heads: int,
    head_k_dim: int,
    head_v_dim: int,
) -> tuple[Tensor, ...]:
    q, k, v = _split(conv_output, num_k_heads, head_k_dim)
    return _normalised(q).to(q.dtype), _normalised(k).to(k.dtype), v, *_gates(a, b, A_log, dt_bias)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    output_final_state: bool,
    cu_seqlens: Tensor,
    scale: None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    out, states = torch.empty_like(v), initial_state.clone()
    for state, (begin, end) in zip(states, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        for token in range(begin, end):
            out[0, token] = _advance(state, *(x[0, token] for x in (q, k, v, g, beta))) * k.shape[-1] ** -0.5
    return out, states


def fused_recurrent_gated_delta_rule_packed_decode_kernel(
    mixed_qkv: Tensor, gates: tuple[Tensor, Tensor], scale: float, h0: Tensor, out: Tensor, ssm_state_indices: Tensor
) -> None:
    _, value_heads, _, head_size = h0.shape
    q, k, v = _split(mixed_qkv, (mixed_qkv.shape[1] // head_size - value_heads) // 2, head_size)
    operands = (_normalised(q) * scale, _normalised(k), v, *gates)
    for n, slot in enumerate(ssm_state_indices.tolist()):
        out[n, 0] = _advance(h0[slot], *(x[n] for x in operands)) if slot > 0 else 0


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[Tensor, Tensor]:
    gates = _gates(a, b, A_log, dt_bias)
    fused_recurrent_gated_delta_rule_packed_decode_kernel(
        mixed_qkv=mixed_qkv, gates=gates, scale=scale, h0=initial_state, out=out, ssm_state_indices=ssm_state_indices
    )
    return out, initial_state


def layer_norm_fwd(
    x: Tensor, weight: Tensor, bias: None, eps: float, z: Tensor, is_rms_norm: bool, group_size: None = None
) -> tuple[Tensor, None, Tensor]:
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x.float() * scale * weight.float() * silu(z.float())).to(x.dtype), None, scale
