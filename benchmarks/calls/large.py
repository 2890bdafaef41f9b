"""Calls of attention, the quantised GEMMs and the experts, each with the f32 reference that a user would write."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import Tensors, Workload, normal, one_sequence

PAGE = 16


def fp8(*shape: int) -> Tensor:
    return (torch.randn(*shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def attention(queries: int, keys: int, heads: int, kv_heads: int, size: int, *, fused: bool = False) -> Workload:
    def inputs() -> Tensors:
        return {
            "q": normal(queries, heads, size),
            "k_cache": normal(keys // PAGE, PAGE, kv_heads, size),
            "v_cache": normal(keys // PAGE, PAGE, kv_heads, size),
            "cu_seqlens": one_sequence(queries),
            "kv_lengths": torch.tensor([keys], dtype=torch.int32),
            "block_table": torch.randperm(keys // PAGE, dtype=torch.int32)[None],
        }

    def reference(t: Tensors, _: bool) -> Tensors:
        q = t["q"].float().transpose(0, 1)
        k, v = (t[name][t["block_table"][0]].flatten(0, 1).float().transpose(0, 1) for name in ("k_cache", "v_cache"))
        if fused:
            out = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)[0]
        else:
            k, v = (rows.repeat_interleave(heads // kv_heads, 0) for rows in (k, v))
            hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
            out = (q * size**-0.5 @ k.mT).masked_fill_(hidden, -torch.inf).softmax(-1) @ v
        return {"out": out.transpose(0, 1).bfloat16()}

    shape = f"{queries} x {keys} keys, {heads} heads" + (", beside SDPA" if fused else "")
    return Workload(shape, "paged_attention", inputs, reference)


def cache_write(tokens: int, kv_heads: int, size: int) -> Workload:
    def inputs() -> Tensors:
        blocks = torch.randperm(tokens // PAGE * 2)[: tokens // PAGE]
        t = {"slot": (blocks[:, None] * PAGE + torch.arange(PAGE)).flatten()}
        for name in "kv":
            t[name] = normal(tokens, kv_heads, size)
            t[f"{name}_cache"] = normal(2 * len(blocks), PAGE, kv_heads, size)
        return t

    def reference(t: Tensors, _: bool) -> Tensors:
        place = (t["slot"] // PAGE, t["slot"] % PAGE)
        return {f"{name}_cache": t[f"{name}_cache"].index_put(place, t[name]) for name in "kv"}

    return Workload(f"{tokens} tokens, {kv_heads} heads", "kv_cache_write", inputs, reference)


def merge(tokens: int, heads: int, size: int) -> Workload:
    def reference(t: Tensors, _: bool) -> Tensors:
        weights = t["lses"].softmax(0).mT[..., None]
        return {"out": (weights * t["outs"].float()).sum(0).bfloat16(), "lse": t["lses"].logsumexp(0)}

    return Workload(
        f"{tokens} tokens, {heads} heads",
        "merge_attention_states",
        lambda: {"outs": normal(2, tokens, heads, size), "lses": torch.randn(2, heads, tokens)},
        reference,
    )


def block_gemm(m: int, n: int, k: int) -> Workload:
    def inputs() -> Tensors:
        scales = {"a_scale": torch.rand(m, k // 128) / 64, "b_scale": torch.rand(n // 128, k // 128) / 2048}
        return {"a": fp8(m, k), "b": fp8(n, k)} | scales

    def decoded(codes: Tensor, scales: Tensor) -> Tensor:
        blocks = codes.view(torch.float8_e4m3fn).float().view(len(scales), -1, k // 128, 128)
        return blocks.mul_(scales[:, None, :, None]).view(codes.shape)

    def reference(t: Tensors, _: bool) -> Tensors:
        return {"out": F.linear(decoded(t["a"], t["a_scale"]), decoded(t["b"], t["b_scale"])).bfloat16()}

    return Workload(f"{m} x {n} x {k}", "scaled_gemm", inputs, reference, {"a": "e4m3fn", "b": "e4m3fn"})


def int4_gemm(m: int, n: int, k: int) -> Workload:
    def inputs() -> Tensors:
        codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8)
        return {"x": normal(m, k), "codes": codes, "scale": normal(n, k // 128, scale=0.005).abs()}

    def reference(t: Tensors, _: bool) -> Tensors:
        codes = torch.stack([t["codes"] & 15, t["codes"] >> 4], -1).view(n, -1, 128).float()
        weights = codes.sub_(8).mul_(t["scale"].float()[..., None]).view(n, k)
        return {"out": F.linear(t["x"].float(), weights).bfloat16()}

    return Workload(f"{m} x {n} x {k}", "int4_gemm", inputs, reference, {"codes": "u4x2"})


def experts(
    tokens: int,
    count: int,
    hidden: int,
    width: int,
    matrix: Callable[[Tensors, str, int], Tensor] | None = None,
) -> Workload:
    """vLLM's and SGLang's references take all weights in one format. `matrix` makes one expert's f32 when it is due."""

    def inputs() -> Tensors:
        weights, ids = torch.randn(tokens, count).softmax(-1).topk(8)
        return {
            "x": normal(tokens, hidden),
            "ids": ids.int(),
            "weights": weights,
            "w13": normal(count, 2 * width, hidden, scale=0.02),
            "w2": normal(count, hidden, width, scale=0.02),
        }

    def reference(t: Tensors, _: bool) -> Tensors:
        out = torch.zeros(tokens, hidden)
        whole = {} if matrix else {name: t[name].float() for name in ("w13", "w2")}
        for expert in range(count):
            w13, w2 = (matrix(t, name, expert) if matrix else whole[name][expert] for name in ("w13", "w2"))
            token, choice = torch.where(t["ids"] == expert)
            gate, up = F.linear(t["x"][token].float(), w13).chunk(2, -1)
            terms = F.linear(F.silu(gate) * up, w2)
            out.index_add_(0, token, terms * t["weights"][token, choice, None])
        return {"out": out.bfloat16()}

    return Workload(f"{tokens} tokens, {count} experts", "moe_experts", inputs, reference)


# Qwen3.5-27B at TP2, and the experts of Qwen3.5-35B-A3B on one of eight ranks.
LARGE_OPS = [
    attention(2048, 2048, 12, 2, 256),
    attention(1, 32768, 12, 2, 256),
    cache_write(3296, 2, 256),
    merge(3296, 12, 256),
    block_gemm(12, 5120, 5120),
    block_gemm(256, 5120, 5120),
    int4_gemm(12, 5120, 5120),
    experts(64, 32, 2048, 512),
]
# Quicker than what upstream's tests do.
STRONGER_PEERS = [
    attention(2048, 2048, 12, 2, 256, fused=True),
    replace(
        experts(64, 32, 2048, 512, lambda t, name, expert: t[name][expert].float()),
        shape="64 tokens, 32 experts, cast one by one",
    ),
]
