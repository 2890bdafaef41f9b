"""PyTorch's linear layer: cuBLAS, hipBLAS or oneDNN, by device."""

from __future__ import annotations

import torch

from ..call import Call
from ..declare import kernel


def _linear(call: Call, *, narrow_partials: bool) -> torch.Tensor:
    flags = torch.backends.cuda.matmul
    earlier = flags.allow_bf16_reduced_precision_reduction, flags.allow_fp16_reduced_precision_reduction
    flags.allow_bf16_reduced_precision_reduction = flags.allow_fp16_reduced_precision_reduction = narrow_partials
    try:
        return torch.nn.functional.linear(call.x, call.weight, call.bias)
    finally:
        flags.allow_bf16_reduced_precision_reduction, flags.allow_fp16_reduced_precision_reduction = earlier


@kernel("skinny_gemm", name="torch.linear")
def linear(call: Call) -> torch.Tensor:
    return _linear(call, narrow_partials=False)


# PyTorch documents that, by default, a GPU may add split-K partial sums in 16 bits.
@kernel("skinny_gemm", name="torch.linear.reduced_precision", recipe="narrow-partials")
def reduced_precision_linear(call: Call) -> torch.Tensor:
    return _linear(call, narrow_partials=True)
