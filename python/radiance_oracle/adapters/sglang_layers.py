"""SGLang's Triton kernels for the norms, gates, rope and quantisers."""

from __future__ import annotations

import torch

from ..call import Call
from ..declare import kernel
from .layers import INT8, SECTIONS, Outputs, codes_and_scale, heads_as_rows, rotated, sections
from .upstream import Upstream

_OPS = "sglang.kernels.ops"

_rmsnorm = Upstream(f"{_OPS}.layernorm.fused_rmsnorm:fused_rmsnorm")
_gelu = Upstream(f"{_OPS}.activation.gelu_and_mul_triton:gelu_and_mul_triton")
_mrope = Upstream(f"{_OPS}.attention.rotary_triton:triton_mrope_fused")
_group_int8 = Upstream(f"{_OPS}.quantization.int8_kernel:per_token_group_quant_int8")


@kernel("rmsnorm", name="sglang.fused_rmsnorm", residual=False, weight_offset=0)
def rmsnorm(call: Call) -> torch.Tensor:
    return _rmsnorm(call.x.contiguous(), call.weight, call.eps)


@kernel("act_and_mul", name="sglang.gelu_and_mul_triton", activation="gelu", gate_per="channel")
def gelu(call: Call) -> torch.Tensor:
    return _gelu(torch.cat([call.gate, call.up], 1))


@kernel("rope", name="sglang.triton_mrope_fused", k=True, sections=SECTIONS, cos_sin_layout="dense")
def mrope(call: Call) -> Outputs:
    q, k = heads_as_rows(call.q), heads_as_rows(call.k)
    sizes = call.q.shape[2], call.cos_sin.shape[1]
    is_cyclic, is_neox = call.section_order == "cyclic", call.style == "neox"
    _mrope(q, k, call.cos_sin, call.positions.contiguous(), sections(call), *sizes, is_cyclic, False, is_neox, None)
    return rotated(call, q, k)


@kernel("quantize", name="sglang.per_token_group_quant_int8", group=(16, 32, 128), **INT8)
def group_int8(call: Call) -> Outputs:
    return codes_and_scale(_group_int8(call.x.contiguous(), int(call.group)))
