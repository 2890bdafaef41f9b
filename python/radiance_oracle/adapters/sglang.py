"""SGLang's Triton kernels for the causal convolution, the gated delta rule and the merge of attention's parts."""

from __future__ import annotations

import torch

from ..call import Call
from ..capture.bindings import sglang as bound
from ..declare import kernel
from .upstream import Upstream, batch, dense, state_with_dense_slots, with_pad_rows

Outputs = dict[str, torch.Tensor]

_conv_update = Upstream(*bound.conv_update.places)
_gating = Upstream(*bound.gates.places)
_decode = Upstream(*bound.gating_decode.places)
_l2norm = Upstream(*bound.l2norm_fwd.places)
_prefill = Upstream(*bound.prefill.places)
_merge = Upstream("sglang.kernels.ops.attention.merge_state:merge_state_triton")


@kernel("causal_conv1d_update", name="sglang.causal_conv1d_update", mode="plain", null_slot=(0, -1), pad_rows="free")
def conv_update(call: Call) -> torch.Tensor:
    out = _conv_update(
        dense(call.x[: len(call.slot)]),
        call.conv_state,
        call.weight,
        call.bias,
        None if call.activation == "none" else call.activation,
        conv_state_indices=call.slot,
        pad_slot_id=call.null_slot,
    )
    return with_pad_rows(out, call.out)


@kernel("gdn_gating", name="sglang.fused_gdn_gating")
def gating(call: Call) -> Outputs:
    g, beta = _gating(call.A_log, call.a, call.b, call.dt_bias)
    return {"g": g[0], "beta": beta[0]}


@kernel("l2norm", name="sglang.l2norm_fwd")
def l2norm(call: Call) -> torch.Tensor:
    return _l2norm(dense(call.x), call.eps)


@kernel("gdn_decode", name="sglang.sigmoid_gating_update", mode="plain", null_slot=-1, pad_rows="free")
def decode(call: Call) -> torch.Tensor:
    count = len(call.slot)
    q, k, v = (dense(rows[:count])[None] for rows in (call.q, call.k, call.v))
    with state_with_dense_slots(call) as state:
        out = _decode(
            A_log=call.A_log,
            a=call.a[:count],
            dt_bias=call.dt_bias,
            softplus_beta=1.0,
            softplus_threshold=20.0,
            q=q,
            k=k,
            v=v,
            b=call.b[:count],
            initial_state_source=state,
            initial_state_indices=dense(call.slot),
            scale=call.scale,
            use_qk_l2norm_in_kernel=bool(call.l2norm),
            cu_seqlens=torch.arange(count + 1, dtype=torch.int32, device=q.device),
        )
    return with_pad_rows(out[0], call.out)


@kernel("gdn_prefill", name="sglang.chunk_gated_delta_rule", dtype=("bf16", "f16"))
def prefill(call: Call) -> Outputs:
    states = torch.zeros_like(dense(call.final_state)) if call.initial_state is None else dense(call.initial_state)
    out, *_ = _prefill(
        *map(batch, (call.q, call.k, call.v, call.g, call.beta)),
        scale=call.scale,
        initial_state=states,  # Updated in place.
        initial_state_indices=torch.arange(len(states), dtype=torch.int32, device=states.device),
        cu_seqlens=call.cu_seqlens.long(),
    )
    return {"out": out[0], "final_state": states}


@kernel("merge_attention_states", name="sglang.merge_state_triton", parts=2, lse_base="e", empty_outs="finite")
def merge(call: Call) -> Outputs:
    outs, lses = dense(call.outs), dense(call.lses.mT)
    out, lse = _merge(outs[0], lses[0], outs[1], lses[1])
    return {"out": out} if call.lse is None else {"out": out, "lse": lse.T}
