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

_OPS = "vllm._custom_ops"
_FALLBACK = "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d"

# By layer. vLLM packs each weight for its kernels and drops the plain one, which is the one that an op takes.
plain_weights: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


@binds("", "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm", kind="patch")
def keep_plain_weight(pack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(pack)
    def keep_and_pack(layer: Any, *positional: Any, **keywords: Any) -> Any:
        with process.watcher.guard():
            if layer.weight.ndim == 3 or process.recorder.settings.wants("skinny_gemm"):
                plain_weights[layer] = layer.weight.detach()
        return pack(layer, *positional, **keywords)

    return keep_and_pack


def _taps(weight: Tensor, is_packed: bool) -> Tensor:
    if not is_packed:
        return weight
    plain = [each for layer, each in plain_weights.items() if layer.weight.data_ptr() == weight.data_ptr()]
    require(plain, "its weight is packed")
    return plain[0].squeeze(1)


@binds("causal_conv1d_prefill", f"{_OPS}:causal_conv1d_fwd_cpu")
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
    return vllm.conv_prefill.plan(x, _taps(weight, is_weight_packed), bias, conv_states, *batch, silu_activation)


@binds("causal_conv1d_update", f"{_OPS}:causal_conv1d_update_cpu")
def conv_update(
    x: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    conv_state_indices: Tensor,
    is_weight_packed: bool,
) -> list[Plan]:
    taps = _taps(weight, is_weight_packed)
    return vllm.conv_update.plan(x, conv_states, taps, bias, silu_activation, conv_state_indices)


binds("causal_conv1d_prefill", f"{_FALLBACK}:causal_conv1d_fn_cpu")(vllm.conv_prefill.plan)
binds("causal_conv1d_update", f"{_OPS}:causal_conv1d_update_cpu_vec")(vllm.conv_update.plan)
binds("gdn_gating", f"{_OPS}:fused_gdn_gating_cpu")(gated_delta.gating)


@binds("gdn_decode", f"{_OPS}:fused_sigmoid_gating_delta_rule_update_cpu")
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
    # It is SGLang's kernel, with states of [K, V].
    batch = initial_state_source.mT, initial_state_indices, use_qk_l2norm_in_kernel, cu_seqlens
    return sglang.gating_decode.plan(A_log, a, dt_bias, 1, 20, q, k, v, b, *batch)


@binds("gdn_prefill", f"{_OPS}:chunk_gated_delta_rule_cpu", harmless="output_final_state")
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
    require(not head_first, "its heads come first")
    if use_qk_l2norm_in_kernel:
        query, key = (gated_delta.normalised(each, eps).to(each.dtype) for each in (query, key))
    tokens, slots = {"q": query, "k": key, "v": value, "g": g, "beta": beta}, initial_state_indices
    return [gated_delta.scan_in_pool(tokens, initial_state.mT, slots, slots, cu_seqlens, None)]
