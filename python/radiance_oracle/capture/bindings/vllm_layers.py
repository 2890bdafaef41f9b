"""The layers of vLLM, and those of SGLang, which have the same forms."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan
from . import layer_plans as plans
from .binding import binds, require
from .traced import by_definition
from .vllm_cpu import linear_weights, plain

_VLLM, _SGLANG = "vllm.model_executor.layers", "sglang.srt.layers"


def _both(place: str) -> tuple[str, str]:
    return f"{_VLLM}.{place}", f"{_SGLANG}.{place}"


@binds(
    "skinny_gemm",
    f"{_VLLM}.linear:UnquantizedLinearMethod.apply",
    f"{_VLLM}.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply",
    f"{_SGLANG}.quantization.unquant:UnquantizedLinearMethod.apply",
    harmless="self",
)
def linear(layer: Any, x: Tensor, bias: Tensor | None) -> list[Plan]:
    """Before any sum over ranks."""
    require(not getattr(layer, "use_intel_amx_backend", False), "its weight is packed")
    weight = layer.weight if layer.weight.numel() else linear_weights.get(layer, layer.weight)
    return plans.linear(x, weight, bias) if isinstance(x, Tensor) else []


@binds("skinny_gemm", "vllm._custom_ops:wvSplitK", "vllm._custom_ops:LLMM1", harmless="cu_count rows_per_block")
def skinny_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> list[Plan]:
    return plans.linear(b, a, bias)


def _scaled_gemm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None) -> list[Plan]:
    inputs = {"a": plans.rows(a), "b": b, "a_scale": a_scale, "b_scale": b_scale, "bias": bias}
    return [Plan("scaled_gemm", inputs, lambda out: {"out": plans.rows(out)})]


@binds("scaled_gemm", "vllm._custom_ops:cutlass_scaled_mm", harmless="out_dtype")
def cutlass_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> list[Plan]:
    if scale_a.numel() not in (1, len(plans.rows(a))) or scale_b.numel() not in (1, b.shape[1]):
        return []
    return _scaled_gemm(a, b.T, scale_a.reshape(-1, 1), scale_b.reshape(-1, 1), bias)


@binds(
    "scaled_gemm",
    f"{_VLLM}.quantization.compressed_tensors.triton_scaled_mm:triton_scaled_mm",
    harmless="out_dtype block_size_m block_size_n block_size_k use_heuristic",
)
def triton_gemm(input: Tensor, weight: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> list[Plan]:
    return cutlass_gemm.plan(input, weight, scale_a, scale_b, bias)


@binds("scaled_gemm", f"{_VLLM}.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm", harmless="output_dtype")
def block_gemm(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int]) -> list[Plan]:
    return _scaled_gemm(A, B, plans.rows(As), Bs) if list(block_size) == [128, 128] else []


@binds(
    "embedding",
    f"{_VLLM}.vocab_parallel_embedding:UnquantizedEmbeddingMethod.embedding",
    f"{_SGLANG}.quantization.unquant:UnquantizedEmbeddingMethod.embedding",
    harmless="self",
)
def embedding(layer: Any, input_: Tensor) -> list[Plan]:
    return plans.embedding(input_, layer.weight)


@binds("rmsnorm", *_both("layernorm:RMSNorm"), *_both("layernorm:GemmaRMSNorm"), kind="module")
def rms_norm(module: Any, x: Tensor, residual: Tensor | None = None, *others: Any, **named: Any) -> list[Plan]:
    options = (
        getattr(module, name, None) for name in ("variance_size_override", "override_orig_dtype", "fp32_residual")
    )
    if any(options) or any(each is not None for each in (*others, *named.values())):
        return []
    weight = module.weight if getattr(module, "has_weight", True) else None
    offset = any(kind.__name__ == "GemmaRMSNorm" for kind in type(module).__mro__)
    return plans.rms_norm(x, weight, module.variance_epsilon, offset, residual)


@binds("rmsnorm", "vllm.model_executor.models.transformers.fusers.rms_norm:TPAwareNormMixin", kind="module")
def gathering_norm(module: Any, x: Tensor, residual: Tensor | None = None) -> list[Plan]:
    """That of the models which vLLM takes from transformers, such as Llama."""
    require(module.tp_size == 1 or x.shape[-1] == len(module.weight), "it gathers its input from other ranks")
    return rms_norm.plan(module, x, residual)


@binds("rmsnorm", "vllm.models.qwen3_5.nvidia.ops.fused_norm_quant:gemma_add_rms_norm")
def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> list[Plan]:
    return plans.rms_norm(x, weight, eps, 1, residual, lambda out: (out, residual))


@binds("rmsnorm", "torch.ops._C:rms_norm", kind="torch")
def compiled_norm(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> list[Plan]:
    return plans.rms_norm(input, weight, epsilon, results=lambda _: result)


@binds("rmsnorm", "torch.ops._C:fused_add_rms_norm", kind="torch")
def compiled_add_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> list[Plan]:
    return plans.rms_norm(input, weight, epsilon, 0, residual, lambda _: (input, residual))


@binds("gated_rmsnorm", f"{_VLLM}.layernorm:RMSNormGated", kind="module")
def gated_norm(module: Any, x: Tensor, z: Tensor | None = None) -> list[Plan]:
    if z is None or module.group_size is not None or not module.norm_before_gate:
        return by_definition(module, "forward_native", (x, z), {})
    return plans.gated_norm(x, z, module.weight, getattr(module, "activation", "silu"), module.eps)


@binds("act_and_mul", *_both("activation:SiluAndMul"), *_both("activation:GeluAndMul"), kind="module")
def act_and_mul(module: Any, x: Tensor) -> list[Plan]:
    name = plans.gelu_name(module.approximate) if hasattr(module, "approximate") else "silu"
    # There vLLM's two forms disagree on whether to approximate.
    require(not (torch.version.hip and name == "gelu_tanh"), "on ROCm it may compute either GELU")
    gate, up = x.chunk(2, -1)
    return plans.act_and_mul(gate, up, name)


@binds("act_and_mul", "torch.ops._C:silu_and_mul", kind="torch")
def compiled_silu(result: Tensor, input: Tensor) -> list[Plan]:
    gate, up = input.chunk(2, -1)
    return plans.act_and_mul(gate, up, "silu", lambda _: result)


@binds("act_and_mul", "vllm.kernels.triton.fused_sigmoid_gate_mul:fused_sigmoid_gate_mul")
def sigmoid_gate(x: Tensor, gate: Tensor) -> list[Plan]:
    return plans.act_and_mul(gate, x, "sigmoid")


@binds(
    "rope",
    *_both("rotary_embedding.base:RotaryEmbedding"),
    f"{_VLLM}.rotary_embedding.mrope:MRotaryEmbedding",
    kind="module",
)
def rope(
    module: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, *others: Any, **named: Any
) -> list[Plan]:
    if any(each is not None for each in (*others, *named.values())):
        return []
    sections = getattr(module, "mrope_section", None) if positions.ndim == 2 else None
    inputs, params = plans.rope_table(
        module.cos_sin_cache, positions, sections, getattr(module, "mrope_interleaved", False)
    )
    count = positions.shape[-1] if sections else positions.numel()

    def heads(result: Any) -> dict[str, Tensor]:
        pairs = zip("qk", result, strict=True)
        return {name: each.reshape(count, -1, module.head_size) for name, each in pairs if each is not None}

    params["style"] = "neox" if module.is_neox_style else "interleaved"
    return [Plan("rope", inputs | heads((query, key)), heads, params)]


@binds("qk_norm_rope", f"{_VLLM}.fused_qk_norm_rope:fused_qk_rmsnorm_rope_gate", harmless="num_q_heads num_kv_heads")
def norm_and_rope(
    q_gate: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    eps: float,
    head_dim: int,
    rotary_dim: int,
    mrope_section: list[int] | None = None,
    norm_beta: float = 0,
) -> list[Plan]:
    require(norm_beta in (0, 1), "norm_beta is neither 0 nor 1")
    inputs, params = plans.rope_table(cos_sin_cache[:, :rotary_dim], positions, mrope_section, is_cyclic=True)
    q, gate = q_gate.unflatten(1, (-1, 2, head_dim)).unbind(2)
    inputs |= {"q": q, "gate": gate, "k": k.unflatten(1, (-1, head_dim)), "q_weight": q_weight, "k_weight": k_weight}

    def outputs(result: Any) -> dict[str, Tensor]:
        return {
            name: each.unflatten(1, (-1, head_dim)) for name, each in zip(("q", "k", "gate_out"), result, strict=True)
        }

    return [Plan("qk_norm_rope", inputs, outputs, params | {"eps": eps, "weight_offset": int(norm_beta)})]


@binds(
    "moe_route", f"{_VLLM}.fused_moe.router.fused_topk_router:fused_topk", harmless="hidden_states topk indices_type"
)
def route(gating_output: Tensor, renormalize: bool, scoring_func: str = "softmax") -> list[Plan]:
    params = {"scoring": scoring_func, "renormalize": int(renormalize)}
    return [Plan("moe_route", {"logits": gating_output}, lambda r: {"weights": r[0], "ids": r[1].int()}, params)]


@binds("moe_route", f"{_VLLM}.fused_moe.router.cpu_router:_softmax_topk", harmless="top_k")
def cpu_route(router_logits: Tensor, renormalize: bool) -> list[Plan]:
    return route.plan(router_logits, renormalize)


@binds(
    "moe_experts",
    f"{_VLLM}.fused_moe.experts.triton_moe:TritonExperts.apply",
    f"{_VLLM}.fused_moe.experts.cpu_moe:CPUUnquantizedExperts.apply",
    harmless="global_num_experts workspace13 workspace2 expert_tokens_meta",
)
def experts(
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
) -> list[Plan]:
    extras = (getattr(self, name, None) for name in ("w1_bias", "w2_bias", "quant_dtype", "_lora_context"))
    is_clamped = getattr(self.quant_config, "gemm1_clamp_limit", None) is not None
    if apply_router_weight_on_input or is_clamped or any(each is not None for each in extras):
        return []
    if w1.is_cpu:
        w1, w2 = plain(w1), plain(w2)
    ids = topk_ids if expert_map is None else expert_map[topk_ids.long()].where(topk_ids >= 0, -1)
    found = plans.experts(hidden_states, ids, topk_weights, w1, w2, getattr(activation, "value", activation))
    return [dataclasses.replace(plan, outputs=lambda _: {"out": output}) for plan in found]


@binds("argmax", "vllm.v1.worker.gpu.sample.greedy_argmax:greedy_argmax")
def argmax(logits: Tensor) -> list[Plan]:
    return [Plan("argmax", {"logits": logits}, lambda index: {"index": index.flatten().long()})]


binds("argmax", "torch.ops._C:greedy_argmax", kind="torch")(argmax.plan)


@binds("its own forward_native", "vllm.*:*", "sglang.*:*", kind="module")
def custom_op(module: Any, /, *positional: Any, **keywords: Any) -> list[Plan]:
    return by_definition(module, "forward_native", positional, keywords)
