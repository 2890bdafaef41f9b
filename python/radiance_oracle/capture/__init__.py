"""Records kernel calls in a running program, for `radiance-diff check` and `compare`.

This package stands alone, so that it can go into a server's container as one zipapp: it needs only torch and
safetensors. It is loaded as every Python process of the program starts, so it imports them late: `bindings`,
`torch_hooks` and what they import wait until the program has imported torch.
"""

from .decorator import capture, mark
from .import_hook import attach
from .launcher import main

__all__ = ["attach", "capture", "main", "mark"]
