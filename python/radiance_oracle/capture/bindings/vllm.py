"""vLLM's GPU kernels for the causal convolution and the gated delta rule."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan, Unsupported
from .binding import binds, require
from .gated_delta import boundaries, conv, decode, gating, l2norm, leading, normalised, scan, scan_in_pool, split_heads
from .layer_plans import gated_norm, multiples
from .traced import traced

_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_GDN_LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"


def delta_rule_op(place: str) -> tuple[str, str]:
    return f"vllm.third_party.flash_linear_attention.ops.{place}", f"vllm.model_executor.layers.fla.ops.{place}"


@binds("causal_conv1d_prefill", f"{_CONV}:causal_conv1d_fn", harmless="metadata validate_data")
def conv_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    activation: Any,
    pad_slot_id: int = -1,
    null_block_id: int | None = None,
) -> list[Plan]:
    require(cache_indices is not None and cache_indices.ndim == 1, "cache_indices is not one slot per sequence")
    require(has_initial_state is not None, "has_initial_state is absent")
    count = len(query_start_loc) - 1
    inputs = {"x": x, "weight": weight, "bias": bias, "conv_state": conv_states, "cu_seqlens": query_start_loc}
    inputs |= {"slot": leading(count, cache_indices), "has_initial_state": leading(count, has_initial_state)}
    null_slot = pad_slot_id if null_block_id is None else null_block_id
    return [conv("causal_conv1d_prefill", inputs, lambda tensor: tensor.T, activation, null_slot)]


@binds(
    "causal_conv1d_update",
    f"{_CONV}:causal_conv1d_update",
    harmless="metadata max_query_len validate_data out enable_pdl",
)
def conv_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Any,
    conv_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int = -1,
    null_block_id: int | None = None,
) -> list[Plan]:
    slot, null_slot = conv_state_indices, pad_slot_id if null_block_id is None else null_block_id
    if slot is None:
        slot, null_slot = multiples(len(x)), -1
    require(slot.ndim == 1, "conv_state_indices is not one slot per sequence")
    count = len(x) if query_start_loc is None else len(slot)
    cu_seqlens = multiples(count + 1, x.shape[2]) if x.ndim == 3 else leading(count + 1, query_start_loc)
    inputs = {"x": x, "weight": weight, "bias": bias, "conv_state": conv_state, "cu_seqlens": cu_seqlens}
    inputs |= {"slot": slot[:count], "num_accepted": leading(count, num_accepted_tokens)}
    return [
        conv("causal_conv1d_update", inputs, lambda t: t.mT.flatten(0, 1) if t.ndim == 3 else t, activation, null_slot)
    ]


@binds("gdn_decode", *delta_rule_op("fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode"), harmless="out")
def packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    inputs = split_heads(mixed_qkv, initial_state)
    inputs |= {"a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias, "state": initial_state}
    params = {"scale": scale, "l2norm": bool(use_qk_l2norm_in_kernel), "pad_rows": "zero"}
    return [decode(inputs, ssm_state_indices, params)]


@binds("gdn_decode", *delta_rule_op("fused_sigmoid_gating:fused_sigmoid_gating_delta_rule_update"))
def gating_decode(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor | None,
    ssm_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    if ssm_state_indices is None:
        raise Unsupported("ssm_state_indices is absent")
    cu_seqlens = boundaries(q, cu_seqlens)
    count = len(cu_seqlens) - 1
    inputs: dict[str, Any] = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1), "a": a, "b": b}
    inputs |= {"A_log": A_log, "dt_bias": dt_bias, "state": initial_state, "cu_seqlens": cu_seqlens}
    inputs["num_accepted"] = leading(count, num_accepted_tokens)
    return [decode(inputs, ssm_state_indices[:count], {"scale": scale, "l2norm": bool(use_qk_l2norm_in_kernel)})]


@binds(
    "its own definition",
    "vllm._custom_ops:fused_gdn_decode_post_conv_mtp",
    *delta_rule_op("fused_gdn_decode_post_conv_mtp:fused_gdn_decode_post_conv_mtp_triton"),
    harmless="out enable_pdl",
)
def speculative_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    cu_seqlens: Tensor,
    num_accepted_tokens: Tensor,
    state: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    scale: float,
    norm_eps: float,
    output_gate_activation: str = "silu",
) -> list[Plan]:
    """A decode and a gated norm, with nothing stored between them. No op has that, so each sequence is a graph."""
    tokens = split_heads(mixed_qkv, state) | {"a": a, "b": b, "z": output_gate}
    shared = {"A_log": A_log, "dt_bias": dt_bias, "weight": norm_weight, "scale": scale, "eps": norm_eps}
    shared["activation"] = output_gate_activation

    def sequence(begin: int, end: int, slots: list[int], accepted: int) -> list[Plan]:
        arguments = {name: each[begin:end] for name, each in tokens.items()} | {"state": state[slots[accepted - 1]]}
        written = slots[: end - begin]
        require(min(written) > 0, "a token's state is not kept")
        return traced(
            "gdn_decode_norm", _decode_and_norm, arguments | shared, lambda out: (out[begin:end], state[written])
        )

    starts = cu_seqlens.tolist()
    batch = zip(starts, starts[1:], state_indices.tolist(), num_accepted_tokens.tolist(), strict=False)
    live = [(begin, end, slots, m) for begin, end, slots, m in batch if end > begin and m > 0 and slots[m - 1] > 0]
    return [plan for each in live for plan in sequence(*each)]


def _decode_and_norm(**given: Any) -> tuple[Tensor, Tensor]:
    v, z, state = given["v"], given["z"].float(), given["state"].float()
    q, k = (normalised(given[name]).repeat_interleave(v.shape[1] // given[name].shape[1], 1) for name in "qk")
    decay, beta = _decay_and_beta(*(given[name] for name in ("a", "b", "A_log", "dt_bias")))
    outs, states = [], []
    for t in range(len(v)):
        state = state * decay[t, :, None, None]
        update = beta[t, :, None] * (v[t].float() - (state * k[t, :, None]).sum(-1))
        state = state + update[..., None] * k[t, :, None]
        outs.append((state * (q[t, :, None] * given["scale"])).sum(-1))
        states.append(state)
    x = torch.stack(outs).to(v.dtype).float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + given["eps"]) * given["weight"].float()
    gate = z.sigmoid() if given["activation"] == "sigmoid" else torch.nn.functional.silu(z)
    return (x * gate).to(v.dtype), torch.stack(states).to(given["state"].dtype)


_CHUNKS = "chunk_indices chunk_offsets core_attn_out output_final_state"


@binds(
    "gdn_prefill",
    *delta_rule_op("chunk:chunk_gated_delta_rule"),
    harmless=f"{_CHUNKS} checkpoint_state checkpoint_offsets",
)
def prefill(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    if use_qk_l2norm_in_kernel:
        q, k = (module.l2norm_fwd(tensor.contiguous()) for tensor in (q, k))
    return [scan({"q": q, "k": k, "v": v, "g": g, "beta": beta}, initial_state, cu_seqlens, scale, is_value_first=True)]


@binds("gdn_prefill", f"{_GDN_LAYER}:ChunkGatedDeltaRule", kind="module")
def prefill_layer(
    module: Any,
    *,
    initial_state: Tensor,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    **others: Any,
) -> list[Plan]:
    """Whichever back end it has."""
    tokens = {name: others.pop(name) for name in ("q", "k", "v", "g", "beta")}
    if use_qk_l2norm_in_kernel or others.keys() - {*_CHUNKS.split(), "aiter_prefill_metadata"}:
        return []
    return [scan(tokens, initial_state, cu_seqlens, None, is_value_first=True)]


@binds(
    "gdn_prefill",
    f"{_GDN_LAYER}:fi_chunk_gated_delta_rule",
    harmless="output_final_state use_cp output state_checkpoints checkpoint_cu_starts checkpoint_every_n_tokens "
    "checkpoint_state_indices",
)
def flashinfer_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
    state_indices: Tensor | None,
    output_state_indices: Tensor | None,
) -> list[Plan]:
    if state_indices is None or use_qk_l2norm_in_kernel:
        return []
    # It takes the decay itself, and not its logarithm.
    tokens = {"q": q, "k": k, "v": v, "g": g.float().clamp(min=torch.finfo(torch.float32).tiny).log(), "beta": beta}
    written = state_indices if output_state_indices is None else output_state_indices
    return [scan_in_pool(tokens, initial_state, state_indices, written, cu_seqlens, None)]


@binds("gdn_chunk_o", *delta_rule_op("chunk_o:chunk_fwd_o"), harmless="chunk_indices core_attn_out", is_stage=True)
def chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor | None, scale: float | None, cu_seqlens: Tensor | None
) -> list[Plan]:
    if g is None:
        raise Unsupported("g is absent")
    inputs: dict[str, Tensor | None] = {name: x.flatten(0, 1) for name, x in zip("qkvhg", (q, k, v, h, g), strict=True)}
    inputs["cu_seqlens"] = boundaries(q, cu_seqlens)
    return [Plan("gdn_chunk_o", inputs, lambda out: {"out": out.flatten(0, 1)}, {"scale": scale})]


def _decay_and_beta(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return (-A_log.float().exp() * torch.nn.functional.softplus(a.float() + dt_bias.float())).exp(), b.float().sigmoid()


@binds("gdn_gating", *delta_rule_op("fused_gdn_prefill_post_conv:fused_post_conv_gating"))
def gates(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, output_g_exp: bool = False) -> list[Plan]:
    if not output_g_exp:
        return gating(a, b, A_log, dt_bias)
    return traced("gdn_decay", _decay_and_beta, {"a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}, lambda r: r[-2:])


@binds("l2norm gdn_gating", *delta_rule_op("fused_gdn_prefill_post_conv:fused_post_conv_prep"), harmless="head_v_dim")
def post_conv(
    conv_output: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    num_k_heads: int,
    head_k_dim: int,
    output_g_exp: bool = False,
) -> list[Plan]:
    """One launch that is two ops: the gates, and the l2norm of each token's q and k heads."""
    x = conv_output[:, : 2 * num_k_heads * head_k_dim].reshape(-1, head_k_dim)
    norm = Plan("l2norm", {"x": x}, lambda result: {"out": torch.cat(result[:2], dim=1).flatten(0, 1)})
    return [norm, *gates.plan(a, b, A_log, dt_bias, output_g_exp)]


@binds(
    "gdn_conv_prep gdn_gating",
    "vllm.model_executor.layers.mamba.ops.gdn_prefill_conv:gdn_prefill_conv",
    harmless="num_k_heads head_dim",
)
def conv_and_prep(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    output_g_exp: bool,
    null_block_id: int | None,
) -> list[Plan]:
    starts = query_start_loc.tolist()
    inputs: dict[str, Any] = {"x": x, "weight": weight, "conv_state": conv_states, "cu_seqlens": query_start_loc}
    inputs |= {"slot": cache_indices[: len(starts) - 1], "has_initial_state": has_initial_state[: len(starts) - 1]}
    inputs |= {"a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}
    # The op sums g within each chunk and the kernel does not. So that is filled in here, and the gates judged apart.
    g = -A_log.double().exp() * torch.nn.functional.softplus(a.double() + dt_bias.double())
    for begin, end in itertools.pairwise(starts):
        for chunk in g[begin:end].split(64):
            chunk.cumsum_(0)

    def outputs(result: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return dict(zip(("q", "k", "v", "g", "beta"), result, strict=True)) | {"g": g.float()}

    params = {"null_slot": -1 if null_block_id is None else null_block_id}
    prep = Plan("gdn_conv_prep", inputs, outputs, params, {"conv_state": "slot"})
    return [prep, *gates.plan(a, b, A_log, dt_bias, output_g_exp)]


@binds("l2norm", *delta_rule_op("l2norm:l2norm_fwd"), harmless="output_dtype", is_stage=True)
def l2norm_fwd(x: Tensor, eps: float) -> list[Plan]:
    return l2norm(x, eps)


@binds("gated_rmsnorm", *delta_rule_op("layernorm_guard:layer_norm_fwd"), harmless="out")
def layer_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    z: Tensor | None,
    group_size: int | None,
    is_rms_norm: bool,
    activation: str = "silu",
) -> list[Plan]:
    if z is None or not is_rms_norm:
        raise Unsupported("it is not a gated RMS norm")
    if weight.ndim == 2 and (len(weight) == 1 or weight.stride(0) == 0):
        weight = weight[0]
    require(weight.shape == (group_size or x.shape[1],), "its groups have weights of their own")
    return gated_norm(x, z, weight, activation, eps)


@binds(
    "gated_rmsnorm",
    "vllm.models.qwen3_5.common.fused_gdn_gated_norm:fused_gdn_gated_rms_norm",
    harmless="num_v_heads head_v_dim",
)
def fused_gated_norm(
    x: Tensor, z: Tensor, weight: Tensor, out: Tensor, eps: float, norm_before_gate: bool, activation: str
) -> list[Plan]:
    require(norm_before_gate, "it gates before the norm")
    return gated_norm(x, z, weight, activation, eps, lambda _: out)
