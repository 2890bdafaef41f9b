"""`ro.assert_close`, beside running the same function in f32 on the same cores and calling torch's own."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from calls.layers import normal
from table import NOT_TUNED, Row, duration, heading, median_seconds
from torch import Tensor

import radiance_oracle as ro

Function = Callable[..., Tensor]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def eager_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


attention = partial(F.scaled_dot_product_attention, enable_gqa=True)
CALLS: list[tuple[str, Function, list[tuple[int, ...]]]] = [
    ("rms_norm", rms_norm, [(48, 128), (128,)]),
    ("rms_norm", rms_norm, [(2048, 4096), (4096,)]),
    ("layer_norm", lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine), [(2048, 4096), (4096,), (4096,)]),
    ("swiglu", lambda gate, up: F.silu(gate) * up, [(1024, 8192)] * 2),
    ("geglu", lambda gate, up: F.gelu(gate) * up, [(1024, 8192)] * 2),
    ("softmax", lambda x: x.softmax(-1), [(64, 128256)]),
    ("rotary", rotary, [(2048, 32, 128), (2048, 1, 128), (2048, 1, 128)]),
    ("linear", F.linear, [(8, 4096), (14336, 4096)]),
    ("linear", F.linear, [(1024, 4096), (4096, 4096)]),
    ("mlp", mlp, [(256, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]),
    ("decode attention", attention, [(8, 32, 1, 128), (8, 8, 2048, 128), (8, 8, 2048, 128)]),
    ("causal attention", partial(attention, is_causal=True), [(1, 8, 2048, 128), (1, 2, 2048, 128), (1, 2, 2048, 128)]),
    ("eager attention" + NOT_TUNED, eager_attention, [(2, 6, 1500, 64)] * 3),
]


def measure(function: Function, shapes: list[tuple[int, ...]]) -> tuple[float, float]:
    weight_scale = 0.02 if function in (F.linear, mlp) else 1
    arguments = [normal(*shape, scale=weight_scale if place else 1) for place, shape in enumerate(shapes)]

    def in_f32() -> Tensor:
        return function(*(argument.float() for argument in arguments)).bfloat16()

    actual = in_f32()
    ro.assert_close(actual, function, *arguments)  # The first call imports torch's tracer.
    return (
        median_seconds(lambda: ro.assert_close(actual, function, *arguments), 5),
        median_seconds(lambda: torch.testing.assert_close(actual, in_f32()), 5),
    )


def rows(_: Path, only: str) -> Iterator[Row]:
    yield heading("`ro.assert_close`", f"{torch.get_num_threads()} cores")
    for name, function, shapes in CALLS:
        if fnmatch(name, only):
            ours, theirs = measure(function, shapes)
            sizes = "; ".join(dict.fromkeys(" x ".join(map(str, shape)) for shape in shapes[:2]))
            yield Row(name, sizes, duration(ours), "PyTorch", duration(theirs), f"{theirs / ours:.1f}x")
