"""vLLM's compiled CPU kernels for the causal convolution and the gated delta rule, and its packed weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..plan import Plan
from ..recorder import process
from . import gated_delta, sglang, vllm
from .binding import binds, require

_FALLBACK = "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d"

# vLLM packs each weight for its kernels and drops the plain one, which is the one that an op takes.
linear_weights: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
_by_packed_address: dict[int, Tensor] = {}


def _op(name: str) -> tuple[str, str]:
    return f"vllm._cpu_ops:{name}", f"vllm._custom_ops:{name}"


@binds("", "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm", kind="patch")
def keep_linear_weight(pack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(pack)
    def keep_and_pack(layer: Any, *positional: Any, **keywords: Any) -> Any:
        with process.watcher.guard():
            if process.recorder.settings.wants("skinny_gemm"):
                linear_weights[layer] = layer.weight.detach()
        return pack(layer, *positional, **keywords)

    return keep_and_pack


@binds("", *_op("causal_conv1d_weight_pack"), *_op("cpu_prepack_moe_weight"), kind="patch")
def keep_weight(pack: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(pack)
    def pack_and_keep(weight: Tensor, *positional: Any, **keywords: Any) -> Tensor:
        packed = pack(weight, *positional, **keywords)
        with process.watcher.guard():
            if weight.ndim == 2 or process.recorder.settings.wants("moe_experts"):
                _by_packed_address[packed.data_ptr()] = weight.detach()
        return packed

    return pack_and_keep


def plain(weight: Tensor, is_packed: bool = True) -> Tensor:
    require(not is_packed or weight.data_ptr() in _by_packed_address, "its weight is packed")
    return _by_packed_address[weight.data_ptr()] if is_packed else weight


@binds("causal_conv1d_prefill", *_op("causal_conv1d_fwd_cpu"))
def conv_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    silu_activation: bool,
    is_weight_packed: bool,
) -> list[Plan]:
    batch = query_start_loc, cache_indices, has_initial_state
    return vllm.conv_prefill.plan(x, plain(weight, is_weight_packed), bias, conv_states, *batch, silu_activation)


@binds("causal_conv1d_update", *_op("causal_conv1d_update_cpu"))
def conv_update(
    x: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    conv_state_indices: Tensor,
    is_weight_packed: bool,
) -> list[Plan]:
    taps = plain(weight, is_weight_packed)
    return vllm.conv_update.plan(x, conv_states, taps, bias, silu_activation, conv_state_indices)


binds("causal_conv1d_prefill", f"{_FALLBACK}:causal_conv1d_fn_cpu")(vllm.conv_prefill.plan)
binds("causal_conv1d_update", *_op("causal_conv1d_update_cpu_vec"))(vllm.conv_update.plan)
binds("gdn_gating", *_op("fused_gdn_gating_cpu"))(gated_delta.gating)


@binds("gdn_decode", *_op("fused_sigmoid_gating_delta_rule_update_cpu"))
def decode(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    # It is SGLang's kernel, with states of [K, V]. Its l2norm has an eps that no argument shows.
    batch = initial_state_source.mT, initial_state_indices, use_qk_l2norm_in_kernel, cu_seqlens
    (plan,) = sglang.gating_decode.plan(A_log, a, dt_bias, 1, 20, q, k, v, b, *batch)
    plan.params["eps"] = 1e-5
    return [plan]


@binds("gdn_prefill", *_op("chunk_gated_delta_rule_cpu"), harmless="output_final_state")
def prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    head_first: bool,
    use_qk_l2norm_in_kernel: bool,
    initial_state_indices: Tensor,
    eps: float,
) -> list[Plan]:
    if head_first or not use_qk_l2norm_in_kernel:
        return []
    # The kernel scales q before it rounds the normalised heads.
    q = (gated_delta.normalised(query, eps) * query.shape[-1] ** -0.5).to(query.dtype)
    k = gated_delta.normalised(key, eps).to(key.dtype)
    tokens, slots = {"q": q, "k": k, "v": value, "g": g, "beta": beta}, initial_state_indices
    return [gated_delta.scan_in_pool(tokens, initial_state.mT, slots, slots, cu_seqlens, 1)]
