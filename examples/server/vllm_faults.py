"""Plants a fault in layer 3 of a vLLM worker, beneath its layers: whichever the file $FAULT_FILE names.

vLLM loads this into the worker through --worker-extension-cls vllm_faults.Extension.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from primitive_faults import FAULTS, scaled
from vllm import _custom_ops
from vllm.platforms import current_platform

LAYER = ".layers.3."
planted = contextlib.ExitStack()


class Extension:
    pass


def scaled_in_place(owner: Any, name: str, output: int | str, factor: float) -> Any:
    right = getattr(owner, name)

    def wrong(*positional: Any, **keywords: Any) -> None:
        right(*positional, **keywords)
        (keywords[output] if isinstance(output, str) else positional[output]).mul_(factor)

    return mock.patch.object(owner, name, wrong)


def with_negated_sines(cos_sin: torch.Tensor) -> torch.Tensor:
    cos, sin = cos_sin.chunk(2, -1)
    return torch.cat([cos, sin.neg()], -1)


def negated_sines() -> list[Any]:
    """The CPU has two ropes: a compiled one, and for M-RoPE one in torch, whose only subtraction holds the sign."""
    right = _custom_ops.rotary_embedding

    def wrong(positions: Any, q: Any, k: Any, size: int, cos_sin: torch.Tensor, is_neox: bool) -> None:
        right(positions, q, k, size, with_negated_sines(cos_sin), is_neox)

    return [
        mock.patch.object(_custom_ops, "rotary_embedding", wrong),
        mock.patch("torch.Tensor.__sub__", lambda a, b: a + b),
    ]


def with_operand(module: str, kernel: str, index: int, change: Callable[[Any], Any]) -> list[Any]:
    """Changes what a Triton kernel is launched with, if the model has it."""
    if module not in sys.modules:
        return []
    owner = getattr(sys.modules[module], kernel)
    right = owner.run

    def wrong(*operands: Any, **options: Any) -> Any:
        return right(*operands[:index], change(operands[index]), *operands[index + 1 :], **options)

    return [mock.patch.object(owner, "run", wrong)]


def gpu_patches(fault: str) -> list[Any]:
    """For the Triton and torch kernels that vllm_gpu.py selects."""
    if fault == "attention":
        return [
            scaled_in_place(sys.modules["vllm.v1.attention.backends.triton_attn"], "unified_attention", "out", 1.05)
        ]
    if fault == "norm":
        norm = "vllm.models.qwen3_5.nvidia.ops.fused_norm_quant", "_gemma_add_rms_norm_quant_kernel"
        return [FAULTS[fault](), *with_operand(*norm, 2, lambda weight: (weight + 1) * 1.03 - 1)]
    if fault == "rope":
        rope = "vllm.model_executor.layers.fused_qk_norm_rope", "_fused_qk_rmsnorm_rope_gate_kernel"
        return [FAULTS[fault](), *with_operand(*rope, 7, with_negated_sines)]
    return [FAULTS[fault]()] if fault else []


def patches(fault: str) -> list[Any]:
    if not current_platform.is_cpu():
        return gpu_patches(fault)
    if fault == "attention":
        return [scaled_in_place(_custom_ops, "cpu_attention_with_kv_cache", "output", 1.05)]
    if fault == "norm":
        return [FAULTS[fault](), scaled_in_place(torch.ops._C, "fused_add_rms_norm", 0, 1.03)]
    if fault == "rope":
        return negated_sines()
    if fault == "linear":
        return [
            FAULTS[fault](),
            *(scaled(_custom_ops, name, 1.02) for name in ("onednn_mm", "weight_packed_linear_cpu")),
        ]
    return [FAULTS[fault]()] if fault else []


def is_faulty(module: torch.nn.Module) -> bool:
    is_layer = type(module).__name__.endswith("DecoderLayer")
    return is_layer and any(LAYER in getattr(part, "prefix", "") for part in module.modules())


def before(module: torch.nn.Module, _: Any) -> None:
    for patch in patches(Path(os.environ["FAULT_FILE"]).read_text().strip()) if is_faulty(module) else []:
        planted.enter_context(patch)


def after(module: torch.nn.Module, *_: Any) -> None:
    if is_faulty(module):
        planted.close()


torch.nn.modules.module.register_module_forward_pre_hook(before)
torch.nn.modules.module.register_module_forward_hook(after)
