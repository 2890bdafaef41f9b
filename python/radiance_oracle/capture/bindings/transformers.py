"""The models of transformers, recognised by the kinds of their parts. Its attention has a file of its own."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..plan import Plan
from . import gated_delta, probes
from . import layer_plans as plans
from .binding import binds, require
from .torch_layers import activation_of
from .traced import by_definition, traced

# Remote code is loaded as transformers_modules.
MODELS = "transformers*.modeling_*"
HARMLESS = "** position_ids cache_position"
# All that a plain softmax router refers to.
ROUTER_NAMES = {
    *("reshape", "hidden_dim", "F", "torch", "nn", "functional", "linear", "weight", "softmax", "float", "float32"),
    *("topk", "top_k", "norm_topk_prob", "sum", "to", "dtype"),
}


def names_in(function: Any) -> set[str]:
    """The globals and attributes that its code refers to."""
    return set(inspect.unwrap(function).__code__.co_names)


@binds("skinny_gemm", "transformers.pytorch_utils:Conv1D", kind="module")
def transposed_linear(module: Any, x: Tensor) -> list[Plan]:
    return plans.linear(x, module.weight.T, module.bias)


@binds("its own definition", "transformers.activations:*", kind="module")
def other_activation(module: nn.Module, input: Tensor) -> list[Plan]:
    return [] if type(module).__name__ == "LinearActivation" else by_definition(module, "forward", (input,), {})


def _norm(module: Any, *operands: Tensor | None, **more: Tensor | None) -> list[Plan]:
    x, *gates = (each for each in (*operands, *more.values()) if each is not None)
    weight = getattr(module, "weight", None)
    tensors = [each for each in (*module.parameters(), *module.buffers()) if each is not weight]
    if tensors or not probes.eps_name(module) or (weight is not None and weight.shape != x.shape[-1:]):
        return []
    kind: Any = type(module)
    meaning = probes.norm_meaning(kind, probes.norm_options(module, x.shape[-1]), weight is not None)
    eps = getattr(module, probes.eps_name(module))
    if isinstance(meaning, str) and weight is not None and [gate.shape for gate in gates] == [x.shape]:
        return plans.gated_norm(x, gates[0], weight, meaning, eps)
    return plans.rms_norm(x, weight, eps, meaning) if isinstance(meaning, int) and not gates else []


_NORMS = ("*RMSNorm", "*RMSNormGated", "*T5LayerNorm")
binds("rmsnorm gated_rmsnorm", *(f"{MODELS}:{name}" for name in _NORMS), kind="module", prepare=probes.try_norm)(_norm)
binds("rmsnorm gated_rmsnorm", "*:*RMSNorm", kind="module")(_norm)


@binds("rope", f"{MODELS}:apply_rotary_pos_emb", harmless="position_ids", prepare=probes.rope_meanings)
def rope(
    function: Any,
    cos: Tensor,
    sin: Tensor,
    q: Tensor | None = None,
    k: Tensor | None = None,
    x: Tensor | None = None,
    unsqueeze_dim: int = 1,
) -> list[Plan]:
    q = x if q is None else q
    if q is None or q.ndim != 4 or cos.ndim != 3 or unsqueeze_dim not in (1, 2):
        return []

    def heads(tensor: Tensor) -> Tensor:
        return (tensor.transpose(1, 2) if unsqueeze_dim == 1 else tensor).flatten(0, 1)

    def outputs(result: Any) -> dict[str, Tensor]:
        require(plans.first(result).dtype == q.dtype, "it changes the format of q")
        return {"q": heads(plans.first(result))} | ({} if k is None else {"k": heads(result[1])})

    for (table, is_partial), style in probes.rope_meanings(function).items():
        spread, pairs = probes.TABLES[table]
        rotary = 2 * pairs(cos).shape[-1]
        fits = rotary < q.shape[-1] if is_partial else rotary == q.shape[-1]
        if fits and all(spread(pairs(each)).equal(each) for each in (cos, sin)):
            cos_sin = (
                torch.cat([pairs(cos), pairs(sin)], -1).expand(len(q), q.shape[3 - unsqueeze_dim], -1).flatten(0, 1)
            )
            inputs = {"q": heads(q), "k": None if k is None else heads(k), "cos_sin": cos_sin}
            return [
                Plan("rope", inputs | {"positions": plans.multiples(len(cos_sin)).long()}, outputs, {"style": style})
            ]
    return []


@binds("its own definition", f"{MODELS}:apply_*rotary*")
def other_rope(function: Any, arguments: dict[str, Any]) -> list[Plan]:
    definition = getattr(function, "forward", function)
    return traced(definition.__name__, definition, arguments)


def _tokens(channels_first: Tensor) -> Tensor:
    return channels_first.mT.flatten(0, 1)


def _batch(x: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Any]:
    tables = {"slot": plans.multiples(len(x)), "cu_seqlens": plans.multiples(len(x) + 1, x.shape[2])}
    return {"x": x, "weight": weight, "bias": bias, **tables}


@binds("causal_conv1d_update", f"{MODELS}:causal_conv1d_update", f"{MODELS}:torch_causal_conv1d_update")
def conv_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> list[Plan]:
    if activation not in (None, "silu", "swish") or weight.ndim != 2:
        return []
    # The state may keep older columns, which no tap meets.
    inputs = _batch(hidden_states, weight, bias) | {"conv_state": conv_state[..., 1 - weight.shape[1] :]}
    return [gated_delta.conv("causal_conv1d_update", inputs, _tokens, activation, -1)]


@binds("causal_conv1d_prefill", f"{MODELS}:causal_conv1d_fn", harmless=HARMLESS)
def conv_prefill(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int = 1
) -> list[Plan]:
    if activation not in (None, "silu", "swish") or weight.ndim != 2 or dilation != 1:
        return []
    # The function keeps no state. The op has one, so that is filled in here, and only the output is the kernel's.
    empty = hidden_states.new_zeros(*hidden_states.shape[:2], weight.shape[1] - 1)
    state = torch.cat([empty, hidden_states], -1)[..., -empty.shape[2] :]
    inputs = _batch(hidden_states, weight, bias) | {"x": _tokens(hidden_states), "conv_state": empty}
    inputs["has_initial_state"] = torch.zeros(len(empty), dtype=torch.bool, device="cpu")
    params = {"activation": "silu" if activation else "none", "null_slot": -1}
    return [Plan("causal_conv1d_prefill", inputs, lambda out: {"out": _tokens(out), "conv_state": state}, params)]


@binds(
    "gdn_prefill",
    f"{MODELS}:torch_chunk_gated_delta_rule",
    f"{MODELS}:torch_recurrent_gated_delta_rule",
    harmless=f"{HARMLESS} chunk_size output_final_state",
)
def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    # Then the call goes on to flash-linear-attention, which normalises in 16 bits and has bindings of its own.
    if query.is_cuda and "fla.ops.gated_delta_rule" in sys.modules:
        return []
    if use_qk_l2norm_in_kernel:
        query, key = map(gated_delta.normalised, (query, key))
    tokens = {"q": query, "k": key, "v": value, "g": g, "beta": beta}
    return [gated_delta.scan(tokens, initial_state, None, None, is_value_first=False)]


@binds("skinny_gemm moe_route", f"{MODELS}:*Router", kind="module")
def router(module: Any, hidden_states: Tensor) -> list[Plan]:
    names = names_in(type(module).forward)
    if not {"linear", "softmax", "topk", "sum"} <= names <= ROUTER_NAMES:
        return []
    # The route's input is made within the call, so it is made here too.
    logits = torch._C._nn.linear(plans.rows(hidden_states), module.weight)

    def outputs(result: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        require(result[0].equal(logits), "its logits are not those of torch's linear")
        return {"weights": result[1].float(), "ids": result[2].int()}

    params = {"renormalize": int("norm_topk_prob" not in names or module.norm_topk_prob)}
    return [*plans.linear(hidden_states, module.weight), Plan("moe_route", {"logits": logits}, outputs, params)]


@binds("moe_experts", f"{MODELS}:*Experts", f"{MODELS}:*NaiveMoe", kind="module")
def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> list[Plan]:
    gate = getattr(getattr(module, "_apply_gate", None), "__name__", "")
    is_plain = gate == "_default_apply_gate" and not module.is_transposed and getattr(module, "is_concatenated", True)
    if not is_plain or {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return []
    ids = top_k_index.where(top_k_index < len(module.down_proj), -1)
    weights = top_k_weights, module.gate_up_proj, module.down_proj
    return plans.experts(hidden_states, ids, *weights, activation_of(module.act_fn))
