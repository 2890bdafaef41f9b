"""Judges one result of a kernel by a plain torch function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._native import InputError
from ..report import Report
from .trace import Trace, name_of, named_leaves, native, signature_of, trace


def outputs_among(actual: Any, traced: Trace, name: str) -> dict[str, torch.Tensor]:
    """Matches the kernel's results to the function's: by key in a dict, and otherwise in order."""
    given = named_leaves(actual, "out")
    keys = list(traced.returned) + [output for output in traced.outputs if output not in traced.returned.values()]
    if isinstance(actual, Mapping) and given.keys() == set(keys):
        given = {key: given[key] for key in keys}
    elif isinstance(actual, Mapping) or len(given) != len(keys):
        changed = keys[len(traced.returned) :]
        advice = (
            f". It changes {', '.join(changed)} in place, so what the kernel left there follows the results"
            if changed
            else ""
        )
        raise AssertionError(
            f"{name} gives {', '.join(keys)}, but the kernel gave {', '.join(given) or 'nothing'}{advice}"
        )
    outputs: dict[str, torch.Tensor] = {}
    for key, tensor in zip(keys, given.values(), strict=True):
        output = traced.returned.get(key, key)
        shape, dtype = traced.outputs[output]
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the kernel's {key} is a {type(tensor).__name__}, not a tensor")
        are_indices = {dtype, tensor.dtype} == {torch.int32, torch.int64} and output not in traced.inputs
        if tensor.shape != shape or (tensor.dtype != dtype and not are_indices):
            raise AssertionError(
                f"the kernel's {key} is {tensor.dtype} of shape {list(tensor.shape)}, "
                f"but {name} gives {dtype} of shape {list(shape)}"
            )
        outputs[output] = tensor
    return outputs


def _recipe(tensors: Sequence[torch.Tensor]) -> str:
    """What torch's own settings would let the function do where these tensors lie."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_cuda}
    matmul = torch.backends.cuda.matmul
    steps = {
        "tf32": matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32,
        "narrow-partials": (torch.bfloat16 in dtypes and matmul.allow_bf16_reduced_precision_reduction)
        or (torch.float16 in dtypes and matmul.allow_fp16_reduced_precision_reduction),
    }
    return "+".join(step for step, is_allowed in steps.items() if is_allowed)


def judge(
    actual: Any,
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    accept: Sequence[str] = (),
) -> Report:
    for keyword in ("atol", "rtol"):
        if keyword in kwargs and keyword not in signature_of(reference).parameters:
            raise InputError(f"leave out {keyword}: the bounds follow from the function and its arguments")
    traced, inputs = trace(reference, args, kwargs)
    name = name_of(reference)
    outputs = outputs_among(actual, traced, name)
    for key in inputs.keys() & outputs.keys():
        if inputs[key].numel() > 0 and inputs[key].data_ptr() == outputs[key].data_ptr():
            raise InputError(f"the kernel has already changed {key}; give {name} a clone from before the kernel ran")
    before, after = ({key: native(tensor) for key, tensor in group.items()} for group in (inputs, outputs))
    return Report(
        _native.judge_traced(name, traced.whole_graph(), before, after, _recipe(list(outputs.values())), accept)
    )
