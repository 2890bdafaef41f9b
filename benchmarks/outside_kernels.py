"""Judges Liger-Kernel's and vLLM's Triton kernels by their own torch definitions, on a GPU. Nothing else is given.

python benchmarks/outside_kernels.py liger|vllm [GLOB]
"""

from __future__ import annotations

import collections
import fnmatch
import functools
import importlib
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import radiance_oracle as ro

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
SHAPES = ((1, 128), (37, 320), (256, 4096))

Normal = Callable[..., Tensor]
# A name, a kernel, its definition, and the arguments of both.
Pair = tuple[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]]


def liger(normal: Normal, rows: int, width: int) -> Iterator[Pair]:
    from liger_kernel.transformers import functional as kernels
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

    x, y, weight, bias = normal(rows, width), normal(rows, width), normal(width), normal(width)
    llama, gemma = LlamaRMSNorm(width), GemmaRMSNorm(width)
    llama.weight = gemma.weight = torch.nn.Parameter(weight)
    yield "rms_norm", lambda x: kernels.liger_rms_norm(x, weight, 1e-6), llama, (x,)
    yield "rms_norm.gemma", lambda x: kernels.liger_rms_norm(x, weight, 1e-6, 1.0, "gemma"), gemma, (x,)
    yield (
        "fused_add_rms_norm",
        lambda x, y: kernels.liger_fused_add_rms_norm(x, y, weight, 1e-6),
        lambda x, y: (llama(x + y), x + y),
        (x, y),
    )
    yield (
        "layer_norm",
        lambda x: kernels.liger_layer_norm(x, weight, bias, 1e-5),
        lambda x: F.layer_norm(x, (width,), weight, bias),
        (x,),
    )
    affine = normal(8), normal(8)
    yield (
        "group_norm",
        lambda x: kernels.liger_group_norm(x, *affine, 8, 4, 1e-5),
        lambda x: F.group_norm(x, 4, *affine),
        (x.view(rows, 8, -1),),
    )
    yield "swiglu", kernels.liger_swiglu, lambda a, b: F.silu(a) * b, (x, y)
    yield "geglu", kernels.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, (x, y)
    yield "relu_squared", kernels.liger_relu_squared, lambda x: F.relu(x).square(), (x,)
    yield "softmax", kernels.liger_softmax, lambda x: x.softmax(-1), (x * 2,)
    yield (
        "dyt",
        kernels.liger_dyt,
        lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
        (x, normal(1), weight, bias),
    )
    angles = normal(1, rows, 32).float().repeat(1, 1, 2) * 3
    q, k = normal(1, rows, 8, 64).transpose(1, 2), normal(1, rows, 2, 64).transpose(1, 2)
    yield "rope", kernels.liger_rope, apply_rotary_pos_emb, (q, k, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
    labels = torch.randint(width, (rows,), device=DEVICE)
    losses = (functools.partial(loss, reduction="none") for loss in (kernels.liger_cross_entropy, F.cross_entropy))
    yield "cross_entropy", next(losses), next(losses), (x * 2, labels)


def vllm(normal: Normal, rows: int, width: int) -> Iterator[Pair]:
    def module(name: str) -> Any:
        return importlib.import_module(f"vllm.{name}")

    def filling(kernel: Callable[..., None], like: Tensor) -> Callable[..., Tensor]:
        def launch(*arguments: Tensor) -> Tensor:
            out = torch.empty_like(like)
            kernel(out, *arguments)
            return out

        return launch

    x, y, weight, bias = normal(rows, width), normal(rows, width), normal(width), normal(width)
    invariant, norms = module("model_executor.determinism.batch_invariant"), module("ir.ops.layernorm")
    rms_norm, add_rms_norm = (
        (getattr(op, "impls", None) and op.impls["native"].impl_fn) or op
        for op in (norms.rms_norm, norms.fused_add_rms_norm)
    )
    yield "rms_norm_batch_invariant", invariant.rms_norm_batch_invariant, rms_norm, (x, weight, 1e-6)
    yield "log_softmax", invariant.log_softmax, lambda x: x.log_softmax(-1), (x * 2,)
    yield "mean_dim", invariant.mean_dim, torch.mean, (normal(rows, width, 16), 1)
    matrix = normal(width, width) * width**-0.5
    yield "matmul_persistent", invariant.matmul_persistent, lambda a, b, bias: F.linear(a, b.T, bias), (x, matrix, bias)
    guard = module("third_party.flash_linear_attention.ops.layernorm_guard")
    yield "rmsnorm_fn", guard.rmsnorm_fn, guard.rms_norm_ref, (x, weight, None, y)
    yield "rmsnorm_fn.groups", guard.rmsnorm_fn, guard.rms_norm_ref, (x, weight, bias, y, 1e-5, 64, False)
    activation = module("model_executor.layers.activation")
    step = functools.partial(activation.SwigluStepAndMul.forward_native, types.SimpleNamespace(limit=7.0))
    yield "swiglustep_and_mul", filling(activation.swiglustep_and_mul_triton, x), step, (torch.cat([x, y], -1) * 4,)
    rotate = module("model_executor.layers.rotary_embedding.common").ApplyRotaryEmb.forward_static
    mrope = module("model_executor.layers.rotary_embedding.mrope").triton_mrope

    def rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Any:
        turned = mrope(
            q.flatten(1), k.flatten(1), cos.expand(3, -1, -1), sin.expand(3, -1, -1), [16, 8, 8], 64, 64, False, is_neox
        )
        return [result.unflatten(1, (-1, 64)) for result in turned]

    angles = normal(rows, 32) * 3
    for is_neox in (True, False):
        arguments = normal(rows, 8, 64), normal(rows, 2, 64), angles.cos(), angles.sin(), is_neox
        yield "triton_mrope", rotated, lambda q, k, *rest: (rotate(q, *rest), rotate(k, *rest)), arguments
    if x.dtype == torch.float32:
        return

    def add_and_norm(x: Tensor, residual: Tensor) -> Any:
        return module("models.qwen3_5.nvidia.ops.fused_norm_quant").gemma_add_rms_norm(
            x, residual, weight, 1e-6
        ), residual

    yield "gemma_add_rms_norm", add_and_norm, lambda x, y: add_rms_norm(x, y, weight.float() + 1.0, 1e-6), (x, y)
    gate = module("kernels.triton.fused_sigmoid_gate_mul").fused_sigmoid_gate_mul
    yield "fused_sigmoid_gate_mul", lambda x, y: gate(x, y)[0], lambda x, y: x * y.sigmoid(), (x, y)
    attend = module("v1.attention.ops.triton_prefill_attention").context_attention_fwd
    q, k, v = normal(3 * rows, 4, 64), normal(3 * rows, 2, 64), normal(3 * rows, 2, 64)
    start, length = (torch.tensor([value], dtype=torch.int32, device=DEVICE) for value in (0, len(q)))

    def attention(*heads: Tensor) -> Tensor:
        q, k, v = (each.transpose(0, 1) for each in heads)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)

    yield (
        "context_attention_fwd",
        filling(lambda out, *heads: attend(*heads, out, start, length, len(q)), q),
        attention,
        (q, k, v),
    )


def main(source: str, glob: str = "*") -> None:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for dtype, (rows, width) in itertools.product((torch.bfloat16, torch.float16, torch.float32), SHAPES):

        def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.randn(shape, device=DEVICE).to(dtype)

        for name, kernel, definition, arguments in {"liger": liger, "vllm": vllm}[source](normal, rows, width):
            if not fnmatch.fnmatch(name, glob):
                continue
            try:
                ro.assert_close(
                    kernel(*(x.clone() if torch.is_tensor(x) else x for x in arguments)), definition, *arguments
                )
                counts[name]["passed"] += 1
            except Exception as error:
                counts[name][type(error).__name__] += 1
                print(f"{source}.{name}, {dtype}, {rows} x {width}: {error}")
    for name, count in counts.items():
        print(f"{source}.{name}: {dict(count)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
