"""What the calls of vLLM and flash-linear-attention mean, and the hook that finds them."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.resources
import json
import os
import sys
import types
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, cast

from .plan import Plan, Unsupported, gate_name
from .recorder import Function, Recorder, process, recorded, signature_of
from .status import SETTINGS_VARIABLE, Settings

if TYPE_CHECKING:
    from torch import Tensor


# By package and function: the modules that may define it, and its adapter. An adapter's parameters are named as
# upstream's are. A call is skipped if any other argument, unless harmless, is away from its default.
ADAPTERS: dict[tuple[str, str], tuple[str, Callable[..., list[Plan]]]] = {}
HARMLESS_ARGUMENTS = {
    *("metadata", "validate_data", "enable_pdl", "max_query_len", "cu_count", "rows_per_block", "cu_seqlens_cpu"),
    *("chunk_indices", "chunk_offsets", "checkpoint_state", "checkpoint_offsets", "out", "core_attn_out"),
    *("output_dtype", "output_final_state", "disable_recompute", "head_v_dim"),
}


def _adapts(*places: str) -> Callable[[Function], Function]:
    def register(adapter: Function) -> Function:
        for place in places:
            modules, name = place.split(":")
            ADAPTERS[modules.partition(".")[0], name] = (modules, adapter)
        return adapter

    return register


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _multiples(count: int, step: int) -> Tensor:
    import torch

    return torch.arange(count, dtype=torch.int32, device="cpu") * step


def _first(count: int, tensor: Tensor | None) -> Tensor | None:
    """Servers pass index buffers that are longer than the batch."""
    return None if tensor is None else tensor[:count]


def _boundaries(batched: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return _multiples(len(batched) + 1, batched.shape[1]) if cu_seqlens is None else cu_seqlens


def _conv(op: str, inputs: dict[str, Any], rows: Callable[[Tensor], Tensor], activation: Any, null_slot: int) -> Plan:
    params = {"activation": gate_name(activation), "null_slot": null_slot}
    return Plan(op, {**inputs, "x": rows(inputs["x"])}, lambda out: {"out": rows(out)}, params, {"conv_state": "slot"})


@_adapts("vllm.*.ops.causal_conv1d:causal_conv1d_fn")
def _conv_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    activation: Any,
    pad_slot_id: int = -1,
    null_block_id: int | None = None,
) -> list[Plan]:
    _require(cache_indices is not None and cache_indices.ndim == 1, "cache_indices is not one slot per sequence")
    _require(has_initial_state is not None, "has_initial_state is absent")
    count = len(query_start_loc) - 1
    inputs = {"x": x, "weight": weight, "bias": bias, "conv_state": conv_states, "cu_seqlens": query_start_loc}
    inputs |= {"slot": _first(count, cache_indices), "has_initial_state": _first(count, has_initial_state)}
    null_slot = pad_slot_id if null_block_id is None else null_block_id
    return [_conv("causal_conv1d_prefill", inputs, lambda tensor: tensor.T, activation, null_slot)]


@_adapts("vllm.*.ops.causal_conv1d:causal_conv1d_update")
def _conv_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Any,
    conv_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int = -1,
    null_block_id: int | None = None,
) -> list[Plan]:
    slot, null_slot = conv_state_indices, pad_slot_id if null_block_id is None else null_block_id
    if slot is None:
        slot, null_slot = _multiples(len(x), 1), -1
    _require(slot.ndim == 1, "conv_state_indices is not one slot per sequence")
    count = len(x) if query_start_loc is None else len(slot)
    cu_seqlens = _multiples(count + 1, x.shape[2]) if x.ndim == 3 else _first(count + 1, query_start_loc)
    inputs = {"x": x, "weight": weight, "bias": bias, "conv_state": conv_state, "cu_seqlens": cu_seqlens}
    inputs |= {"slot": slot[:count], "num_accepted": _first(count, num_accepted_tokens)}
    return [
        _conv("causal_conv1d_update", inputs, lambda t: t.mT.flatten(0, 1) if t.ndim == 3 else t, activation, null_slot)
    ]


def _decode(inputs: dict[str, Any], slot: Tensor, params: dict[str, Any]) -> Plan:
    # These kernels skip every index up to 0.
    inputs["slot"] = slot.clamp(min=0) if bool((slot < 0).any()) else slot
    for gate in ("a", "b"):
        inputs[gate] = inputs[gate].flatten(0, -2)[: len(inputs["v"])]
    return Plan("gdn_decode", inputs, lambda result: {"out": result[0].flatten(0, 1)}, params, {"state": "slot"})


@_adapts("vllm.*.ops.fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode")
def _packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    _, value_heads, value_size, key_size = initial_state.shape
    keys = (mixed_qkv.shape[1] - value_heads * value_size) // 2
    parts = {"q": (0, keys, key_size), "k": (keys, 2 * keys, key_size), "v": (2 * keys, None, value_size)}
    inputs = {name: mixed_qkv[:, begin:end].unfold(1, size, size) for name, (begin, end, size) in parts.items()}
    inputs |= {"a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias, "state": initial_state}
    params = {"scale": scale, "l2norm": bool(use_qk_l2norm_in_kernel), "pad_rows": "zero"}
    return [_decode(inputs, ssm_state_indices, params)]


@_adapts("vllm.*.ops.fused_sigmoid_gating:fused_sigmoid_gating_delta_rule_update")
def _gating_decode(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor | None,
    ssm_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    if ssm_state_indices is None:
        raise Unsupported("ssm_state_indices is absent")
    cu_seqlens = _boundaries(q, cu_seqlens)
    count = len(cu_seqlens) - 1
    inputs: dict[str, Any] = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1), "a": a, "b": b}
    inputs |= {"A_log": A_log, "dt_bias": dt_bias, "state": initial_state, "cu_seqlens": cu_seqlens}
    inputs["num_accepted"] = _first(count, num_accepted_tokens)
    return [_decode(inputs, ssm_state_indices[:count], {"scale": scale, "l2norm": bool(use_qk_l2norm_in_kernel)})]


def _scan(
    tokens: dict[str, Tensor], state: Tensor | None, cu_seqlens: Tensor | None, scale: Any, is_value_first: bool
) -> Plan:
    def ours(state: Tensor | None) -> Tensor | None:
        return state if state is None or is_value_first else state.mT

    inputs: dict[str, Tensor | None] = {name: tensor.flatten(0, 1) for name, tensor in tokens.items()}
    inputs |= {"initial_state": ours(state), "cu_seqlens": _boundaries(tokens["q"], cu_seqlens)}
    return Plan(
        "gdn_prefill", inputs, lambda r: {"out": r[0].flatten(0, 1), "final_state": ours(r[1])}, {"scale": scale}
    )


def _lone(result: Any) -> Tensor:
    return cast("Tensor", result[0] if isinstance(result, tuple) else result)


@_adapts("vllm.*.ops.chunk:chunk_gated_delta_rule")
def _vllm_prefill(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> list[Plan]:
    if use_qk_l2norm_in_kernel:
        q, k = (module.l2norm_fwd(tensor.contiguous()) for tensor in (q, k))
    return [_scan({"q": q, "k": k, "v": v, "g": g, "beta": beta}, initial_state, cu_seqlens, scale, True)]


@_adapts(
    "fla.ops.gated_delta_rule.chunk:chunk_gated_delta_rule",
    "fla.ops.gated_delta_rule.fused_recurrent:fused_recurrent_gated_delta_rule",
)
def _fla_scan(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
) -> list[Plan]:
    """What the kernel computes before its scan is computed here too, as the op starts after that."""
    import torch

    if g is None or beta is None or beta.ndim != 3:
        raise Unsupported("g or beta is not one value per head")
    if use_qk_l2norm_in_kernel and hasattr(module, "l2norm_fwd"):
        q, k = (_lone(module.l2norm_fwd(tensor.contiguous())) for tensor in (q, k))
    elif use_qk_l2norm_in_kernel:
        q, k = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if use_gate_in_kernel and A_log is not None:
        g = -A_log.float().exp() * torch.nn.functional.softplus(g.float() + (0 if dt_bias is None else dt_bias.float()))
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid()
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return [_scan(tokens, initial_state, cu_seqlens, scale, state_v_first or transpose_state_layout)]


@_adapts("vllm.*.ops.chunk_o:chunk_fwd_o")
def _chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor | None, scale: float | None, cu_seqlens: Tensor | None
) -> list[Plan]:
    if g is None:
        raise Unsupported("g is absent")
    inputs: dict[str, Tensor | None] = {name: x.flatten(0, 1) for name, x in zip("qkvhg", (q, k, v, h, g), strict=True)}
    inputs["cu_seqlens"] = _boundaries(q, cu_seqlens)
    return [Plan("gdn_chunk_o", inputs, lambda out: {"out": out.flatten(0, 1)}, {"scale": scale})]


@_adapts("vllm.*.ops.fused_gdn_prefill_post_conv:fused_post_conv_gating")
def _gating(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> list[Plan]:
    inputs: dict[str, Tensor | None] = {"a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}
    return [Plan("gdn_gating", inputs, lambda result: {"g": result[-2], "beta": result[-1]})]


@_adapts("vllm.*.ops.fused_gdn_prefill_post_conv:fused_post_conv_prep")
def _post_conv(
    conv_output: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, num_k_heads: int, head_k_dim: int
) -> list[Plan]:
    """One launch that is two ops: the gates, and the l2norm of each token's q and k heads."""
    import torch

    x = conv_output[:, : 2 * num_k_heads * head_k_dim].reshape(-1, head_k_dim)
    norm = Plan("l2norm", {"x": x}, lambda result: {"out": torch.cat(result[:2], dim=1).flatten(0, 1)})
    return [norm, *_gating(a, b, A_log, dt_bias)]


@_adapts("vllm.*.ops.l2norm:l2norm_fwd", "fla.modules.*l2norm:l2norm_fwd")
def _l2norm(x: Tensor, eps: float) -> list[Plan]:
    return [Plan("l2norm", {"x": x.flatten(0, -2)}, lambda result: {"out": _lone(result).flatten(0, -2)}, {"eps": eps})]


@_adapts("fla.modules.*fused_norm_gate:rms_norm_gated")
def _gated_norm(x: Tensor, g: Tensor, weight: Tensor | None, activation: str, eps: float) -> list[Plan]:
    if weight is None:
        raise Unsupported("weight is absent")
    width = len(weight)
    inputs: dict[str, Tensor | None] = {"x": x.reshape(-1, width), "z": g.reshape(-1, width), "weight": weight}
    params = {"eps": eps, "activation": gate_name(activation)}
    return [Plan("gated_rmsnorm", inputs, lambda result: {"out": _lone(result).reshape(-1, width)}, params)]


@_adapts("vllm.*.ops.layernorm_guard:layer_norm_fwd")
def _layer_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    z: Tensor | None,
    group_size: int | None,
    is_rms_norm: bool,
    activation: str = "silu",
) -> list[Plan]:
    if z is None or not is_rms_norm:
        raise Unsupported("it is not a gated RMS norm")
    if weight.ndim == 2 and (len(weight) == 1 or weight.stride(0) == 0):
        weight = weight[0]
    _require(weight.shape == (group_size or x.shape[1],), "its groups have weights of their own")
    return _gated_norm(x, z, weight, activation, eps)


@_adapts("vllm._custom_ops:wvSplitK", "vllm._custom_ops:LLMM1")
def _gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> list[Plan]:
    _require(bias is None or bias.ndim == 1, "bias is a matrix")
    return [Plan("skinny_gemm", {"x": b, "weight": a, "bias": bias}, lambda out: {"out": out})]


def _adapted(adapter: Callable[..., list[Plan]], function: Any, module: Any, arguments: dict[str, Any]) -> list[Plan]:
    taken = signature_of(adapter).parameters
    for name in arguments.keys() - taken.keys() - HARMLESS_ARGUMENTS:
        parameter = signature_of(function).parameters.get(name)
        default, value = (False if parameter is None else parameter.default), arguments[name]
        is_default = value is None or (isinstance(value, (bool, int, float, str)) and value == default)
        _require(is_default, f"no op has its argument {name}")
    return adapter(**{name: value for name, value in {**arguments, "module": module}.items() if name in taken})


class ImportHook:
    """Wraps upstream's functions as their module is loaded, before anyone can import them from it."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules = modules

    def _adapters(self, module: str) -> dict[str, Callable[..., list[Plan]]]:
        is_named = any(fnmatchcase(module, glob) for glob in self._modules)
        return {
            name: adapter
            for (package, name), (glob, adapter) in ADAPTERS.items()
            if (is_named and package == "vllm") or (module.startswith(package) and fnmatchcase(module, glob))
        }

    def wrap(self, module: Any) -> None:
        for name, adapter in self._adapters(module.__name__).items():
            function = vars(module).get(name)
            if callable(function) and getattr(function, "__module__", None) == module.__name__:
                setattr(module, name, recorded(function, functools.partial(_adapted, adapter, function, module)))

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not self._adapters(name):
            return None
        finders = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        load = spec.loader.exec_module

        def load_and_wrap(module: types.ModuleType) -> None:
            load(module)
            self.wrap(module)

        spec.loader.exec_module = load_and_wrap  # type: ignore[method-assign]
        return spec


def attach() -> None:
    """Starts recording in this process, as the environment says."""
    if process.recorder is None and SETTINGS_VARIABLE in os.environ:
        settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
        process.recorder = Recorder(settings)
        sys.meta_path.insert(0, ImportHook(settings.modules))
