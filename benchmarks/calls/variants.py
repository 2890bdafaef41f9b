"""The same ops with the formats and options that other models are served with."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .large import PAGE, cache_write, experts, fp8
from .layers import Tensors, Workload, normal, rounded

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def from_fp8(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def from_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    values = torch.cat([E2M1, -E2M1])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    blocks = F.embedding(codes.int(), pairs).view(*scales.shape, 32)
    return blocks.mul_((scales.float() - 127).exp2()[..., None]).flatten(-2)


def mxfp4(*shape: int) -> tuple[Tensor, Tensor]:
    codes = torch.randint(0, 256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(118, 122, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def from_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    return from_fp8(codes).view(len(scales), 128, -1, 128).mul_(scales[:, None, :, None]).view(codes.shape)


def quantised_experts(tokens: int, count: int, hidden: int, width: int, *, is_fp8: bool) -> Workload:
    decoded = from_blocks if is_fp8 else from_mxfp4
    plain = experts(tokens, count, hidden, width, lambda t, name, e: decoded(t[name][e], t[f"{name}_scale"][e]))

    def inputs() -> Tensors:
        t = plain.inputs()
        for name in ("w13", "w2"):
            shape = t[name].shape
            blocks = count, shape[1] // 128, shape[2] // 128
            t[name], t[f"{name}_scale"] = (fp8(*shape), torch.rand(blocks) / 2048) if is_fp8 else mxfp4(*shape)
        return t

    formats = {"": "e4m3fn"} if is_fp8 else {"": "e2m1x2", "_scale": "e8m0"}
    dtypes = {name + part: dtype for name in ("w13", "w2") for part, dtype in formats.items()}
    return replace(plain, shape=f"{plain.shape}, {'FP8' if is_fp8 else 'MXFP4'}", inputs=inputs, dtypes=dtypes)


def batch_attention(
    name: str, sequences: int, queries: int, keys: int, *, is_fp8: bool = False, window: int = 0, softcap: int = 0
) -> Workload:
    """Llama 3 8B's heads, on one of two ranks."""
    heads, kv_heads, size = 16, 4, 128
    pages = sequences * keys // PAGE

    def inputs() -> Tensors:
        t = {
            "q": normal(sequences * queries, heads, size),
            "cu_seqlens": torch.arange(sequences + 1, dtype=torch.int32) * queries,
            "kv_lengths": torch.full((sequences,), keys, dtype=torch.int32),
            "block_table": torch.randperm(pages, dtype=torch.int32).view(sequences, -1),
        }
        for part in "kv":
            t[f"{part}_cache"] = (fp8 if is_fp8 else normal)(pages, PAGE, kv_heads, size)
            t |= {f"{part}_scale": torch.tensor([0.0173])} if is_fp8 else {}
        return t

    def rows(t: Tensors, part: str, table: Tensor) -> Tensor:
        pages = t[f"{part}_cache"][table].flatten(0, 1)
        values = from_fp8(pages) * t[f"{part}_scale"] if is_fp8 else pages.float()
        return values.transpose(0, 1).repeat_interleave(heads // kv_heads, 0)

    def reference(t: Tensors, _: bool) -> Tensors:
        hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        if window:
            hidden |= torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries - window)
        outs = []
        for q, table in zip(t["q"].split(queries), t["block_table"], strict=True):
            scores = q.float().transpose(0, 1) * size**-0.5 @ rows(t, "k", table).mT
            scores = (scores / softcap).tanh_().mul_(softcap) if softcap else scores
            outs.append((scores.masked_fill_(hidden, -torch.inf).softmax(-1) @ rows(t, "v", table)).transpose(0, 1))
        return {"out": torch.cat(outs).bfloat16()}

    dtypes = {"k_cache": "e4m3fn", "v_cache": "e4m3fn"} if is_fp8 else {}
    params = {"window": str(window), "softcap": str(softcap)}
    return Workload(
        f"{sequences} of {queries} x {keys} keys{name}", "paged_attention", inputs, reference, dtypes, params
    )


def fp8_cache_write(tokens: int, kv_heads: int, size: int) -> Workload:
    plain = cache_write(tokens, kv_heads, size)

    def inputs() -> Tensors:
        t = plain.inputs()
        for part in "kv":
            t |= {f"{part}_cache": to_fp8(t[f"{part}_cache"]), f"{part}_scale": torch.tensor([0.0173])}
        return t

    def reference(t: Tensors, narrow: bool) -> Tensors:
        return plain.reference(t | {part: to_fp8(t[part].float() / t[f"{part}_scale"]) for part in "kv"}, narrow)

    dtypes = {"k_cache": "e4m3fn", "v_cache": "e4m3fn"}
    return Workload(f"{plain.shape}, FP8", plain.op, inputs, reference, dtypes)


def mixed_gemm(m: int, n: int, k: int) -> Workload:
    def inputs() -> Tensors:
        return dict(zip(("b", "b_scale"), mxfp4(n, k), strict=True)) | {
            "a": fp8(m, k),
            "a_scale": torch.rand(m, 1) / 64,
        }

    def reference(t: Tensors, _: bool) -> Tensors:
        return {"out": F.linear(from_fp8(t["a"]) * t["a_scale"], from_mxfp4(t["b"], t["b_scale"])).bfloat16()}

    dtypes = {"a": "e4m3fn", "b": "e2m1x2", "b_scale": "e8m0"}
    return Workload(f"{m} x {n} x {k}, MXFP4 x FP8", "scaled_gemm", inputs, reference, dtypes)


def to_mxfp4(tokens: int, channels: int) -> Workload:
    def reference(t: Tensors, _: bool) -> Tensors:
        x = t["x"].float().view(tokens, -1, 32)
        exponents = x.abs().amax(2, keepdim=True).log2().floor() - 2
        sizes = x.abs() / exponents.exp2()
        # Ties go to the even code.
        codes = sum(
            (sizes > edge if i % 2 == 0 else sizes >= edge).byte() for i, edge in enumerate(E2M1[:-1] + E2M1.diff() / 2)
        )
        nibbles = ((x < 0).byte() << 3 | codes).flatten(1)
        return {"codes": nibbles[:, ::2] | nibbles[:, 1::2] << 4, "scale": (exponents[..., 0] + 127).byte()}

    def inputs() -> Tensors:
        return {"x": normal(tokens, channels)}

    dtypes, params = {"codes": "e2m1x2", "scale": "e8m0"}, {"group": "32", "scale_rule": "floor"}
    return Workload(f"{tokens} x {channels}, MXFP4", "quantize", inputs, reference, dtypes, params)


def residual_norm(tokens: int, channels: int) -> Workload:
    def inputs() -> Tensors:
        return {"x": normal(tokens, channels), "residual": normal(tokens, channels), "weight": normal(channels)}

    def reference(t: Tensors, narrow: bool) -> Tensors:
        h = t["x"].float() + t["residual"].float()
        out = rounded(F.rms_norm(h, (channels,), eps=1e-6), narrow) * t["weight"].float()
        return {"out": out.bfloat16(), "residual": h.bfloat16()}

    return Workload(f"{tokens} x {channels}, residual", "rmsnorm", inputs, reference)


def geglu(tokens: int, channels: int) -> Workload:
    return Workload(
        f"{tokens} x {channels}, GELU",
        "act_and_mul",
        lambda: {"gate": normal(tokens, channels), "up": normal(tokens, channels)},
        lambda t, _: {"out": (F.gelu(t["gate"].float(), approximate="tanh") * t["up"].float()).bfloat16()},
        params={"activation": "gelu_tanh"},
    )


VARIANTS = [
    residual_norm(4096, 4096),
    geglu(2048, 7168),
    to_mxfp4(4096, 4096),
    fp8_cache_write(4096, 8, 128),
    mixed_gemm(16, 8704, 5120),
    batch_attention("", 64, 1, 1024),
    batch_attention(", FP8 cache", 32, 1, 2048, is_fp8=True),
    batch_attention(", FP8 cache", 2, 1024, 1536, is_fp8=True),
    batch_attention(", window", 1, 2048, 2048, window=512),
    batch_attention(", softcap", 2, 1024, 1024, softcap=30),
    quantised_experts(32, 32, 2048, 768, is_fp8=True),
    quantised_experts(32, 32, 2048, 768, is_fp8=False),
    experts(1024, 32, 2048, 512),
]
