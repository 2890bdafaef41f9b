"""vLLM's Triton kernels for the causal convolution and the gated delta rule.

Operands keep their strides wherever the kernel takes strides. The others are made dense, as vLLM's layers do.
"""

from __future__ import annotations

from typing import Any

import torch

from ..call import Call
from ..capture.bindings import vllm as bound
from ..declare import kernel
from .upstream import Upstream, batch, state_with_dense_slots, with_pad_rows

Outputs = dict[str, torch.Tensor]

_conv_prefill = Upstream(*bound.conv_prefill.places)
_conv_update = Upstream(*bound.conv_update.places)
_layer_gating = Upstream(
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:fused_gdn_gating",
    "vllm.model_executor.layers.mamba.gdn_linear_attn:fused_gdn_gating",
    "vllm.model_executor.models.qwen3_next:fused_gdn_gating",
)
_gating = Upstream(*bound.gates.places)
_post_conv = Upstream(*bound.post_conv.places)
_l2norm = Upstream(*bound.l2norm_fwd.places)
_layer_norm = Upstream(*bound.layer_norm.places)
_gating_update = Upstream(*bound.gating_decode.places)
_packed_decode = Upstream(*bound.packed_decode.places)
_cumsum = Upstream(*bound.delta_rule_op("cumsum:chunk_local_cumsum"))
_kkt = Upstream(*bound.delta_rule_op("chunk_scaled_dot_kkt:chunk_scaled_dot_kkt_fwd"))
_solve_tril = Upstream(*bound.delta_rule_op("solve_tril:solve_tril"))
_wu = Upstream(*bound.delta_rule_op("wy_fast:recompute_w_u_fwd"))
_chunk_h = Upstream(*bound.delta_rule_op("chunk_delta_h:chunk_gated_delta_rule_fwd_h"))
_chunk_o = Upstream(*bound.chunk_output.places)
_prefill = Upstream(*bound.prefill.places)


def _conv_options(function: Upstream, call: Call, activation: str) -> dict[str, Any]:
    null_slot = "null_block_id" if function.takes("null_block_id") else "pad_slot_id"
    return {"activation": None if activation == "none" else activation, null_slot: call.null_slot}


def _convolve_prefill(call: Call, activation: str) -> torch.Tensor:
    return _conv_prefill(
        call.x.T,
        call.weight,
        call.bias,
        call.conv_state,
        call.cu_seqlens,
        cache_indices=call.slot,
        has_initial_state=call.has_initial_state,
        **_conv_options(_conv_prefill, call, activation),
    ).T


def _copy_with_pitch(x: torch.Tensor) -> torch.Tensor:
    """Far rows come out dense, since their gaps would take many GiB."""
    return x.clone() if max(x.stride()) > 1 << 20 else x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _convolve_update(call: Call, slot: torch.Tensor, activation: str) -> torch.Tensor:
    """Without cu_seqlens the result has one row per sequence."""
    is_packed = call.cu_seqlens is not None
    x = call.x if is_packed else call.x[: len(slot)]
    return _conv_update(
        _copy_with_pitch(x),  # The kernel overwrites its input.
        call.conv_state,
        call.weight,
        call.bias,
        conv_state_indices=slot,
        num_accepted_tokens=call.num_accepted,
        query_start_loc=call.cu_seqlens,
        max_query_len=int(call.cu_seqlens.diff().max()) if is_packed else -1,
        **_conv_options(_conv_update, call, activation),
    )


def _decode(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    def tokens(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[: len(call.slot), None] if call.cu_seqlens is None else tensor[None]

    with state_with_dense_slots(call) as state:
        out, _ = _gating_update(
            A_log=call.A_log,
            a=call.a,
            b=call.b,
            dt_bias=call.dt_bias,
            q=tokens(q),
            k=tokens(k),
            v=tokens(v),
            scale=call.scale,
            initial_state=state,
            cu_seqlens=call.cu_seqlens,
            ssm_state_indices=call.slot,
            num_accepted_tokens=call.num_accepted,
            use_qk_l2norm_in_kernel=bool(call.l2norm),
        )
    return with_pad_rows(out.flatten(0, 1), call.out)


@kernel("causal_conv1d_prefill", name="vllm.causal_conv1d_fn", null_slot=(0, -1))
def conv_prefill(call: Call) -> torch.Tensor:
    return _convolve_prefill(call, call.activation)


@kernel("causal_conv1d_update", name="vllm.causal_conv1d_update", null_slot=(0, -1))
def conv_update(call: Call) -> torch.Tensor:
    return with_pad_rows(_convolve_update(call, call.slot, call.activation), call.out)


@kernel("gdn_gating", name="vllm.gating")
def gating(call: Call) -> Outputs:
    if _gating.exists():
        g, beta = _gating(call.a, call.b, call.A_log, call.dt_bias)
        return {"g": g, "beta": beta}
    g, beta = _layer_gating(call.A_log, call.a.contiguous(), call.b.contiguous(), call.dt_bias)
    return {"g": g[0], "beta": beta[0]}


@kernel("l2norm", name="vllm.l2norm_fwd")
def l2norm(call: Call) -> Outputs:
    return {"out": _l2norm(call.x.contiguous(), call.eps)}


@kernel("gated_rmsnorm", name="vllm.layer_norm_fwd")
def gated_norm(call: Call) -> None:
    _layer_norm(
        call.x, call.weight, None, call.eps, z=call.z, out=call.out, is_rms_norm=True, activation=call.activation
    )


@kernel("gdn_decode", name="vllm.sigmoid_gating_update")
def gating_update(call: Call) -> torch.Tensor:
    return _decode(call, call.q, call.k, call.v)


@kernel("gdn_decode", name="vllm.packed_decode", mode="plain")
def packed_decode(call: Call) -> torch.Tensor:
    rows = len(call.slot)
    out = call.out.new_empty(rows, 1, *call.out.shape[1:])
    with state_with_dense_slots(call) as state:
        _packed_decode(
            mixed_qkv=torch.cat([part[:rows].flatten(1) for part in (call.q, call.k, call.v)], 1),
            a=call.a[:rows],
            b=call.b[:rows],
            A_log=call.A_log,
            dt_bias=call.dt_bias,
            scale=call.scale,
            initial_state=state,
            out=out,
            ssm_state_indices=call.slot,
            use_qk_l2norm_in_kernel=bool(call.l2norm),
        )
    return with_pad_rows(out[:, 0], call.out)


@kernel("gdn_cumsum", name="vllm.chunk_local_cumsum")
def cumsum(call: Call) -> Outputs:
    return {"out": _cumsum(batch(call.g), chunk_size=64, cu_seqlens=call.cu_seqlens)[0]}


@kernel("gdn_kkt", name="vllm.chunk_scaled_dot_kkt_fwd")
def kkt(call: Call) -> Outputs:
    return {"out": _kkt(k=batch(call.k), g=batch(call.g), beta=batch(call.beta), cu_seqlens=call.cu_seqlens)[0]}


@kernel("gdn_solve_tril", name="vllm.solve_tril")
def solve_tril(call: Call) -> Outputs:
    return {"out": _solve_tril(A=batch(call.A), cu_seqlens=call.cu_seqlens, output_dtype=call.out.dtype)[0]}


@kernel("gdn_wu", name="vllm.recompute_w_u_fwd")
def wu(call: Call) -> Outputs:
    w, u = _wu(*map(batch, (call.k, call.v, call.beta, call.g, call.A)), cu_seqlens=call.cu_seqlens)
    return {"w": w[0], "u": u[0]}


@kernel("gdn_chunk_h", name="vllm.chunk_gated_delta_rule_fwd_h")
def chunk_h(call: Call) -> Outputs:
    h, v_new, final_state = _chunk_h(
        *map(batch, (call.k, call.w, call.u, call.g)),
        initial_state=None if call.initial_state is None else call.initial_state.contiguous(),
        output_final_state=True,
        cu_seqlens=call.cu_seqlens,
    )
    return {"h": h[0], "v_new": v_new[0], "final_state": final_state}


@kernel("gdn_chunk_o", name="vllm.chunk_fwd_o", out_dtype="dtype")
def chunk_o(call: Call) -> Outputs:
    operands = map(batch, (call.q, call.k, call.v, call.h, call.g))
    return {"out": _chunk_o(*operands, scale=call.scale, cu_seqlens=call.cu_seqlens)[0]}


@kernel("gdn_kkt_solve", name="vllm.kkt_then_solve")
def kkt_then_solve(call: Call) -> Outputs:
    mixing = _kkt(k=batch(call.k), g=batch(call.g), beta=batch(call.beta), cu_seqlens=call.cu_seqlens)
    return {"out": _solve_tril(A=mixing, cu_seqlens=call.cu_seqlens, output_dtype=call.out.dtype)[0]}


@kernel("gdn_chunk_scan", name="vllm.wu_then_scan")
def wu_then_scan(call: Call) -> Outputs:
    q, k, v, beta, g, inverse = map(batch, (call.q, call.k, call.v, call.beta, call.g, call.A))
    state = None if call.initial_state is None else call.initial_state.contiguous()
    w, u = _wu(k, v, beta, g, inverse, cu_seqlens=call.cu_seqlens)
    h, v_new, last = _chunk_h(k, w, u, g, initial_state=state, output_final_state=True, cu_seqlens=call.cu_seqlens)
    return {"out": _chunk_o(q, k, v_new, h, g, scale=call.scale, cu_seqlens=call.cu_seqlens)[0], "final_state": last}


@kernel("gdn_prefill", name="vllm.chunk_gated_delta_rule", dtype=("bf16", "f16"))
def prefill(call: Call) -> Outputs:
    out, final_state = _prefill(
        *(operand[None] for operand in (call.q, call.k, call.v, call.g, call.beta)),
        scale=call.scale,
        initial_state=call.initial_state,
        output_final_state=True,
        cu_seqlens=call.cu_seqlens,
    )
    return {"out": out[0], "final_state": final_state}


@kernel("gdn_conv_prep", name="vllm.conv_then_prep", null_slot=(0, -1))
def conv_then_prep(call: Call) -> Outputs:
    _, key_heads, key_size = call.q.shape
    mixed = _convolve_prefill(call, "silu").contiguous()
    a, b = (gate if gate.stride(1) == 1 else gate.contiguous() for gate in (call.a, call.b))
    q, k, v, g, beta = _post_conv(mixed, a, b, call.A_log, call.dt_bias, key_heads, key_size, call.v.shape[-1])
    return {"q": q, "k": k, "v": v, "g": _cumsum(g[None], chunk_size=64, cu_seqlens=call.cu_seqlens)[0], "beta": beta}


@kernel("gdn_fused_update", name="vllm.conv_then_update")
def conv_then_update(call: Call) -> torch.Tensor:
    _, value_heads, value_size, key_size = call.state.shape
    mixed = _convolve_update(call, call.conv_slot, "silu")
    key_channels = (mixed.shape[1] - value_heads * value_size) // 2
    q, k, v = torch.split(mixed, [key_channels, key_channels, value_heads * value_size], 1)
    return _decode(
        call, q.unflatten(1, (-1, key_size)), k.unflatten(1, (-1, key_size)), v.unflatten(1, (-1, value_size))
    )
