"""vLLM's Triton kernels for quantised linear layers. Operands are made dense, as its layers have them."""

from __future__ import annotations

import torch

from .._native import Decline
from ..call import Call
from ..capture.bindings import vllm_layers as bound
from ..declare import kernel
from .upstream import Upstream, dense

_scaled_mm = Upstream(*bound.triton_gemm.places)
_block_mm = Upstream(*bound.block_gemm.places)
_w4a16 = Upstream("vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16:triton_w4a16_gemm")

_served = kernel("scaled_gemm", a_scale_dtype="f32", b_scale_dtype="f32", alpha=1)


@kernel(
    "scaled_gemm",
    name="vllm.triton_scaled_mm",
    a_dtype=("e4m3fn", "i8"),
    a_block=("tensor", "row"),
    b_block=("tensor", "row"),
)
@_served
def scaled_mm(call: Call) -> torch.Tensor:
    a, b, a_scale, b_scale = map(dense, (call.a, call.b, call.a_scale, call.b_scale))
    return _scaled_mm(a, b.T, a_scale, b_scale, call.out.dtype, call.bias)


@kernel(
    "scaled_gemm",
    name="vllm.w8a8_triton_block_scaled_mm",
    a_dtype="e4m3fn",
    b_dtype="e4m3fn",
    a_block="1x128",
    b_block="128x128",
    bias=False,
)
@_served
def block_scaled_mm(call: Call) -> torch.Tensor:
    return _block_mm(dense(call.a), dense(call.b), call.a_scale, call.b_scale, [128, 128], call.out.dtype)


def _in_words(codes: torch.Tensor) -> torch.Tensor:
    """[features, columns] as [columns, features / 8], eight nibbles to a word, as GPTQ has them."""
    pairs = dense(codes.T)
    return (pairs[:, ::2] | pairs[:, 1::2] << 4).contiguous().view(torch.int32)


@kernel("int4_gemm", name="vllm.triton_w4a16_gemm", n=(8, 16, 48, 128, 264, 384), bias=False)
def w4a16(call: Call) -> torch.Tensor:
    columns, groups = call.x.shape[1], call.scale.shape[1]
    # A partial last group can leave a count that divides the columns too, as 6 groups of 128 do 720.
    group = columns if groups == 1 else 1 << ((columns - 1) // groups).bit_length()
    if columns % group:
        raise Decline("vLLM's layer refuses a partial last group")
    codes = torch.stack([call.codes & 15, call.codes >> 4], -1).flatten(1)
    zeros = None if call.zero is None else _in_words(call.zero)
    return _w4a16(dense(call.x), _in_words(codes), dense(call.scale.T), zeros, group)
