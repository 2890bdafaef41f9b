"""Functions as inference code has them, each with arguments to try. Wherever one sums, it sums 150 terms."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

N = 150


@dataclasses.dataclass(frozen=True)
class Subject:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """A tuple is the shape of normal values, with their deviation if it ends in a float. A function makes its own."""
    summed: tuple[int, int] | None
    """An argument and its axis along which a kernel may lose a term."""

    def draw(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        def one(argument: Any) -> Tensor:
            if callable(argument):
                return argument()
            scale = argument[-1] if isinstance(argument[-1], float) else 1
            return (torch.randn([extent for extent in argument if isinstance(extent, int)]) * scale).to(dtype)

        return [one(argument).to(device) for argument in self.arguments]


SUBJECTS: dict[str, Subject] = {}


def subject(*arguments: Any, summed: tuple[int, int] | None = None) -> Callable[[Callable[..., Any]], None]:
    return lambda function: SUBJECTS.update({function.__name__: Subject(function, arguments, summed)})


def below(limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Callable[[], Tensor]:
    return lambda: torch.randint(limit, shape, dtype=dtype)


ROWS = (48, N)
HEADS = (2, 4, 33, 32)
KEYS = (2, 4, N, 32)


@subject(ROWS, ROWS)
def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@subject((48, 2 * N))
def geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


@subject(ROWS)
def gelu_by_hand(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@subject(ROWS)
def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


@subject((48, N, 4.0), (48, N, 4.0))
def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@subject(ROWS)
def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


@subject(ROWS)
def other_activations(x: Tensor) -> Tensor:
    return torch.stack([F.mish(x), F.elu(x), F.leaky_relu(x), F.hardswish(x), F.logsigmoid(x)], -2)


@subject((48, N, 20.0))
def softcap(x: Tensor) -> Tensor:
    return torch.tanh(x / 30) * 30


@subject(ROWS, (N,), (N,))
def decay_gate(a: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    return -log_rate.float().exp() * F.softplus(a.float() + bias)


@subject(ROWS, (N,), (N,), summed=(0, -1))
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@subject(ROWS, (N,), summed=(0, -1))
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


@subject(ROWS, (N,), summed=(0, -1))
def llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@subject(ROWS, (N, 0.1), summed=(0, -1))
def norm_in_16_bits(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (1 + weight)


@subject(ROWS, ROWS, (N,), summed=(0, -1))
def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = (x + residual).float()
    return (total * total.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight).to(x.dtype), total.to(x.dtype)


@subject((6, 8, 75), (8,), (8,))
def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, 4, weight, bias)


@subject(ROWS, summed=(0, -1))
def normalize(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


@subject(ROWS, summed=(0, -1))
def standardize(x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, -1, keepdim=True)
    return (x - mean) / variance.sqrt()


@subject((48, N, 2.0), summed=(0, -1))
def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@subject((48, N, 2.0))
def softmax_by_hand(x: Tensor) -> Tensor:
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


@subject((48, N, 2.0))
def log_softmax(x: Tensor) -> Tensor:
    return x.float().log_softmax(-1).to(x.dtype)


@subject((600, N, 2.0), below(N, 600))
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="none")


@subject((600, N), summed=(0, -1))
def row_sums(x: Tensor) -> Tensor:
    return x.sum(-1)


@subject((N, 600), summed=(0, 0))
def column_means(x: Tensor) -> Tensor:
    return x.mean(0)


@subject(ROWS, summed=(0, -1))
def running_sums(x: Tensor) -> Tensor:
    return x.float().cumsum(-1).to(x.dtype)


@subject(ROWS, (96, N, 0.1), (96,), summed=(0, -1))
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


@subject((2, 24, 64), (N, 64, 0.1), (N, 64, 0.1), (64, N, 0.1), summed=(3, -1))
def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@subject(ROWS, (96, N, 0.1), (8, N, 0.1), (96, 8, 0.1), summed=(0, -1))
def lora(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return x @ weight.T + 2.0 * (x @ down.T @ up.T)


@subject(ROWS, below(256, 96, N // 2, dtype=torch.uint8), (96, 5, 0.05), summed=(0, -1))
def int4_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    return x @ (codes * scales.repeat_interleave(N // 5, 1)).T


@subject(HEADS, KEYS, KEYS, summed=(2, -2))
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)


@subject((1, 4, N, 32), (1, 2, N, 32), (1, 2, N, 32), summed=(2, -2))
def causal_grouped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@subject(HEADS, KEYS, KEYS, summed=(2, -2))
def eager_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    hidden = torch.full((q.shape[-2], N), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device).triu(
        N - q.shape[-2] + 1
    )
    weights = F.softmax(q @ k.transpose(2, 3) * 32**-0.5 + hidden, -1, dtype=torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2).flatten(2)


@subject(HEADS, KEYS, KEYS)
def alibi_window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    distance = torch.arange(N - q.shape[-2], N, device=q.device)[:, None] - torch.arange(N, device=q.device)
    slopes = 2.0 ** -torch.arange(2, 10, 2, device=q.device)
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k).float() / math.sqrt(32) - slopes[:, None, None] * distance
    return scores.masked_fill((distance < 0) | (distance >= 64), -math.inf).softmax(-1).to(v.dtype) @ v


@subject((8, 4, 32), (40, 15, 4, 32), (40, 15, 4, 32), below(40, 8, 10), summed=(2, 1))
def paged_decode(q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor) -> Tensor:
    k, v = (cache[table].flatten(1, 2) for cache in (k_cache, v_cache))
    return torch.einsum("nhk,nkhd->nhd", (torch.einsum("nhd,nkhd->nhk", q, k) * 32**-0.5).softmax(-1), v)


@subject((3, 40, 4, 32), lambda: torch.randn(3, 40, 4) * 2)
def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    lse = lses.logsumexp(0)
    return ((lses - lse).exp().unsqueeze(-1) * outs).sum(0).to(outs.dtype), lse


@subject((40, 4, 64), (40, 1, 64), (40, 1, 64))
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


@subject((40, 4, 64), below(2048, 40))
def interleaved_rope(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] / 10000 ** (torch.arange(0, 64, 2, device=x.device) / 64)
    out = torch.empty_like(x)
    out[..., ::2] = x[..., ::2] * angles.cos() - x[..., 1::2] * angles.sin()
    out[..., 1::2] = x[..., 1::2] * angles.cos() + x[..., ::2] * angles.sin()
    return out


@subject((2, 40, 50), (40, 1, 4, 0.5), (40,))
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, weight, bias, padding=3, groups=40)[..., :50])


@subject((2, 50, 61), (24, 50, 3, 0.1), summed=(0, 1))
def strided_conv(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv1d(x, weight, stride=2, padding=1)


@subject(ROWS, (N, 0.3))
def token_shift(x: Tensor, mix: Tensor) -> Tensor:
    return torch.lerp(x, x.roll(1, 0), mix).flip(-1)


@subject((4, 160, N), (4, 160), (4, 160), (160, N), (4, N), (4, N), summed=(5, -1))
def state_space_step(
    state: Tensor, x: Tensor, step: Tensor, log_rate: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    step = F.softplus(step)[..., None]
    state = state * (-log_rate.exp() * step).exp() + step * b[:, None] * x[..., None]
    return torch.einsum("bdn,bn->bd", state, c), state


@subject((12, 4, 32, 0.2), (12, 4, 32, 0.2), (12, 4, 32), (12, 4))
def delta_rule(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    state, outs = torch.zeros(4, 32, 32, device=q.device), []
    for query, key, value, beta in zip(q.float(), k.float(), v.float(), gate.float().sigmoid(), strict=True):
        change = (value - (state * key[:, None]).sum(-1)) * beta[:, None]
        state = 0.95 * state + change[..., None] * key[:, None]
        outs.append((state * query[:, None]).sum(-1))
    return torch.stack(outs).to(q.dtype)


@subject((500, 64), (40, 64), below(500, 3, 40))
def embedding(table: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, table) * 8.1 + places


@subject((10, 16, 4, 32), (60, 4, 32), lambda: torch.randperm(160)[:60])
def cache_write(cache: Tensor, k: Tensor, slots: Tensor) -> Tensor:
    return cache.index_put((slots // 16, slots % 16), k * 0.3)


@subject((192, 64), (192, 1), below(48, 192))
def combine_experts(rows: Tensor, weights: Tensor, tokens: Tensor) -> Tensor:
    total = torch.zeros(48, 64, device=rows.device)
    return total.index_add(0, tokens, (rows * weights).float()).to(rows.dtype)


@subject((400, 64, 2.0))
def route(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.float().softmax(-1).topk(4)
    return (weights / weights.sum(-1, keepdim=True)).to(logits.dtype), ids


@subject((40, 32), (8, 32, 0.5), (8, N, 32, 0.2), (8, 32, N, 0.1), summed=(3, -1))
def experts(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    weights, ids = (x @ router.T).softmax(-1).topk(2)
    hidden = F.silu(torch.einsum("th,tkih->tki", x, up[ids]))
    return (torch.einsum("tki,tkhi->tkh", hidden, down[ids]) * weights[..., None]).sum(1)


@subject((600, N), (600, 1, 0.1))
def greedy(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    best, token = (logits / (1 + temperature)).max(-1)
    return best, token


@subject(ROWS)
def keep_top(logits: Tensor) -> Tensor:
    return torch.where(logits < logits.topk(20).values[:, -1:], -math.inf, logits / 0.7)


@subject((48, 256))
def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(1), scale.squeeze(-1)


@subject(ROWS, (N,))
def norm_and_quantize_int8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    normed = F.rms_norm(x, x.shape[-1:], weight, 1e-6).float()
    scale = normed.abs().amax(-1, keepdim=True) / 127
    return (normed / scale).round().clamp(-127, 127).to(torch.int8), scale


@subject(ROWS, (96, N, 0.1), summed=(1, -1))
def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    scale = x.abs().max().float() / 448
    return ((x.float() / scale).to(torch.float8_e4m3fn).float() @ weight.float().T * scale).to(x.dtype)
