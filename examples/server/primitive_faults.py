"""Faults in the torch primitives beneath a model. Each lasts as long as its `with` block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn import functional


def scaled(owner: Any, name: str, factor: float) -> Any:
    right = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *positional, **keywords: right(*positional, **keywords) * factor)


FAULTS: dict[str, Callable[[], Any]] = {
    "attention": lambda: scaled(functional, "scaled_dot_product_attention", 1.05),
    "norm": lambda: scaled(torch, "rsqrt", 1.03),
    "rope": lambda: scaled(torch.Tensor, "__neg__", -1),
    "activation": lambda: scaled(functional, "silu", 1.03),
    "linear": lambda: scaled(functional, "linear", 1.02),
}
