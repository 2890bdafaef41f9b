"""The settings of torch that change a kernel's results. A new process lacks them all, and a new thread some."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_MATMUL = torch.backends.cuda.matmul
_FLAGS = [
    (_MATMUL, "fp32_precision"),
    (_MATMUL, "allow_bf16_reduced_precision_reduction"),
    (_MATMUL, "allow_fp16_reduced_precision_reduction"),
    (_MATMUL, "allow_fp16_accumulation"),
    (torch.backends.cudnn, "allow_tf32"),
    (torch.backends.cudnn, "benchmark"),
]
_AUTOCAST: list[tuple[Callable[..., Any], Callable[..., Any]]] = [
    (torch.is_autocast_enabled, torch.set_autocast_enabled),
    (torch.get_autocast_dtype, torch.set_autocast_dtype),
]
_ACCESS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (torch.get_default_device, torch.set_default_device),
    "deterministic": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{name: (partial(getattr, owner, name), partial(setattr, owner, name)) for owner, name in _FLAGS},
    **{
        f"{kind} {setter.__name__}": (partial(getter, kind), partial(setter, kind))
        for kind in ("cpu", "cuda")
        for getter, setter in _AUTOCAST
    },
}


def read() -> dict[str, Any]:
    settings = {}
    for name, (getter, _) in _ACCESS.items():
        # A version may lack a flag, and refuses to read an old flag once its successor has been set.
        with contextlib.suppress(AttributeError, RuntimeError):
            settings[name] = getter()
    return settings


def apply(settings: dict[str, Any]) -> None:
    present = read()
    for name, value in settings.items():
        if present.get(name) != value:
            _ACCESS[name][1](value)
