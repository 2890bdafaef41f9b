"""vLLM's Triton kernel for a mixture of experts, with the sorting, gate and sum that its layer puts around it."""

from __future__ import annotations

from typing import Any

import torch

from ..call import Call
from ..declare import kernel
from .upstream import Upstream, dense

_experts = Upstream("vllm.model_executor.layers.fused_moe.fused_moe:fused_experts_impl")

# vLLM marks the experts of other ranks in its map, never by an id of -1.
_served = kernel("moe_experts", skips=False, expert_map=(False, True))


def _mix(call: Call, **quantisation: Any) -> torch.Tensor:
    return _experts(
        dense(call.x),
        call.w13,
        call.w2,
        dense(call.weights),
        dense(call.ids),
        activation=call.activation,
        global_num_experts=-1 if call.expert_map is None else len(call.expert_map),
        expert_map=call.expert_map,
        w1_scale=call.w13_scale,
        w2_scale=call.w2_scale,
        **quantisation,
    )


@kernel("moe_experts", name="vllm.fused_experts", w_dtype="dtype")
@_served
def experts(call: Call) -> torch.Tensor:
    return _mix(call)


@kernel(
    "moe_experts",
    name="vllm.fused_experts.fp8",
    w_dtype="e4m3fn",
    w_block="128x128",
    w_scale_dtype="f32",
    activation_group=128,
    where=("hidden % 128 == 0", "expert_width % 128 == 0"),
)
@_served
def fp8_experts(call: Call) -> torch.Tensor:
    return _mix(call, use_fp8_w8a8=True, block_shape=[128, 128])
