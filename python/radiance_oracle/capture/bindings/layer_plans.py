"""Plans for the layers that every package has, from tensors of any rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan, gate_name
from .binding import require


def first(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result


def rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def multiples(count: int, step: int = 1) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu") * step


def autocast(tensor: Tensor) -> Tensor:
    """The operand that a matrix product sees."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else tensor


def _out(result: Any) -> dict[str, Tensor]:
    return {"out": rows(first(result))}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Plan]:
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32) or weight.shape[1:] != x.shape[-1:]:
        return []
    require(bias is None or bias.ndim == 1, "bias is a matrix")
    inputs = {"x": rows(autocast(x)), "weight": autocast(weight), "bias": None if bias is None else autocast(bias)}
    return [Plan("skinny_gemm", inputs, _out)]


def embedding(ids: Tensor, weight: Tensor) -> list[Plan]:
    if ids.is_floating_point() or not weight.is_floating_point():
        return []
    return [Plan("embedding", {"ids": ids.flatten(), "weight": weight}, _out)]


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0,
    residual: Tensor | None = None,
    results: Callable[[Any], Any] = lambda result: result,
) -> list[Plan]:
    """`results` gives the output and, if there is one, the new residual."""
    if weight is None:
        weight, offset = x.new_ones(x.shape[-1]), 0
    if weight.shape != x.shape[-1:]:
        return []

    def outputs(result: Any) -> dict[str, Tensor]:
        return _out(results(result)) | ({} if residual is None else {"residual": rows(results(result)[1])})

    inputs = {"x": rows(x), "weight": weight, "residual": None if residual is None else rows(residual)}
    return [Plan("rmsnorm", inputs, outputs, {"eps": eps, "weight_offset": int(offset)})]


def gated_norm(
    x: Tensor, z: Tensor, weight: Tensor, activation: Any, eps: float, out: Callable[[Any], Tensor] = first
) -> list[Plan]:
    width = len(weight)
    inputs: dict[str, Tensor | None] = {"x": x.reshape(-1, width), "z": z.reshape(-1, width), "weight": weight}
    params = {"eps": eps, "activation": gate_name(activation)}
    return [Plan("gated_rmsnorm", inputs, lambda result: {"out": out(result).reshape(-1, width)}, params)]


def act_and_mul(gate: Tensor, up: Tensor | None, activation: str, out: Callable[[Any], Tensor] = first) -> list[Plan]:
    """An activation by itself multiplies by ones."""
    if gate.ndim == 0:
        return []
    inputs: dict[str, Tensor | None] = {"gate": rows(gate), "up": rows(torch.ones_like(gate) if up is None else up)}
    return [Plan("act_and_mul", inputs, lambda result: _out(out(result)), {"activation": activation})]


def gelu_name(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def rope_table(
    cos_sin: Tensor, positions: Tensor, sections: Sequence[int] | None = None, is_cyclic: bool = False
) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    """The inputs and parameters that say how far each token turns. Only the rows in use are kept."""
    used, positions = (positions if sections else positions.flatten()).long().unique(return_inverse=True)
    params = {"sections": ",".join(map(str, sections or ())), "section_order": "cyclic" if is_cyclic else "runs"}
    return {"positions": positions, "cos_sin": cos_sin[used]}, params if positions.ndim == 2 else {}


def experts(x: Tensor, ids: Tensor, weights: Tensor, w13: Tensor, w2: Tensor, activation: str) -> list[Plan]:
    if activation not in ("silu", "gelu", "gelu_tanh") or not x.dtype == w13.dtype == w2.dtype:
        return []
    if w13.shape[1:] != (2 * w2.shape[-1], x.shape[-1]) or w2.shape[:2] != (len(w13), x.shape[-1]):
        return []
    inputs: dict[str, Tensor | None] = {
        "x": rows(x),
        "ids": ids.int(),
        "weights": weights.float(),
        "w13": w13,
        "w2": w2,
    }
    return [Plan("moe_experts", inputs, _out, {"activation": activation})]
