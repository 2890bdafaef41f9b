"""Calls of the chunked delta rule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import Tensors, Workload, normal, one_sequence, rounded

CHUNK = 64


def delta_inputs(tokens: int, key_heads: int, value_heads: int) -> Tensors:
    return {
        "q": F.normalize(torch.randn(tokens, key_heads, 128), dim=-1).bfloat16(),
        "k": F.normalize(torch.randn(tokens, key_heads, 128), dim=-1).bfloat16(),
        "v": normal(tokens, value_heads, 128),
        "g": -torch.rand(tokens, value_heads) * torch.logspace(-3, 0, value_heads),
        "cu_seqlens": one_sequence(tokens),
    }


def chunked(values: Tensor, heads: int) -> Tensor:
    """[tokens, some heads, size] as [chunks, heads, 64, size], padded with zeros."""
    values = F.pad(values.float(), (0, 0, 0, 0, 0, -len(values) % CHUNK))
    by_chunk = values.view(-1, CHUNK, *values.shape[1:]).transpose(1, 2)
    return by_chunk.repeat_interleave(heads // by_chunk.shape[1], dim=1)


def unchunked(values: Tensor, tokens: int) -> Tensor:
    return values.transpose(1, 2).flatten(0, 1)[:tokens]


def decays(summed: Tensor) -> Tensor:
    return (summed - summed.mT).clamp(max=0).exp().tril()


def read_out(q: Tensor, k: Tensor, v: Tensor, h: Tensor, summed: Tensor, narrow: bool) -> Tensor:
    scores = rounded(q @ k.mT * decays(summed), narrow)
    out: Tensor = (q @ h.mT * summed.exp() + scores @ v) * 128**-0.5
    return out


def summed_in_chunks(g: Tensor) -> Tensor:
    return unchunked(chunked(g[..., None], g.shape[1]).cumsum(2), len(g))[..., 0].contiguous()


def inverse_of(k: Tensor, summed: Tensor, beta: Tensor) -> Tensor:
    mixing = (beta * k) @ k.mT * decays(summed)
    identity = torch.eye(CHUNK).expand_as(mixing)
    inverse: Tensor = torch.linalg.solve_triangular(mixing, identity, upper=False, unitriangular=True)
    return inverse


def scan(t: Tensors, summed: Tensor, inverse: Tensor, narrow: bool) -> Tensors:
    q, k, v, beta = (chunked(x, summed.shape[1]) for x in (t["q"], t["k"], t["v"], t["beta"][..., None]))
    u = rounded(inverse @ rounded(beta * v, narrow), narrow)
    w = rounded(inverse @ rounded(beta * k * summed.exp(), narrow), narrow)
    state = t["initial_state"][0]
    out = torch.empty_like(v)
    for c, last in enumerate(summed[:, :, -1:]):
        snapshot = rounded(state, narrow)
        writes = u[c] - w[c] @ snapshot.mT
        out[c] = read_out(q[c], k[c], rounded(writes, narrow), snapshot, summed[c], narrow)
        state = state * last.exp() + rounded(writes * (last - summed[c]).exp(), narrow).mT @ k[c]
    return {"out": unchunked(out, len(t["v"])).bfloat16(), "final_state": state[None]}


def chunk_o(tokens: int, key_heads: int, value_heads: int) -> Workload:
    def inputs() -> Tensors:
        t = delta_inputs(tokens, key_heads, value_heads)
        t["g"] = summed_in_chunks(t["g"])
        return t | {"h": normal(-(-tokens // CHUNK), value_heads, 128, 128, scale=0.5)}

    def reference(t: Tensors, narrow: bool) -> Tensors:
        q, k, v, summed = (chunked(x, value_heads) for x in (t["q"], t["k"], t["v"], t["g"][..., None]))
        return {"out": unchunked(read_out(q, k, v, t["h"].float(), summed, narrow), tokens).bfloat16()}

    return Workload(f"{tokens} tokens, {value_heads} heads", "gdn_chunk_o", inputs, reference)


def prefill(tokens: int, key_heads: int, value_heads: int) -> Workload:
    def inputs() -> Tensors:
        return delta_inputs(tokens, key_heads, value_heads) | {
            "beta": torch.rand(tokens, value_heads),
            "initial_state": torch.randn(1, value_heads, 128, 128) * 0.25,
        }

    def reference(t: Tensors, narrow: bool) -> Tensors:
        k, g, beta = (chunked(x, value_heads) for x in (t["k"], t["g"][..., None], t["beta"][..., None]))
        summed = g.cumsum(2)
        return scan(t, summed, rounded(inverse_of(k, summed, beta), narrow), narrow)

    return Workload(f"{tokens} tokens, {value_heads} heads", "gdn_prefill", inputs, reference)


def kkt_solve(tokens: int, key_heads: int, value_heads: int) -> Workload:
    def inputs() -> Tensors:
        t = prefill(tokens, key_heads, value_heads).inputs()
        return {name: t[name] for name in ("k", "beta", "cu_seqlens")} | {"g": summed_in_chunks(t["g"])}

    def reference(t: Tensors, _: bool) -> Tensors:
        operands = (chunked(x, value_heads) for x in (t["k"], t["g"][..., None], t["beta"][..., None]))
        return {"out": unchunked(inverse_of(*operands), tokens).bfloat16()}

    return Workload(f"{tokens} tokens, {value_heads} heads", "gdn_kkt_solve", inputs, reference)


def chunk_scan(tokens: int, key_heads: int, value_heads: int) -> Workload:
    def inputs() -> Tensors:
        t = prefill(tokens, key_heads, value_heads).inputs()
        t["g"] = summed_in_chunks(t["g"])
        return t | {"A": kkt_solve(tokens, key_heads, value_heads).reference(t, True)["out"]}

    def reference(t: Tensors, narrow: bool) -> Tensors:
        summed = chunked(t["g"][..., None], value_heads).cummin(2).values  # Padding keeps the last token's.
        return scan(t, summed, chunked(t["A"], value_heads), narrow)

    return Workload(f"{tokens} tokens, {value_heads} heads", "gdn_chunk_scan", inputs, reference)
