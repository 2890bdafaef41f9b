"""Whatever transformers' attention interface gives a model: eager, SDPA, FlashAttention or a kernel of the user's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan
from ..watcher import hooked, is_hooked
from . import layer_plans as plans
from .binding import binds, require
from .dense_attention import attention, visible_keys
from .transformers import HARMLESS, MODELS, names_in

# All that eager attention refers to, with a softcap and sinks. Each model has its own, and some add to it.
EAGER_NAMES = {
    *("repeat_kv", "num_key_value_groups", "torch", "nn", "functional", "F", "matmul", "transpose", "softmax", "to"),
    *("float32", "dtype", "type", "dropout", "training", "contiguous", "shape", "size", "tanh", "head_dim", "sinks"),
    *("reshape", "expand", "cat", "max", "values"),
}


@binds("paged_attention", f"{MODELS}:eager_attention_forward", harmless=HARMLESS)
def attend(
    function: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    attention_chunk_size: Any = None,
) -> list[Plan]:
    name, count, length = getattr(function, "__name__", ""), query.shape[2], key.shape[2]
    is_eager, is_sdpa = name == "eager_attention_forward", name == "sdpa_attention_forward"
    if is_eager and not names_in(function) <= EAGER_NAMES:
        return []
    require(not dropout, "it has dropout")
    require(cache is None and not attention_chunk_size, "it has a paged cache or chunks")
    require(attention_mask is None or isinstance(attention_mask, Tensor), "its mask is no tensor")
    if is_eager:
        softcap = softcap if "tanh" in names_in(function) else None
        s_aux = module.sinks if "sinks" in names_in(function) else None
    params, visible = {"scale": scaling, "softcap": softcap}, None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is not None and attention_mask.ndim == 4:
        visible = visible_keys(attention_mask)
    elif is_eager or is_sdpa:
        # Without a mask these have no window. SDPA's first query sees only the first key.
        require(attention_mask is None, "its mask has not four axes")
        params["causal"] = int(is_sdpa and is_causal and count > 1)
        key, value = (each[:, :, : count if params["causal"] else length] for each in (key, value))
    else:
        is_packed = attention_mask is None and position_ids is not None and bool((position_ids.diff() != 1).any())
        require(not is_packed and (is_causal or not sliding_window), "it has packed sequences or a two-sided window")
        params |= {"causal": int(is_causal), "window": sliding_window}
        if attention_mask is not None:
            # FlashAttention's mask says which tokens are padding.
            tokens = attention_mask.cpu().bool()
            require(
                tokens.shape == (len(key), length) and (is_causal or count == length), "its mask is of other tokens"
            )
            places = torch.arange(length, device="cpu")
            behind = places[-count:, None] - places
            near = ((behind >= 0) | (not is_causal)) & (behind < (sliding_window or length))
            visible = near & tokens[:, None] & tokens[:, -count:, None]
            del params["window"]
    return attention(query, key, value, visible, plans.first, params, s_aux)


def _signature(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> None:
    """How models call the interface."""


@functools.lru_cache(maxsize=64)
def _hooked(function: Any) -> Any:
    place = getattr(function, "__module__", None) or "", getattr(function, "__name__", type(function).__name__)

    # A server's function is given only the new keys, and has the others in a paged cache.
    if place[0].startswith(("vllm.", "sglang.")):
        return function

    def plan(arguments: dict[str, Any]) -> list[Plan]:
        return attend.plan_by_name(_signature, None, arguments | {"function": function})

    return hooked(function, plan, is_stage=False, original=_signature, place=place)


@binds("paged_attention", "transformers.modeling_utils:AttentionInterface.get_interface", kind="patch")
def interface(get_interface: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_interface)
    def get_hooked(*positional: Any, **keywords: Any) -> Any:
        function = get_interface(*positional, **keywords)
        return function if torch.compiler.is_compiling() or is_hooked(function) else _hooked(function)

    return get_hooked
