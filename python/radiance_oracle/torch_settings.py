"""The settings of torch that change a kernel's results. A new process lacks them all, and a new thread some."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_MATMUL_FLAGS = ["fp32_precision", "allow_fp16_accumulation"]
_MATMUL_FLAGS += [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16")]
# A getter, a setter, and the arguments of both.
_SETTINGS: list[tuple[Any, ...]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *((getattr, setattr, torch.backends.cuda.matmul, flag) for flag in _MATMUL_FLAGS),
    *((getattr, setattr, torch.backends.cudnn, flag) for flag in ("allow_tf32", "benchmark")),
    *((torch.is_autocast_enabled, torch.set_autocast_enabled, kind) for kind in ("cpu", "cuda")),
    *((torch.get_autocast_dtype, torch.set_autocast_dtype, kind) for kind in ("cpu", "cuda")),
]


def read() -> Iterator[tuple[int, Any]]:
    for number, (getter, _, *arguments) in enumerate(_SETTINGS):
        # A version may lack a flag, and refuses to read an old flag once its successor has been set.
        with contextlib.suppress(AttributeError, RuntimeError):
            yield number, getter(*arguments)


def apply(settings: dict[int, Any]) -> None:
    for number, value in sorted(settings.items() - dict(read()).items()):
        _, setter, *arguments = _SETTINGS[number]
        setter(*arguments, value)
