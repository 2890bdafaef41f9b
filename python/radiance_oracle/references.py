"""A plain torch function as the reference. Torch is imported late, since the rest of the package works without it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .report import Accept, Report, entries_of

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class Axis:
    """The sizes that an axis of `op` takes."""

    min: int = 1
    max: int = 8448
    multiple: int = 1


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor argument of `op` that needs more than its shape said."""

    shape: str
    dtypes: torch.dtype | Sequence[torch.dtype] = ()
    """By default the dtype that the others share, or int32 and int64 for an index."""
    range: tuple[float, float] | None = None
    """The lowest and the highest value."""
    index: str = ""
    """The axis whose positions it holds."""
    distinct: bool = False
    """Whether no position comes twice, as where a cache is written."""


def assert_close(
    actual: Any, reference: Callable[..., Any], /, *args: Any, accept: Accept = (), **kwargs: Any
) -> Report:
    """Raises AssertionError unless a right kernel can give `actual` where `reference(*args, **kwargs)` is the truth.

    `actual` is a tensor on any device, or a tuple or dict where the function returns one. What the kernel left in the
    arguments that the function changes in place, but does not return, comes after those. The function is only traced,
    so it changes none of `args`. `accept` is as for `run`.

    Raises:
        InputError: If the function uses a torch op that is not supported, or depends on a tensor's values for its
            control flow. The message names the line.
    """
    __tracebackhide__ = True
    from .tracing.close import judge

    report = judge(actual, reference, args, kwargs, entries_of(accept))
    if not report.ok:
        raise AssertionError(report.complaint())
    return report


def op(function: Callable[..., Any], /, **arguments: Any) -> str:
    """Makes an op of a torch function, for `run`, `assert_correct` and wherever else an op is named.

    Args:
        **arguments: For a tensor argument its shape, such as "rows 2*hidden", or an `Operand`. For any other, a list of
            the values to try, or one value that is no string. For an axis an `Axis`, a range or a size. `dtypes` lists
            the dtypes that tensors share: by default bfloat16, float16 and float32.
    """
    from .tracing.declaration import TracedOp

    return TracedOp(function, arguments)
