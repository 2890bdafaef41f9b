"""Records kernel calls in a running program, for `radiance-diff check` and `compare`.

    python capture.py -o DIR [--op GLOB] [--steps A:B] [--max-bytes N] -- COMMAND

This file stands alone, so that it can be copied into a server's container: it needs only torch and safetensors. It is
loaded as every Python process of COMMAND starts, so it imports them late.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import importlib.machinery
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

SETTINGS_VARIABLE = "RADIANCE_CAPTURE"
DEFAULT_MAX_BYTES = 20 * 10**9
# What is left free on the disk, for the server's own logs and caches.
SPARE_BYTES = 256 * 2**20
# The device memory that a checksum borrows is 16 bytes for each of these.
CHECKSUM_ELEMENTS = 2**21
# Each call of these holds a weight matrix, so they are recorded only when --op asks.
OPS_ON_REQUEST = ("skinny_gemm",)
# vLLM runs its kernels on dummy data below these functions.
WARM_UP_FUNCTIONS = ("_dummy_run", "profile_run", "compile_or_warm_up_model", "_warmup_prefill_kernels")

# The launcher loads this file under one name, and a program that uses the decorator may import it under another.
_process: Any = sys.modules.setdefault("_radiance_capture_process", types.ModuleType("_radiance_capture_process"))
vars(_process).setdefault("recorder", None)


def _say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"radiance capture: {message}", file=sys.stderr, flush=True)


# What upstream's calls mean ------------------------------------------------------------------------------------------


class Unsupported(Exception):
    """No op describes the call. It is skipped and counted."""


@dataclasses.dataclass
class Plan:
    """A call in the oracle's terms. The tensors are views of the program's own."""

    op: str
    inputs: dict[str, Tensor | None]
    outputs: Callable[[Any], Mapping[str, Tensor | None]]  # From what the function returns.
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    pools: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Each state, and the operand with its slots.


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


def _gate(activation: Any) -> str:
    return "none" if not activation else "silu" if activation in (True, "swish") else str(activation)


def _conv(op: str, inputs: dict[str, Any], rows: Callable[[Tensor], Tensor], activation: Any, null_slot: int) -> Plan:
    params = {"activation": _gate(activation), "null_slot": null_slot}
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
    params = {"eps": eps, "activation": _gate(activation)}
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


def _arguments(signature: inspect.Signature, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    bound = signature.bind(*positional, **keywords)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name)
    return arguments


def _adapted(adapter: Callable[..., list[Plan]], function: Any, module: Any, arguments: dict[str, Any]) -> list[Plan]:
    taken = _signature(adapter).parameters
    for name in arguments.keys() - taken.keys() - HARMLESS_ARGUMENTS:
        parameter = _signature(function).parameters.get(name)
        default, value = (False if parameter is None else parameter.default), arguments[name]
        is_default = value is None or (isinstance(value, (bool, int, float, str)) and value == default)
        _require(is_default, f"no op has its argument {name}")
    return adapter(**{name: value for name, value in {**arguments, "module": module}.items() if name in taken})


_signature = functools.cache(inspect.signature)


# Taking one call's picture -------------------------------------------------------------------------------------------


def host_copy(tensor: Tensor) -> Tensor:
    """Dense, and sharing nothing."""
    import torch

    if tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None):
        tensor = tensor.view(torch.uint8)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def write_atomically(path: Path, content: bytes) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.rename(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def _checksum(pool: Tensor, kept: Sequence[int]) -> str:
    """Of the bits of every other slot. A pool can take gigabytes, so it is summed where it lies, a piece at a time."""
    import torch

    bits = pool.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[pool.element_size()])
    scattered = torch.arange(1, bits[0].numel() + 1, device=pool.device) * 0x2545F4914F6CDD1D
    # An odd weight has an inverse modulo 2^64, so no change of a single element goes unseen.
    weights = ((scattered ^ (scattered >> 29)) | 1).view(bits.shape[1:])
    piece = max(1, CHECKSUM_ELEMENTS // weights.numel())
    sums = torch.cat(
        [(bits[first : first + piece] * weights).flatten(1).sum(1) for first in range(0, len(bits), piece)]
    )
    sums[list(kept)] = 0
    return hashlib.blake2b(repr(sums.tolist()).encode(), digest_size=16).hexdigest()


class Snapshot:
    """Made before the kernel runs, and completed after."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.params = {name: value for name, value in plan.params.items() if value is not None}
        self.live = {name: tensor for name, tensor in plan.inputs.items() if tensor is not None}
        self.strides = {f"inputs/{name}": tensor.stride() for name, tensor in self.live.items()}
        self.tensors = {f"inputs/{name}": host_copy(x) for name, x in self.live.items() if name not in plan.pools}
        self.pools: dict[str, dict[str, Any]] = {}
        for name, slots in plan.pools.items():
            pool = self.live[name]
            kept = self._renumber(slots, len(pool))
            self.tensors[f"inputs/{name}"] = host_copy(pool[kept])
            self.pools[name] = {"slots": kept, "before": _checksum(pool, kept)}

    def _renumber(self, slots: str, pool_size: int) -> list[int]:
        """In order of first use, so that runs which were given different slots still compare equal."""
        table = self.live[slots]
        indices, null_slot = table.flatten().tolist(), int(self.plan.params.get("null_slot") or 0)
        # An index that is out of range stays so, for `check` to report.
        kept = [slot for slot in dict.fromkeys([null_slot, *indices]) if 0 <= slot < pool_size] or [0]
        places = {slot: place for place, slot in enumerate(kept)}
        recorded = self.tensors[f"inputs/{slots}"].view(-1)
        recorded.copy_(recorded.new_tensor([places.get(slot, slot) for slot in indices]))
        self.params["null_slot"] = places.get(null_slot, null_slot)
        return kept

    def complete(self, result: Any, meta: Mapping[str, Any]) -> bytes:
        from safetensors.torch import save

        for name, tensor in self.plan.outputs(result).items():
            if tensor is None:
                raise Unsupported(f"it returns no {name}")
            self.tensors[f"outputs/{name}"] = host_copy(tensor)
            self.strides[f"outputs/{name}"] = tensor.stride()
        for name, pool in self.pools.items():
            self.tensors[f"outputs/{name}"] = host_copy(self.live[name][pool["slots"]])
            pool["after"] = _checksum(self.live[name], pool["slots"])
        fields = {"params": self.params, "meta": meta, "strides": self.strides, "pools": self.pools}
        return save(self.tensors, {"op": self.plan.op, **{key: json.dumps(value) for key, value in fields.items()}})


# Recording a process -------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Settings:
    folder: str
    ops: list[str]
    steps: tuple[int, int | None]
    max_bytes: int
    modules: list[str]
    workspace: str = ""  # A private folder for what the processes share.

    def wants(self, op: str) -> bool:
        return any(fnmatchcase(op, glob) for glob in self.ops) if self.ops else op not in OPS_ON_REQUEST

    @contextlib.contextmanager
    def tally(self) -> Iterator[dict[str, Any]]:
        """The counts of all processes. Workers are often killed, so nothing waits for their exit."""
        with open(Path(self.workspace, "tally.json"), "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            counts = json.load(file)
            yield counts
            file.seek(0)
            json.dump(counts, file)
            file.truncate()


class Clock:
    """Works out the step and layer of each call, in a program that does not announce them."""

    def __init__(self) -> None:
        self.step = 0
        self.layer: int | None = None
        self.marked: dict[str, int] = {}
        self._seen: set[Any] = set()
        self._weights: dict[str, dict[int, int]] = {}

    def tick(self, function: str, arguments: Mapping[str, Any], callers: Sequence[types.FrameType]) -> None:
        weight = next((arguments[name] for name in ("weight", "A_log") if arguments.get(name) is not None), None)
        address = weight.data_ptr() if hasattr(weight, "data_ptr") and weight is not None else None
        layer = self.marked.get("layer", self._named_layer(callers))
        if layer is not None:
            self._weights.clear()
        elif address is not None and (self._weights or self.layer is None):
            known = self._weights.setdefault(function, {})
            layer = known.setdefault(address, len(known))
        else:
            layer = self.layer
        # A step is over when the layers start again, or when one line makes the same call for the same layer.
        call = (function, layer, address, *((frame.f_code, frame.f_lasti) for frame in callers))
        if call in self._seen or (layer is not None and self.layer is not None and layer < self.layer):
            self.step += 1
            self._seen.clear()
        self._seen.add(call)
        self.step, self.layer = self.marked.get("step", self.step), layer

    @staticmethod
    def _named_layer(callers: Sequence[types.FrameType]) -> int | None:
        """The layers of vLLM, transformers and flash-linear-attention all know their index by this name."""
        for frame in callers:
            if frame.f_code.co_varnames[:1] == ("self",):
                index = getattr(frame.f_locals.get("self"), "__dict__", {}).get("layer_idx")
                if isinstance(index, int):
                    return index
        return None


def _callers() -> list[types.FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_filename != __file__:
            frames.append(frame)
        frame = frame.f_back
    return frames


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.clock = Clock()
        self.is_over = False
        self._calls = 0
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self._rank: int | None = None
        self._lock = threading.RLock()
        self._is_busy = False

    def call(self, function: Any, plan: Callable[[dict[str, Any]], list[Plan]], positional: Any, keywords: Any) -> Any:
        name = getattr(function, "__name__", type(function).__name__)
        snapshots: list[Snapshot] = []
        moment: dict[str, Any] = {}
        with self._guard(name) as is_outermost:
            if is_outermost:
                snapshots = self._before(name, _arguments(_signature(function), positional, keywords), plan)
            moment = {"step": self.clock.step, "layer": self.clock.layer}
        result = function(*positional, **keywords)
        for snapshot in snapshots:
            with self._guard(name):
                self._write(snapshot, result, {"source": f"{function.__module__}.{name}", **moment})
        return result

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[bool]:
        """Nothing that goes wrong in recording reaches the program, and no call made for it is recorded."""
        import torch

        with self._lock, torch.no_grad():
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield not was_busy
            except OSError as error:
                self._end(f"cannot write to {self.settings.folder}: {error.strerror or error}")
            except Exception as error:
                cause = str(error) if isinstance(error, Unsupported) else f"{error!r:.200}"
                self._skip(f"{name}: {cause}")
            finally:
                self._is_busy = was_busy

    def _before(self, name: str, arguments: dict[str, Any], plan: Callable[[Any], list[Plan]]) -> list[Snapshot]:
        import torch

        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            self._skip("made during graph capture. Replays are not seen either, so run the server eagerly")
            return []
        callers = _callers()
        if any(frame.f_code.co_name in WARM_UP_FUNCTIONS for frame in callers):
            self._skip("made on dummy data while the server warmed up")
            return []
        self.clock.tick(name, arguments, callers)
        first, end = self.settings.steps
        if self.clock.step < first or (end is not None and self.clock.step >= end):
            return []
        return [Snapshot(each) for each in plan(arguments) if self.settings.wants(each.op)]

    def _claim_rank(self) -> int:
        """That of torch.distributed or torchrun; if another process has it, the next that is free."""
        import torch

        is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        given = os.environ.get("RANK", "")
        rank = torch.distributed.get_rank() if is_grouped else int(given) if given.isdecimal() else 0
        with self.settings.tally() as tally:
            while rank in tally["ranks"]:
                rank += 1
            tally["ranks"].append(rank)
        return rank

    def _write(self, snapshot: Snapshot, result: Any, meta: dict[str, Any]) -> None:
        import torch

        if self.is_over:
            return
        if self._rank is None:
            self._rank = self._claim_rank()
        device = next((tensor.device for tensor in snapshot.live.values() if tensor.is_cuda), None)
        meta |= {"rank": self._rank, "call": self._calls, "torch": torch.__version__}
        meta["device"] = "cpu" if device is None else torch.cuda.get_device_name(device)
        meta["version"] = getattr(sys.modules.get(meta["source"].partition(".")[0]), "__version__", None)
        content = snapshot.complete(result, {key: value for key, value in meta.items() if value is not None})
        disk = shutil.disk_usage(self.settings.folder)
        with self.settings.tally() as tally:
            end = tally["ended"]
            if tally["bytes"] + len(content) > self.settings.max_bytes:
                end = f"the next call would pass --max-bytes {self.settings.max_bytes}"
            elif disk.free - len(content) < min(SPARE_BYTES, disk.total // 20):
                end = f"the disk of {self.settings.folder} is nearly full"
            elif not end:
                tally["bytes"] += len(content)
        if end:
            return self._end(end)
        layer = f"-layer{meta['layer']:02}" if meta["layer"] is not None else ""
        op = re.sub(r"\W", "_", snapshot.plan.op)
        name = f"step{meta['step']:05}-call{self._calls:06}{layer}-rank{self._rank}-{op}.safetensors"
        write_atomically(Path(self.settings.folder, name), content)
        self._calls += 1

    def _skip(self, reason: str) -> None:
        with contextlib.suppress(OSError, ValueError), self.settings.tally() as tally:
            if reason not in tally["skipped"]:
                _say(f"skipping calls: {reason}")
            tally["skipped"][reason] = tally["skipped"].get(reason, 0) + 1

    def _end(self, reason: str) -> None:
        self.is_over = True
        is_news = True
        with contextlib.suppress(OSError, ValueError), self.settings.tally() as tally:
            is_news = not tally["ended"]
            tally["ended"] = tally["ended"] or reason
        if is_news:
            _say(f"the capture ends here, and the program goes on: {reason}")


def _recorded(function: Function, plan: Callable[[dict[str, Any]], list[Plan]]) -> Function:
    @functools.wraps(function)
    def wrapper(*positional: Any, **keywords: Any) -> Any:
        import torch

        # While torch.compile traces, tensors hold no data.
        if torch.compiler.is_compiling() or _process.recorder is None or _process.recorder.is_over:
            return function(*positional, **keywords)
        return _process.recorder.call(function, plan, positional, keywords)

    return cast(Function, wrapper)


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
                setattr(module, name, _recorded(function, functools.partial(_adapted, adapter, function, module)))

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
    if _process.recorder is None and SETTINGS_VARIABLE in os.environ:
        settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
        _process.recorder = Recorder(settings)
        sys.meta_path.insert(0, ImportHook(settings.modules))


# For a program's own functions ---------------------------------------------------------------------------------------


def capture(
    op: str,
    *,
    outputs: Sequence[str] = ("out",),
    names: Mapping[str, str | None] | None = None,
    params: Mapping[str, Any] | None = None,
) -> Callable[[Function], Function]:
    """Records each call of the decorated function as a call of `op`, when the program runs under the capture command.

    Tensor arguments are inputs, and scalar ones are parameters, by their own names; `names` renames some, or drops them
    with None. `params` are those that the function does not take. `outputs` names what it returns (a tensor, a tuple or
    a dict) or, if it returns None, the arguments that it writes. `state` and `conv_state` are pools.
    """

    def plan(given: dict[str, Any]) -> list[Plan]:
        import torch

        arguments = {(names or {}).get(name, name) or "": value for name, value in given.items()}
        arguments.pop("", None)
        inputs: dict[str, Tensor | None] = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        scalars = {name: value for name, value in arguments.items() if isinstance(value, (bool, int, float, str))}
        if "activation" in arguments:
            scalars["activation"] = _gate(arguments["activation"])
        slots = {"state": "slot", "conv_state": "conv_slot" if "conv_slot" in inputs else "slot"}
        pools = {pool: table for pool, table in slots.items() if pool in inputs and table in inputs}

        def results(result: Any) -> Mapping[str, Tensor | None]:
            if isinstance(result, (tuple, list)):
                return dict(zip(outputs, result, strict=False))
            if result is None or isinstance(result, Mapping):
                return result or {name: inputs.get(name) for name in outputs}
            return {outputs[0]: result}

        return [Plan(op, inputs, results, {**scalars, **(params or {})}, pools)]

    return lambda function: _recorded(function, plan)


def mark(**moment: int) -> None:
    """Sets the `step` or `layer` of the calls that follow, in a program where they cannot be worked out."""
    if _process.recorder is not None:
        _process.recorder.clock.marked.update(moment)


# The command ---------------------------------------------------------------------------------------------------------

# Python imports only the first sitecustomize on its path, so this one hands over to the next.
SITECUSTOMIZE = """\
import importlib.util, os, sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
this = sys.modules.pop("sitecustomize")
try:
    spec = importlib.util.spec_from_file_location("_radiance_capture", {path!r})
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.modules[spec.name].attach()
finally:
    if importlib.util.find_spec("sitecustomize"):
        import sitecustomize
    else:
        sys.modules["sitecustomize"] = this
"""


def _step_range(text: str) -> tuple[int, int | None]:
    if text.isdecimal():
        return int(text), int(text) + 1
    match = re.fullmatch(r"(\d*):(\d*)", text)
    if match is None or (match[2] and int(match[2]) <= int(match[1] or 0)):
        raise argparse.ArgumentTypeError(f"'{text}' is not A:B with A below B, A:, :B or one step")
    return int(match[1] or 0), int(match[2]) if match[2] else None


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+)([kmgt]?)b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of bytes, such as 500000, 800M or 20G")
    return int(int(match[1]) * 1000 ** " kmgt".index(match[2] or " "))


def _parse(argv: Sequence[str] | None) -> tuple[Settings, list[str]]:
    parser = argparse.ArgumentParser(prog="capture", description="Runs a command and records its kernel calls.")
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="DIR", help="a folder that has no captures yet")
    add(
        "--op", action="append", default=[], metavar="GLOB", help="record only these ops (default: all but skinny_gemm)"
    )
    add("--steps", type=_step_range, default=(0, None), metavar="A:B", help="record steps A to B - 1; the first is 0")
    add("--max-bytes", type=_byte_count, default=DEFAULT_MAX_BYTES, metavar="N", help="end there (default: 20G)")
    add(
        "--module", action="append", default=[], metavar="GLOB", help="also hook vLLM's function names in these modules"
    )
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give the command to run, after --")
    if shutil.which(command[0]) is None:
        parser.error(f"cannot run {command[0]}: there is no such program")
    folder = Path(options.output).absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"cannot write to {folder}: {error.strerror}")
    if any(folder.glob("*.safetensors")):
        parser.error(f"{folder} already has captures, and two runs in one folder cannot be told apart")
    return Settings(str(folder), options.op, options.steps, options.max_bytes, options.module), command


def _run(command: list[str], environment: Mapping[str, str]) -> int:
    child = subprocess.Popen(command, env=environment, close_fds=False)

    def forward(number: int, _: Any) -> None:
        # A terminal has sent its Ctrl-C to the child too, and a second one would cut a clean shutdown short.
        with contextlib.suppress(OSError):
            if number == signal.SIGINT and os.tcgetpgrp(0) == os.getpgrp():
                return
        child.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    status = child.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _summarise(settings: Settings) -> None:
    sizes = [file.stat().st_size for file in Path(settings.folder).glob("*.safetensors")]
    _say(f"recorded {len(sizes)} calls ({sum(sizes) / 1e6:.1f} MB) in {settings.folder}")
    with contextlib.suppress(OSError, ValueError), settings.tally() as tally:
        for reason, count in tally["skipped"].items():
            _say(f"skipped {count} calls: {reason}")
        if tally["ended"]:
            _say(f"ended early: {tally['ended']}")
        elif not sizes and not tally["skipped"]:
            _say("no hooked function ran within --op and --steps. For kernels outside vllm and fla, see --module")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the command's exit code."""
    settings, command = _parse(argv)
    with tempfile.TemporaryDirectory(prefix="radiance-capture-") as workspace:
        settings.workspace = workspace
        Path(workspace, "tally.json").write_text(json.dumps({"bytes": 0, "ranks": [], "skipped": {}, "ended": ""}))
        Path(workspace, "sitecustomize.py").write_text(SITECUSTOMIZE.format(path=os.path.abspath(__file__)))
        path = os.pathsep.join(filter(None, [workspace, os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, SETTINGS_VARIABLE: json.dumps(dataclasses.asdict(settings))}
        status = _run(command, {**os.environ, **variables})
        _summarise(settings)
    return status


if __name__ == "__main__":
    sys.exit(main())
