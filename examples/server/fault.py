"""A fault to find: in one decode call, the state of one head of one request passes through bf16.

That moves 16,384 values by at most 0.4%, and leaves the call's output as it was.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

REQUEST = 1
HEAD = 2
KERNEL = "fused_recurrent_gated_delta_rule_packed_decode_kernel"


class Fault:
    """Takes the place of the kernel behind the decode function, as a faulty build of it would."""

    def __init__(self, kernels: Any, when: str | None) -> None:
        self.moment = ""
        self._when = when
        if when is not None:
            module = sys.modules[kernels.fused_recurrent_gated_delta_rule_packed_decode.__module__]
            self._kernel = getattr(module, KERNEL)
            setattr(module, KERNEL, self)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """A Triton kernel is launched as kernel[grid](...)."""
        return lambda **arguments: self._launch(self._kernel[grid], arguments)

    def __call__(self, **arguments: Any) -> None:
        self._launch(self._kernel, arguments)

    def _launch(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        kernel(**arguments)
        if self.moment == self._when:
            head = arguments["h0"][int(arguments["ssm_state_indices"][REQUEST]), HEAD]
            head.copy_(head.bfloat16())
