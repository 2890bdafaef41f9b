"""Right kernels in plain torch, as a user would write them. Some loop on the host."""

import itertools

import torch
from torch.nn import functional

import radiance_oracle as ro


@ro.kernel("l2norm")
def l2norm(call):
    x = call.x.float()
    return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps)).to(call.x.dtype)


def normalized(call):
    x = call.x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + call.eps) * call.weight.float()


@ro.kernel("gated_rmsnorm")
def gated_rmsnorm(call):
    gate = functional.silu if call.activation == "silu" else torch.sigmoid
    call.out.copy_(normalized(call) * gate(call.z.float()))


def gates(call):
    return -call.A_log.exp() * functional.softplus(call.a.float() + call.dt_bias.float()), call.b.float().sigmoid()


@ro.kernel("gdn_gating")
def gating(call):
    g, beta = gates(call)
    return {"g": g, "beta": beta.to(call.beta.dtype)}


def spans(call):
    bounds = range(len(call.slot) + 1) if call.cu_seqlens is None else call.cu_seqlens.tolist()
    return [(n, slice(*ends)) for n, ends in enumerate(itertools.pairwise(bounds))]


@ro.kernel("causal_conv1d_prefill")
def conv_prefill(call):
    history = call.weight.shape[1] - 1
    for n, rows in spans(call):
        if rows.start == rows.stop or call.slot[n] == call.null_slot:
            continue
        state = call.conv_state[call.slot[n], :, :history]
        z = torch.cat([state if call.has_initial_state[n] else torch.zeros_like(state), call.x[rows].T], 1)
        sums = (z.float().unfold(1, history + 1, 1) * call.weight.float()[:, None]).sum(-1).T
        if call.bias is not None:
            sums = sums + call.bias.float()
        call.out[rows] = functional.silu(sums) if call.activation == "silu" else sums
        state.copy_(z[:, -history:])


def delta_step(state, q, k, v, g, beta):
    """Updates the f32 state in place, and returns what q reads."""
    q, k = (tensor.float().repeat_interleave(len(v) // len(tensor), 0)[:, None] for tensor in (q, k))
    state *= g.exp()[:, None, None]
    state += (beta.float()[:, None] * (v.float() - (state * k).sum(-1)))[..., None] * k
    return (state * q).sum(-1)


@ro.kernel("gdn_decode")
def decode(call):
    g, beta = gates(call)
    q, k = call.q.float(), call.k.float()
    if call.l2norm:
        q, k = (tensor * torch.rsqrt(tensor.square().sum(-1, keepdim=True) + 1e-6) for tensor in (q, k))
    slots = call.slot.reshape(len(call.slot), -1)
    for n, rows in spans(call):
        accepted = 1 if call.num_accepted is None else call.num_accepted[n]
        if accepted == 0 or rows.start == rows.stop or (source := slots[n, accepted - 1]) == call.null_slot:
            continue
        state = call.state[source].to(torch.float32, copy=True)
        for slot, t in zip(slots[n], range(rows.start, rows.stop), strict=False):
            call.out[t] = delta_step(state, q[t] * call.scale, k[t], call.v[t], g[t], beta[t])
            if slot != call.null_slot:
                call.state[slot] = state


@ro.kernel("gdn_prefill")
def prefill(call):
    states = torch.zeros_like(call.final_state) if call.initial_state is None else call.initial_state.clone()
    for n, rows in spans(call):
        for t in range(rows.start, rows.stop):
            call.out[t] = delta_step(
                states[n], call.q[t].float() * call.scale, call.k[t], call.v[t], call.g[t], call.beta[t]
            )
    return {"final_state": states}


@ro.kernel("nvfp4_gemv", scale_layout="linear")
def nvfp4_gemv(call):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=call.a.device)

    def decoded(packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
        return torch.cat([magnitudes, -magnitudes])[codes] * scales.float().repeat_interleave(16, -1)

    return (decoded(call.a, call.sfa) * decoded(call.b, call.sfb)[:, None]).sum(-1).to(call.out.dtype)


ALL = [l2norm, gated_rmsnorm, gating, conv_prefill, decode, prefill, nvfp4_gemv]
