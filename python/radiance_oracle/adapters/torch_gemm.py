"""PyTorch's FP8 product: cuBLASLt, CUTLASS or hipBLASLt, by device and scales."""

from __future__ import annotations

import torch

from .._native import Decline
from ..call import Call
from ..declare import kernel
from .upstream import dense

_served = kernel(
    "scaled_gemm",
    a_dtype="e4m3fn",
    b_dtype="e4m3fn",
    a_block=("tensor", "row"),
    b_block=("tensor", "row"),
    a_scale_dtype="f32",
    b_scale_dtype="f32",
    n=(16, 32, 48, 128, 320),
    k=(16, 32, 144, 256, 384, 1408, 5120, 12800),
    alpha=1,
)


def _multiply(call: Call, *, fast: bool) -> torch.Tensor:
    a_scale, b_scale = call.a_scale, call.b_scale
    if a_scale.numel() > 1 or b_scale.numel() > 1:
        a_scale, b_scale = a_scale.expand(len(call.a), 1), b_scale.expand(len(call.b), 1)
    a, b, a_scale, b_scale = map(dense, (call.a, call.b, a_scale, b_scale.T))
    bias = None if call.bias is None else dense(call.bias)
    try:
        return torch._scaled_mm(a, b.T, a_scale, b_scale, bias=bias, out_dtype=call.out.dtype, use_fast_accum=fast)
    except RuntimeError as error:
        is_refused = any(words in str(error) for words in ("CUBLAS_STATUS_NOT_SUPPORTED", "only support", "Only bf16"))
        if not is_refused and not isinstance(error, NotImplementedError):
            raise
        raise Decline("this device has no kernel for this call") from error


@kernel("scaled_gemm", name="torch.scaled_mm")
@_served
def scaled_mm(call: Call) -> torch.Tensor:
    return _multiply(call, fast=False)


@kernel("scaled_gemm", name="torch.scaled_mm.fast_accumulation")
@_served
def fast_scaled_mm(call: Call) -> torch.Tensor:
    return _multiply(call, fast=True)
