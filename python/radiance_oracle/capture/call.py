"""One call that the program makes, as the watcher and the recorder see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from .plan import Plan


@dataclasses.dataclass(slots=True)
class Call:
    package: str
    name: str
    run: Callable[[], Any]
    plan: Callable[[], list[Plan]] | None = None
    """Gives no plan if the call's meaning cannot be confirmed."""
    weight: Callable[[], Any] = lambda: None
    """Tells layers apart where nothing else does."""
    layer: int | None = None
    is_in_model: bool = False
    is_covered: bool = False
    """It is recorded, or lies within a call that is."""
    has_parts: bool = False
    """It made calls that were recorded or counted."""
    has_unknown_work: bool = False
