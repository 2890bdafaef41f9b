"""Records kernel calls in a running program, for `radiance-diff check` and `compare`.

This package stands alone, so that it can go into a server's container as one zipapp: it needs only torch and
safetensors. It is loaded as every Python process of the program starts, so it imports them late.
"""

from .decorator import capture, mark
from .launcher import main
from .upstream import attach

__all__ = ["attach", "capture", "main", "mark"]
