"""Calls of the ops that work row by row, and of the plain linear layers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = dict[str, Tensor]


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
