"""PyTorch's own functions for the small ops of a forward pass, composed as transformers composes them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from ..call import Call
from ..declare import kernel

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@kernel("embedding", name="torch.embedding")
def embedding(call: Call) -> torch.Tensor:
    return functional.embedding(call.ids, call.weight)


@kernel("rmsnorm", name="torch.rms_norm", weight_offset=0, weight_dtype="dtype")
def rms_norm(call: Call) -> dict[str, torch.Tensor]:
    h = call.x if call.residual is None else call.residual.add_(call.x)
    return {"out": functional.rms_norm(h, call.weight.shape, call.weight, call.eps)}


@kernel("act_and_mul", name="torch.act_and_mul")
def act_and_mul(call: Call) -> torch.Tensor:
    return _ACTIVATIONS[call.activation](call.gate) * call.up


@kernel("moe_route", name="torch.topk", ties="any")
def route(call: Call) -> dict[str, torch.Tensor]:
    scores = call.logits.float().softmax(-1) if call.scoring == "softmax" else call.logits.float().sigmoid()
    ids = (scores if call.bias is None else scores + call.bias).topk(call.ids.shape[1]).indices
    weights = scores.gather(1, ids)
    return {"ids": ids.int(), "weights": weights / weights.sum(1, keepdim=True) if int(call.renormalize) else weights}


@kernel("argmax", name="torch.argmax", nan="wins")
def argmax(call: Call) -> torch.Tensor:
    return call.logits.argmax(-1)
