"""Compares tensors in memory, or files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import _native
from .program import report_of
from .report import Report


def _tensors(side: Any) -> dict[str, _native.HostTensor]:
    import torch

    from .tracing.trace import native

    if isinstance(side, (tuple, list)) and all(hasattr(member, "shape") for member in side):
        side = dict(enumerate(side))
    tensors = {}
    for key, member in (side if isinstance(side, Mapping) else {"": side}).items():
        if not hasattr(member, "__array__"):
            raise TypeError(f"compare takes two paths, or tensors and arrays; not a {type(member).__name__}")
        # An array may be read-only or run backwards, which torch does not take.
        tensors[str(key)] = native(member if torch.is_tensor(member) else torch.as_tensor(member.copy()))
    return tensors


def compare(a: Any, b: Any, *, max_ulp: int | None = None) -> Report:
    """Compares as `radiance-diff compare` does: bit for bit, or to within `max_ulp`.

    Each side is a tensor on any device, a NumPy array, or a dict, tuple or list of them. Or both are paths.
    """
    if max_ulp is not None and max_ulp < 0:
        raise _native.InputError(f"max_ulp must not be negative, but is {max_ulp}")
    if isinstance(a, (str, os.PathLike)) and isinstance(b, (str, os.PathLike)):
        return report_of("compare", [] if max_ulp is None else [f"--max-ulp={max_ulp}"], [a, b])
    return Report(_native.compare(_tensors(a), _tensors(b), max_ulp))
