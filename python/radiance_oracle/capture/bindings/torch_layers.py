"""Torch's own layers and functions, in any model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..plan import Plan
from . import layer_plans as plans
from .binding import binds, require
from .dense_attention import attention, visible_keys
from .traced import by_definition, traced

_LAYERS, _FUNCTIONS = "torch.nn.modules", "torch.nn.functional"
_ACTIVATIONS = {
    f"{_LAYERS}.activation:SiLU": "silu",
    f"{_LAYERS}.activation:Sigmoid": "sigmoid",
    f"{_LAYERS}.activation:GELU": "gelu",
    "transformers.activations:SiLUActivation": "silu",
    "transformers.activations:GELUActivation": "gelu",
    "transformers.activations:GELUTanh": "gelu_tanh",
    "transformers.activations:PytorchGELUTanh": "gelu_tanh",
}


def activation_of(module: Any) -> str:
    """Its name in the catalogue, or nothing."""
    name = _ACTIVATIONS.get(f"{type(module).__module__}:{type(module).__name__}", "")
    return plans.gelu_name(getattr(module, "approximate", "")) if name == "gelu" else name


@binds("act_and_mul", *_ACTIVATIONS, kind="module")
def activation(module: nn.Module, input: Tensor) -> list[Plan]:
    return plans.act_and_mul(input, None, activation_of(module)) if activation_of(module) else []


@binds("its own definition", f"{_LAYERS}.activation:*LU", f"{_LAYERS}.activation:Tanh", kind="module")
def other_activation(module: nn.Module, input: Tensor) -> list[Plan]:
    is_itself = type(module).__module__ == f"{_LAYERS}.activation" and not isinstance(module, nn.RReLU)
    return by_definition(module, "forward", (input,), {}) if is_itself else []


@binds("act_and_mul", f"{_FUNCTIONS}:silu", kind="torch")
def silu(input: Tensor, inplace: bool = False) -> list[Plan]:
    return plans.act_and_mul(input, None, "silu")


@binds("act_and_mul", f"{_FUNCTIONS}:gelu", kind="torch")
def gelu(input: Tensor, approximate: str = "none") -> list[Plan]:
    return plans.act_and_mul(input, None, plans.gelu_name(approximate))


@binds("skinny_gemm", f"{_FUNCTIONS}:linear", kind="torch")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Plan]:
    return plans.linear(input, weight, bias)


@binds("skinny_gemm", f"{_LAYERS}.linear:Linear", kind="module")
def linear_layer(module: nn.Linear, input: Tensor) -> list[Plan]:
    # A parametrised weight is computed each time it is read, which may move the module's state.
    return [] if "parametrizations" in module._modules else plans.linear(input, module.weight, module.bias)


@binds("embedding", f"{_FUNCTIONS}:embedding", kind="torch")
def embedding(
    input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> list[Plan]:
    return plans.embedding(input, weight) if max_norm is None else []


@binds("embedding", f"{_LAYERS}.sparse:Embedding", kind="module")
def embedding_layer(module: nn.Embedding, input: Tensor) -> list[Plan]:
    return embedding.plan(input, module.weight, None, module.max_norm)


@binds("rmsnorm", f"{_FUNCTIONS}:rms_norm", kind="torch")
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> list[Plan]:
    # Torch documents the default as the epsilon of the input's format. Its kernels take that of f32.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return plans.rms_norm(input, weight, eps) if len(normalized_shape) == 1 else []


@binds("rmsnorm", f"{_LAYERS}.normalization:RMSNorm", kind="module")
def rms_norm_layer(module: nn.RMSNorm, x: Tensor) -> list[Plan]:
    return rms_norm.plan(x, module.normalized_shape, module.weight, module.eps)


@binds("its own definition", f"{_LAYERS}.normalization:LayerNorm", kind="module")
def layer_norm(module: nn.LayerNorm, input: Tensor) -> list[Plan]:
    def reference(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        return torch.native_layer_norm(x, module.normalized_shape, weight, bias, eps)[0]

    return traced(
        "layer_norm", reference, {"x": input, "weight": module.weight, "bias": module.bias, "eps": module.eps}
    )


@binds("paged_attention", f"{_FUNCTIONS}:scaled_dot_product_attention", kind="torch")
def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Plan]:
    require(not dropout_p, "it has dropout")
    require(attn_mask is None or (type(attn_mask) is Tensor and not is_causal), "its mask is no plain tensor")
    if is_causal:
        # The first query sees only the first key.
        require(key.shape[-2] >= query.shape[-2], "it has more queries than keys")
        key, value = (each[..., : query.shape[-2], :] for each in (key, value))
    visible = None if attn_mask is None else visible_keys(attn_mask)
    params = {"scale": scale, "causal": int(is_causal)}
    return attention(query, key, value, visible, lambda out: out.transpose(1, 2), params)
