"""flash-linear-attention (`fla-core`). Its states are [K, V], the transpose of ours."""

from __future__ import annotations

import torch

from ..call import Call
from ..capture.bindings import fla as bound
from ..declare import kernel
from .upstream import Upstream, batch, with_pad_rows

_chunked = Upstream(*bound.chunked.places)
_recurrent = Upstream(*bound.recurrent.places)
_cumsum = Upstream("fla.ops.utils:chunk_local_cumsum")
_solve_tril = Upstream("fla.ops.utils:solve_tril")
_l2norm = Upstream("fla.modules.norm.l2norm:l2norm", "fla.modules.l2norm:l2norm")
_gated_norm = Upstream(*bound.rms_norm_gated.places)


def _live(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """This library has no pad rows."""
    return batch(tensor[: int(call.cu_seqlens[-1])])


def _delta_rule(function: Upstream, call: Call) -> dict[str, torch.Tensor]:
    out, final_state = function(
        **{name: _live(call, getattr(call, name)) for name in ("q", "k", "v", "g", "beta")},
        scale=call.scale,
        initial_state=None if call.initial_state is None else call.initial_state.mT,
        output_final_state=True,
        cu_seqlens=call.cu_seqlens.long(),
    )
    return {"out": with_pad_rows(out[0], call.out), "final_state": final_state.mT}


@kernel("gdn_prefill", name="fla.chunk_gated_delta_rule")
def chunked(call: Call) -> dict[str, torch.Tensor]:
    return _delta_rule(_chunked, call)


@kernel("gdn_prefill", name="fla.fused_recurrent_gated_delta_rule")
def recurrent(call: Call) -> dict[str, torch.Tensor]:
    return _delta_rule(_recurrent, call)


@kernel("gdn_cumsum", name="fla.chunk_local_cumsum")
def cumsum(call: Call) -> torch.Tensor:
    return with_pad_rows(_cumsum(_live(call, call.g), chunk_size=64, cu_seqlens=call.cu_seqlens.long())[0], call.out)


@kernel("gdn_solve_tril", name="fla.solve_tril")
def solve_tril(call: Call) -> torch.Tensor:
    inverse = _solve_tril(_live(call, call.A), cu_seqlens=call.cu_seqlens.long(), output_dtype=call.out.dtype)
    return with_pad_rows(inverse[0], call.out)


@kernel("l2norm", name="fla.l2norm")
def l2norm(call: Call) -> torch.Tensor:
    return _l2norm(call.x, call.eps)


@kernel("gated_rmsnorm", name="fla.rms_norm_gated")
def gated_norm(call: Call) -> torch.Tensor:
    return _gated_norm(call.x, call.z, call.weight, None, activation=call.activation, eps=call.eps)
