"""flash-linear-attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..plan import Plan, Unsupported
from .binding import binds
from .gated_delta import l2norm, normalised, scan
from .layer_plans import first, gated_norm


def _delta_rule(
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
    if g is None or beta is None or beta.ndim != 3:
        raise Unsupported("g or beta is not one value per head")
    if use_qk_l2norm_in_kernel and hasattr(module, "l2norm_fwd"):
        q, k = (first(module.l2norm_fwd(tensor.contiguous())) for tensor in (q, k))
    elif use_qk_l2norm_in_kernel:
        q, k = map(normalised, (q, k))
    if use_gate_in_kernel and A_log is not None:
        g = -A_log.float().exp() * torch.nn.functional.softplus(g.float() + (0 if dt_bias is None else dt_bias.float()))
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid()
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return [scan(tokens, initial_state, cu_seqlens, scale, state_v_first or transpose_state_layout)]


_SCANS = "fla.ops.gated_delta_rule"
_HARMLESS = "output_final_state cu_seqlens_cpu chunk_indices disable_recompute"
chunked = binds("gdn_prefill", f"{_SCANS}.chunk:chunk_gated_delta_rule", harmless=_HARMLESS)(_delta_rule)
recurrent = binds("gdn_prefill", f"{_SCANS}.fused_recurrent:fused_recurrent_gated_delta_rule", harmless=_HARMLESS)(
    _delta_rule
)


@binds(
    "l2norm",
    "fla.modules.norm.l2norm:l2norm_fwd",
    "fla.modules.l2norm:l2norm_fwd",
    harmless="output_dtype",
    is_stage=True,
)
def l2norm_fwd(x: Tensor, eps: float) -> list[Plan]:
    return l2norm(x, eps)


@binds("gated_rmsnorm", "fla.modules.norm.fused_norm_gate:rms_norm_gated", "fla.modules.fused_norm_gate:rms_norm_gated")
def rms_norm_gated(x: Tensor, g: Tensor, weight: Tensor | None, activation: str, eps: float) -> list[Plan]:
    if weight is None:
        raise Unsupported("weight is absent")
    return gated_norm(x, g, weight, activation, eps)
