"""Describes attention over dense keys and a mask as paged attention."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan, Unsupported
from .binding import require
from .layer_plans import autocast, integers, multiples

# Additive masks hide a key with this or less.
HIDDEN = -1e4


def visible_keys(mask: Tensor) -> Tensor:
    """[batch, queries, keys], from a boolean or additive mask that broadcasts over [batch, heads, queries, keys]."""
    mask = mask.cpu()[(None,) * (4 - mask.ndim)]
    if mask.is_floating_point():
        require(((mask == 0) | (mask <= HIDDEN)).all(), "its mask holds a bias")
        mask = mask == 0
    require((mask == mask[:, :1]).all(), "its heads have masks of their own")
    return mask[:, 0].bool()


def _causal(queries: int, keys: int, window: int) -> Tensor:
    everything = torch.ones(queries, keys, dtype=torch.bool, device="cpu")
    return everything.tril(keys - queries).triu(keys - queries - window + 1)


def _sequences(visible: Tensor) -> tuple[Tensor, Tensor, dict[str, int]]:
    """Which queries and keys of a padded batch count, and the parameters that give the mask among those."""
    queries, keys = visible.any(2), visible.any(1)
    if (visible == queries[:, :, None] & keys[:, None]).all():
        return queries, keys, {"causal": 0}
    # A query that sees no later key than the one before it is padding on the right.
    last = (visible * torch.arange(1, visible.shape[2] + 1, dtype=torch.int32, device="cpu")).amax(2)
    queries = last.diff(prepend=last.new_zeros(len(last), 1)) > 0
    window = int(visible.sum(2).max())
    for mask, rows, columns in zip(visible, queries, keys, strict=True):
        if not mask[rows][:, columns].equal(_causal(int(rows.sum()), int(columns.sum()), window)):
            raise Unsupported("its mask is not causal, sliding or padding")
    return queries, keys, {"causal": 1, "window": window if window < keys.sum(1).max() else 0}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    out: Callable[[Any], Tensor],
    params: dict[str, Any],
    sinks: Tensor | None = None,
) -> list[Plan]:
    """Operands are [batch, heads, tokens, channels], and `out` gives [batch, tokens, heads, channels]."""
    if q.ndim != 4 or k.shape != v.shape or len(q) != len(k):
        return []
    q, k, v = (autocast(each).transpose(1, 2) for each in (q, k, v))
    batch, count, length = len(q), q.shape[1], k.shape[1]
    live: Any = slice(None)
    if visible is None:
        counts, lengths, table = [count] * batch, [length] * batch, multiples(batch)[:, None]
    else:
        # Each key is a page, so that the table can leave any of them out.
        queries, keys, masking = _sequences(visible[..., :length].expand(batch, count, length))
        counts, lengths, live, params = (
            queries.sum(1).tolist(),
            keys.sum(1).tolist(),
            queries.flatten(),
            params | masking,
        )
        table = (multiples(batch, length)[:, None] + (~keys).int().argsort(dim=1, stable=True)).int()
        k, v = (each.flatten(0, 1)[:, None] for each in (k, v))
    inputs = {"q": q.flatten(0, 1)[live], "k_cache": k, "v_cache": v, "sinks": None if sinks is None else sinks.float()}
    inputs |= {"cu_seqlens": integers([0, *accumulate(counts)]), "kv_lengths": integers(lengths), "block_table": table}
    return [Plan("paged_attention", inputs, lambda result: {"out": out(result).flatten(0, 1)[live]}, params)]
