"""vLLM's Triton kernels for the norms, gates, rope, quantisers, router and sampler.

Operands keep their strides wherever the function takes strides. The others are made dense, as vLLM's layers do.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import Any
from unittest import mock

import torch

from ..call import Call
from ..capture.bindings import vllm_layers as bound
from ..declare import kernel
from .layers import HALVES, INT8, MXFP4, SECTIONS, Outputs, codes_and_scale, fp8, heads_as_rows, rotated, sections
from .upstream import Upstream

_LAYERS = "vllm.model_executor.layers"
_QUANT = f"{_LAYERS}.quantization.utils"

_rms_norm = Upstream("vllm.model_executor.determinism.batch_invariant:rms_norm_batch_invariant")
_add_norm = Upstream(*bound.add_norm.places)
_add_norm_quant = Upstream("vllm.models.qwen3_5.nvidia.ops.fused_norm_quant:gemma_add_rms_norm_quant")
_sigmoid_gate = Upstream(*bound.sigmoid_gate.places)
_silu_quant = Upstream(f"{_LAYERS}.fused_moe.silu_mul_token_quant:silu_mul_token_quant")
_mrope = Upstream(f"{_LAYERS}.rotary_embedding.mrope:triton_mrope")
_norm_rope = Upstream(*bound.norm_and_rope.places)
_group_fp8 = Upstream(f"{_QUANT}.fp8_utils:per_token_group_quant_fp8")
_token_int8 = Upstream(f"{_QUANT}.int8_utils:per_token_quant_int8")
_group_int8 = Upstream(f"{_QUANT}.int8_utils:per_token_group_quant_int8")
_mxfp = Upstream("vllm.third_party.triton_kernels.numerics_details.mxfp:downcast_to_mxfp")
_route = Upstream(f"{_LAYERS}.fused_moe.router.rocm_sigmoid_bias_flat_topk:sigmoid_bias_flat_topk")
_argmax = Upstream(*bound.argmax.places)
_top_k_top_p = Upstream("vllm.v1.sample.ops.topk_topp_triton:apply_top_k_top_p_triton")
_top_k_top_p_torch = Upstream("vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_pytorch")


def _key(name: str) -> Any:
    return getattr(importlib.import_module(f"{_QUANT}.quant_utils"), name)


def _without_compiled_kernels() -> contextlib.AbstractContextManager[object]:
    """The group quantisers prefer a compiled kernel wherever the platform has one."""
    return mock.patch.object(importlib.import_module("vllm.platforms").current_platform, "is_cuda_alike", lambda: False)


@kernel("rmsnorm", name="vllm.rms_norm_batch_invariant", residual=False, weight_offset=0)
def rms_norm(call: Call) -> torch.Tensor:
    return _rms_norm(call.x, call.weight, call.eps)


@kernel("rmsnorm", name="vllm.gemma_add_rms_norm", dtype=HALVES, weight_offset=1, residual_layout="dense")
def add_norm(call: Call) -> Outputs:
    return {"out": _add_norm(call.x.contiguous(), call.residual, call.weight, call.eps)}


@kernel(
    "rmsnorm_quant",
    name="vllm.gemma_add_rms_norm_quant",
    dtype=HALVES,
    weight_offset=1,
    residual_layout="dense",
    **fp8(group=("token", 128)),
)
def add_norm_quant(call: Call) -> Outputs:
    key = _key("kFp8DynamicTokenSym" if call.group == "token" else "kFp8Dynamic128Sym")
    wants_out = call.out is not None
    codes, scale, out = _add_norm_quant(call.x.contiguous(), call.residual, call.weight, call.eps, None, key, wants_out)
    return {"codes": codes, "scale": scale, **({"out": out} if wants_out else {})}


@kernel("act_and_mul", name="vllm.fused_sigmoid_gate_mul", activation="sigmoid")
def sigmoid_gate(call: Call) -> torch.Tensor:
    return _sigmoid_gate(call.up.contiguous(), call.gate.contiguous())[0]


@kernel(
    "act_and_mul_quant",
    name="vllm.silu_mul_token_quant",
    activation="silu",
    gate_per="channel",
    out=False,
    **fp8(group="token"),
)
def silu_quant(call: Call) -> Outputs:
    return codes_and_scale(_silu_quant(torch.cat([call.gate, call.up], 1)))


@kernel("rope", name="vllm.triton_mrope", k=True, sections=SECTIONS)
def mrope(call: Call) -> Outputs:
    cos, sin = call.cos_sin[call.positions].chunk(2, -1)
    q, k = heads_as_rows(call.q), heads_as_rows(call.k)
    sizes = call.q.shape[2], call.cos_sin.shape[1]
    _mrope(q, k, cos, sin, sections(call), *sizes, call.section_order == "cyclic", call.style == "neox")
    return rotated(call, q, k)


@kernel(
    "qk_norm_rope",
    name="vllm.fused_qk_rmsnorm_rope_gate",
    dtype=HALVES,
    k=True,
    gate=True,
    style="neox",
    section_order="cyclic",
)
def norm_rope(call: Call) -> Outputs:
    q, k, gate = _norm_rope(
        torch.cat([call.q, call.gate], 2).flatten(1),
        heads_as_rows(call.k),
        call.q_weight,
        call.k_weight,
        call.cos_sin,
        call.positions,
        call.eps,
        call.q.shape[1],
        *call.k.shape[1:],
        call.cos_sin.shape[1],
        sections(call) if call.positions.ndim == 2 else None,
        call.weight_offset,
    )
    return {**rotated(call, q, k), "gate_out": gate.view(call.gate.shape)}


_fp8_groups = kernel("quantize", **fp8(group=(16, 32, 128), scale_rule=("amax", "ceil")))
_int8_groups = kernel("quantize", group=(16, 32, 128), **INT8)


@kernel("quantize", name="vllm.per_token_group_quant_fp8")
@_fp8_groups
def group_fp8(call: Call) -> Outputs:
    with _without_compiled_kernels():
        return codes_and_scale(_group_fp8(call.x, int(call.group), use_ue8m0=call.scale_rule == "ceil"))


@kernel("quantize", name="vllm.per_token_group_quant_fp8.compiled")
@_fp8_groups
def compiled_group_fp8(call: Call) -> Outputs:
    return codes_and_scale(_group_fp8(call.x.contiguous(), int(call.group), use_ue8m0=call.scale_rule == "ceil"))


@kernel("quantize", name="vllm.per_token_quant_int8", group="token", **INT8)
def token_int8(call: Call) -> Outputs:
    return codes_and_scale(_token_int8(call.x))


@kernel("quantize", name="vllm.per_token_group_quant_int8")
@_int8_groups
def group_int8(call: Call) -> Outputs:
    with _without_compiled_kernels():
        return codes_and_scale(_group_int8(call.x.contiguous(), int(call.group)))


@kernel("quantize", name="vllm.per_token_group_quant_int8.compiled")
@_int8_groups
def compiled_group_int8(call: Call) -> Outputs:
    return codes_and_scale(_group_int8(call.x.contiguous(), int(call.group)))


@kernel("quantize", name="vllm.downcast_to_mxfp", **MXFP4)
def mxfp(call: Call) -> Outputs:
    codes, scale = _mxfp(call.x, torch.uint8, 1)
    return {"codes": codes, "scale": scale.view(torch.float8_e8m0fnu)}


# The function rounds the bias to the format of the logits, so both are f32 here.
@kernel("moe_route", name="vllm.sigmoid_bias_flat_topk", dtype="f32", scoring="sigmoid", bias=True)
def route(call: Call) -> None:
    _route(call.logits, call.bias, call.weights, call.ids, bool(int(call.renormalize)))


@kernel("argmax", name="vllm.greedy_argmax", nan="loses")
def argmax(call: Call) -> torch.Tensor:
    return _argmax(call.logits)


@kernel("top_k_top_p", name="vllm.apply_top_k_top_p_triton")
def top_k_top_p(call: Call) -> None:
    _top_k_top_p(call.logits, call.k, call.p)


@kernel("top_k_top_p", name="vllm.apply_top_k_top_p_pytorch", ties="any")
def top_k_top_p_torch(call: Call) -> None:
    _top_k_top_p_torch(call.logits, call.k, call.p)
