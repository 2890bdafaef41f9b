"""What the adapters of the norms, rope and quantisers share."""

from __future__ import annotations

from typing import Any

import torch

from ..call import Call

Outputs = dict[str, torch.Tensor]

HALVES = ("bf16", "f16")
SECTIONS = ("11,11,10", "16,24,24", "2,1,1")


def _dynamic(**settings: Any) -> dict[str, Any]:
    return {"static_scale": False, "scale_rule": "amax", "scale_dtype": "f32", "scale_layout": "linear", **settings}


def fp8(**settings: Any) -> dict[str, Any]:
    """What a kernel serves that finds f32 scales for e4m3fn codes."""
    return _dynamic(codes_dtype="e4m3fn", qmax=0, **settings)


INT8 = _dynamic(codes_dtype="i8")
MXFP4 = _dynamic(codes_dtype="e2m1x2", scale_dtype="e8m0", scale_rule="ceil", group=32)


def codes_and_scale(result: tuple[torch.Tensor, torch.Tensor]) -> Outputs:
    return {"codes": result[0], "scale": result[1]}


def sections(call: Call) -> list[int]:
    return [int(word) for word in call.sections.split(",")]


def heads_as_rows(heads: torch.Tensor) -> torch.Tensor:
    """A view if the heads of a token lie side by side, and else a copy."""
    return heads.flatten(1) if heads[0].is_contiguous() else heads.contiguous().flatten(1)


def rotated(call: Call, q: torch.Tensor, k: torch.Tensor) -> Outputs:
    return {"q": q.unflatten(1, call.q.shape[1:]), "k": k.unflatten(1, call.k.shape[1:])}
