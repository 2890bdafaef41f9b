"""PyTorch's linear layer: cuBLAS, hipBLAS or oneDNN, by device."""

from __future__ import annotations

import torch

from ..call import Call
from ..declare import kernel


@kernel("skinny_gemm", name="torch.linear")
def linear(call: Call) -> torch.Tensor:
    return torch.nn.functional.linear(call.x, call.weight, call.bias)
