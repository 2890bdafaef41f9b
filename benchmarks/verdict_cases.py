"""Calls to judge, each with the PyTorch check that a user would write for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = dict[str, Tensor]
CHUNK = 64


@dataclass
class Workload:
    shape: str
    op: str
    inputs: Callable[[], Tensors]
    # With narrow=True it rounds where real kernels do, which gives the recorded outputs.
    reference: Callable[[Tensors, bool], Tensors]
    dtypes: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(*shape) * scale).bfloat16()


def rounded(values: Tensor, narrow: bool) -> Tensor:
    return values.bfloat16().float() if narrow else values


def one_sequence(tokens: int) -> Tensor:
    return torch.tensor([0, tokens], dtype=torch.int32)


def conv(tokens: int, channels: int) -> Workload:
    def inputs() -> Tensors:
        return {
            "x": normal(tokens, channels),
            "weight": normal(channels, 4, scale=0.5),
            "conv_state": normal(2, channels, 3),
            "cu_seqlens": one_sequence(tokens),
            "slot": torch.tensor([1], dtype=torch.int32),
            "has_initial_state": torch.tensor([True]),
        }

    def reference(t: Tensors, narrow: bool) -> Tensors:
        z = torch.cat([t["conv_state"][1].T, t["x"]]).float()
        weight = t["weight"].float().T.contiguous()
        total = rounded(z[:tokens] * weight[0], narrow)
        for tap in range(1, 4):
            if narrow:
                total += rounded(z[tap : tap + tokens] * weight[tap], narrow)
            else:
                total.addcmul_(z[tap : tap + tokens], weight[tap])
        state = t["conv_state"].clone()
        state[1] = t["x"][-3:].T
        return {"out": F.silu(total).bfloat16(), "conv_state": state}

    return Workload(f"{tokens} x {channels}", "causal_conv1d_prefill", inputs, reference)


def gemm(m: int, n: int, k: int) -> Workload:
    return Workload(
        f"{m} x {n} x {k}",
        "skinny_gemm",
        lambda: {"x": normal(m, k), "weight": normal(n, k, scale=0.02)},
        lambda t, _: {"out": F.linear(t["x"].float(), t["weight"].float()).bfloat16()},
    )


def gated_norm(rows: int, channels: int) -> Workload:
    def reference(t: Tensors, _: bool) -> Tensors:
        x = t["x"].float()
        scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * t["weight"].float()
        return {"out": (scaled * F.silu(t["z"].float())).bfloat16()}

    return Workload(
        f"{rows} x {channels}",
        "gated_rmsnorm",
        lambda: {"x": normal(rows, channels), "z": normal(rows, channels), "weight": normal(channels)},
        reference,
    )


def rmsnorm(tokens: int, channels: int) -> Workload:
    return Workload(
        f"{tokens} x {channels}",
        "rmsnorm",
        lambda: {"x": normal(tokens, channels), "weight": normal(channels)},
        lambda t, _: {"out": F.rms_norm(t["x"].float(), (channels,), t["weight"].float(), 1e-6).bfloat16()},
    )


def act_and_mul(tokens: int, channels: int) -> Workload:
    return Workload(
        f"{tokens} x {channels}",
        "act_and_mul",
        lambda: {"gate": normal(tokens, channels), "up": normal(tokens, channels)},
        lambda t, _: {"out": (F.silu(t["gate"].float()) * t["up"].float()).bfloat16()},
    )


def rope(tokens: int, heads: int) -> Workload:
    def inputs() -> Tensors:
        angles = torch.arange(tokens)[:, None] * torch.logspace(0, -5, 64)
        table = torch.cat([angles.cos(), angles.sin()], 1)
        return {"q": normal(tokens, heads, 128), "positions": torch.arange(tokens), "cos_sin": table}

    def reference(t: Tensors, _: bool) -> Tensors:
        cos, sin = t["cos_sin"][t["positions"], None].chunk(2, -1)
        a, b = t["q"].float().chunk(2, -1)
        return {"q": torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()}

    return Workload(f"{tokens} tokens, {heads} heads", "rope", inputs, reference)


def qk_norm_rope(tokens: int, heads: int) -> Workload:
    plain = rope(tokens, heads)

    def reference(t: Tensors, narrow: bool) -> Tensors:
        normed = F.rms_norm(t["q"].float(), (128,), t["q_weight"].float(), 1e-6)
        return plain.reference(t | {"q": rounded(normed, narrow)}, narrow)

    return Workload(plain.shape, "qk_norm_rope", lambda: plain.inputs() | {"q_weight": normal(128)}, reference)


def embedding(tokens: int, vocabulary: int, channels: int) -> Workload:
    return Workload(
        f"{tokens} of {vocabulary} x {channels}",
        "embedding",
        lambda: {"ids": torch.randint(vocabulary, (tokens,)), "weight": normal(vocabulary, channels)},
        lambda t, _: {"out": F.embedding(t["ids"], t["weight"])},
    )


def fp8_groups(tokens: int, channels: int) -> Workload:
    def reference(t: Tensors, _: bool) -> Tensors:
        x = t["x"].float().view(tokens, -1, 128)
        scale = x.abs().amax(2, keepdim=True) / 448
        return {"codes": (x / scale).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), "scale": scale[..., 0]}

    shape = f"{tokens} x {channels}, FP8 by 128"
    return Workload(
        shape, "quantize", lambda: {"x": normal(tokens, channels)}, reference, {"codes": "e4m3fn"}, {"group": "128"}
    )


def quantized(op: str, plain: Workload | None, tokens: int, channels: int) -> Workload:
    """int8 by token, of an input or of another op's result."""

    def reference(t: Tensors, narrow: bool) -> Tensors:
        x = (plain.reference(t, narrow)["out"] if plain else t["x"]).float()
        scale = x.abs().amax(1, keepdim=True) / 127
        return {"codes": (x / scale).round().to(torch.int8), "scale": scale}

    inputs = plain.inputs if plain else lambda: {"x": normal(tokens, channels)}
    return Workload(f"{tokens} x {channels}", op, inputs, reference)


def moe_route(tokens: int, experts: int) -> Workload:
    def reference(t: Tensors, _: bool) -> Tensors:
        weights, ids = t["logits"].float().softmax(1).topk(8)
        return {"ids": ids.int(), "weights": weights / weights.sum(1, keepdim=True)}

    return Workload(f"{tokens} x {experts}", "moe_route", lambda: {"logits": normal(tokens, experts)}, reference)


def argmax(tokens: int, vocabulary: int) -> Workload:
    return Workload(
        f"{tokens} x {vocabulary}",
        "argmax",
        lambda: {"logits": normal(tokens, vocabulary)},
        lambda t, _: {"index": t["logits"].float().argmax(1)},
    )


def top_k_top_p(tokens: int, vocabulary: int) -> Workload:
    def inputs() -> Tensors:
        limits = {"k": torch.full((tokens,), 20, dtype=torch.int32), "p": torch.full((tokens,), 0.95)}
        return {"logits": 3 * torch.randn(tokens, vocabulary)} | limits

    def reference(t: Tensors, _: bool) -> Tensors:
        rising, order = t["logits"].sort(1)
        rising.masked_fill_(rising < rising.gather(1, vocabulary - t["k"].long()[:, None]), -torch.inf)
        rising.masked_fill_(rising.softmax(1).cumsum(1) <= 1 - t["p"][:, None], -torch.inf)
        return {"logits": torch.empty_like(rising).scatter_(1, order, rising)}

    return Workload(f"{tokens} x {vocabulary}", "top_k_top_p", inputs, reference)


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


def nvfp4(m: int, k: int) -> Workload:
    def codes(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8)

    def inputs() -> Tensors:
        return {
            "a": codes(0, 256, 1, m, k // 2),
            "b": codes(0, 256, 1, k // 2),
            "sfa": codes(0x20, 0x40, 1, m * k // 16),
            "sfb": codes(0x20, 0x40, 1, 128 * k // 16),
        }

    def decoded(packed: Tensor, blocked: Tensor) -> Tensor:
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = torch.cat([values, -values])
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
        tiles = blocked.view(torch.float8_e4m3fn).float().view(-1, k // 64, 32, 4, 4)
        scales = tiles.permute(0, 3, 2, 1, 4).reshape(-1, k // 16, 1)[: len(packed)]
        return F.embedding(packed.int(), pairs).view(len(packed), -1, 16).mul_(scales).flatten(1)

    def reference(t: Tensors, _: bool) -> Tensors:
        return {"out": (decoded(t["a"][0], t["sfa"]) @ decoded(t["b"], t["sfb"])[0]).half()[None]}

    dtypes = {"a": "e2m1x2", "b": "e2m1x2", "sfa": "e4m3fn", "sfb": "e4m3fn"}
    return Workload(f"{m} x {k}", "nvfp4_gemv", inputs, reference, dtypes)


# Qwen3.5-27B at TP2, and the largest GEMV of the GPU MODE task.
SERVING = [
    conv(3296, 5120),
    gemm(12, 5120, 5120),
    gated_norm(3296 * 24, 128),
    rmsnorm(3296, 5120),
    act_and_mul(3296, 8704),
    rope(3296, 32),
    qk_norm_rope(3296, 32),
    embedding(3296, 32000, 5120),
    quantized("quantize", None, 3296, 5120),
    fp8_groups(3296, 5120),
    quantized("rmsnorm_quant", rmsnorm(3296, 5120), 3296, 5120),
    quantized("act_and_mul_quant", act_and_mul(3296, 8704), 3296, 8704),
    moe_route(3296, 256),
    argmax(32, 248320),
    top_k_top_p(32, 248320),
    chunk_o(3296, 8, 24),
    kkt_solve(3296, 8, 24),
    chunk_scan(3296, 8, 24),
    prefill(3000, 8, 24),
    nvfp4(7168, 16384),
]
SMALLER = [
    conv(777, 8192),
    gemm(40, 3000, 7168),
    gated_norm(9000, 1000),
    chunk_o(1500, 16, 32),
    prefill(1100, 16, 16),
    nvfp4(4096, 7168),
]
# Nothing was tuned to these.
UNTUNED = [
    conv(6000, 3072),
    gemm(3, 9216, 2560),
    gated_norm(30000, 256),
    chunk_o(5200, 4, 16),
    prefill(700, 16, 48),
    nvfp4(14336, 4096),
]
