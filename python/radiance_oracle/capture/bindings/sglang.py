"""SGLang's kernels for the causal convolution and the gated delta rule. Its layers are bound with vLLM's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..plan import Plan
from . import vllm
from .binding import binds, require
from .gated_delta import boundaries, decode, gating, l2norm, scan_in_pool, split_heads

_CONV = "sglang.kernels.ops.mamba.causal_conv1d_triton"
_OPS = "sglang.kernels.ops.attention"
NULL_SLOT = -1

conv_prefill = binds("causal_conv1d_prefill", f"{_CONV}:causal_conv1d_fn", harmless="seq_lens_cpu validate_data")(
    vllm.conv_prefill.plan
)
conv_update = binds("causal_conv1d_update", f"{_CONV}:causal_conv1d_update", harmless="metadata validate_data")(
    vllm.conv_update.plan
)
gates = binds("gdn_gating", f"{_OPS}.linear.fused_gdn_gating:fused_gdn_gating")(gating)
l2norm_fwd = binds("l2norm", f"{_OPS}.fla.l2norm:l2norm_fwd", harmless="output_dtype", is_stage=True)(l2norm)
layer_norm = binds("gated_rmsnorm", f"{_OPS}.fla.layernorm_gated:_layer_norm_fwd", harmless="out")(vllm.layer_norm.plan)


@binds("gdn_decode", f"{_OPS}.fla.fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode", harmless="out")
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
    params = {"scale": scale, "l2norm": bool(use_qk_l2norm_in_kernel), "null_slot": NULL_SLOT}
    return [decode(inputs, ssm_state_indices, params)]


@binds("gdn_decode", f"{_OPS}.linear.fused_sigmoid_gating_recurrent:fused_sigmoid_gating_delta_rule_update")
def gating_decode(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
    scale: float | None = None,
) -> list[Plan]:
    require((softplus_beta, softplus_threshold) == (1, 20), "its softplus is not the usual one")
    cu_seqlens = boundaries(q, cu_seqlens)
    inputs: dict[str, Any] = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1), "a": a, "b": b}
    inputs |= {"A_log": A_log, "dt_bias": dt_bias, "state": initial_state_source, "cu_seqlens": cu_seqlens}
    params = {"scale": scale, "l2norm": bool(use_qk_l2norm_in_kernel), "null_slot": NULL_SLOT}
    return [decode(inputs, initial_state_indices[: len(cu_seqlens) - 1], params)]


@binds("gdn_prefill", f"{_OPS}.fla.chunk:chunk_gated_delta_rule", harmless="chunk_indices chunk_offsets out")
def prefill(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    slots = initial_state_indices[: len(boundaries(q, cu_seqlens)) - 1]
    require((slots >= 0).all(), "it has a padded sequence")
    if use_qk_l2norm_in_kernel:
        q, k = (module.l2norm_fwd(tensor.contiguous()) for tensor in (q, k))
    return [
        scan_in_pool({"q": q, "k": k, "v": v, "g": g, "beta": beta}, initial_state, slots, slots, cu_seqlens, scale)
    ]
