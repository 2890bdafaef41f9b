"""Plans for the causal convolution and the gated delta rule, which several packages call in much the same way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan, gate_name
from .layer_plans import first, multiples, rows


def leading(count: int, tensor: Tensor | None) -> Tensor | None:
    """Servers pass index buffers that are longer than the batch."""
    return None if tensor is None else tensor[:count]


def boundaries(batched: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return multiples(len(batched) + 1, batched.shape[1]) if cu_seqlens is None else cu_seqlens


def conv(op: str, inputs: dict[str, Any], rows: Callable[[Tensor], Tensor], activation: Any, null_slot: int) -> Plan:
    params = {"activation": gate_name(activation), "null_slot": null_slot}
    return Plan(op, {**inputs, "x": rows(inputs["x"])}, lambda out: {"out": rows(out)}, params, {"conv_state": "slot"})


def decode(inputs: dict[str, Any], slot: Tensor, params: dict[str, Any]) -> Plan:
    # These kernels skip every index up to the null slot.
    null_slot = params.get("null_slot", 0)
    inputs["slot"] = slot.clamp(min=null_slot) if bool((slot < null_slot).any()) else slot
    for gate in ("a", "b"):
        inputs[gate] = inputs[gate].flatten(0, -2)[: len(inputs["v"])]
    return Plan("gdn_decode", inputs, lambda result: {"out": first(result).flatten(0, 1)}, params, {"state": "slot"})


def split_heads(mixed_qkv: Tensor, state: Tensor) -> dict[str, Tensor]:
    _, value_heads, value_size, key_size = state.shape
    keys = (mixed_qkv.shape[1] - value_heads * value_size) // 2
    parts = {"q": (0, keys, key_size), "k": (keys, 2 * keys, key_size), "v": (2 * keys, None, value_size)}
    return {name: mixed_qkv[:, begin:end].unfold(1, size, size) for name, (begin, end, size) in parts.items()}


def normalised(x: Tensor, eps: float = 1e-6) -> Tensor:
    """What a kernel's own l2norm gives, where it stays in f32. The scan's op starts after that."""
    return x.float() / ((x.float() * x.float()).sum(-1, keepdim=True) + eps) ** 0.5


def l2norm(x: Tensor, eps: float) -> list[Plan]:
    return [Plan("l2norm", {"x": rows(x)}, lambda result: {"out": rows(first(result))}, {"eps": eps})]


def gating(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> list[Plan]:
    inputs: dict[str, Tensor | None] = {"a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}
    return [Plan("gdn_gating", inputs, lambda result: {"g": rows(result[-2]), "beta": rows(result[-1])})]


def scan(
    tokens: dict[str, Tensor], state: Tensor | None, cu_seqlens: Tensor | None, scale: Any, is_value_first: bool
) -> Plan:
    def ours(state: Tensor | None) -> Tensor | None:
        return state if state is None or is_value_first else state.mT

    inputs: dict[str, Tensor | None] = {name: tensor.flatten(0, 1) for name, tensor in tokens.items()}
    inputs |= {"initial_state": ours(state), "cu_seqlens": boundaries(tokens["q"], cu_seqlens)}
    return Plan(
        "gdn_prefill", inputs, lambda r: {"out": r[0].flatten(0, 1), "final_state": ours(r[1])}, {"scale": scale}
    )


def scan_in_pool(
    tokens: dict[str, Tensor], pool: Tensor, read: Tensor, written: Tensor, cu_seqlens: Tensor | None, scale: Any
) -> Plan:
    """A sequence that reads a negative slot starts from zeros."""
    state = torch.where((read >= 0)[:, None, None, None], pool[read.long()], 0)
    plan = scan(tokens, state, cu_seqlens, scale, is_value_first=True)
    return dataclasses.replace(plan, outputs=lambda result: plan.outputs((first(result), pool[written.long()])))
