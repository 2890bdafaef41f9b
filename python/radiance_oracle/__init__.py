"""A correctness oracle for LLM-serving GPU kernels. You pick no tolerance."""

from ._native import Decline, InputError, NoDevice, Op, find_op, ops
from ._native import version as __version__
from .call import Call
from .capture import capture, mark
from .comparison import compare
from .declare import Kernel, kernel
from .plugins import load_ops
from .program import check
from .recorded import assert_fixtures, record, replay
from .references import Axis, Operand, assert_close, op
from .report import NotCheckedWarning, Report, Result
from .runner import assert_correct, assert_same_bits, run
from .serving import assert_scenario, scenario

__all__ = [
    "Axis",
    "Call",
    "Decline",
    "InputError",
    "Kernel",
    "NoDevice",
    "NotCheckedWarning",
    "Op",
    "Operand",
    "Report",
    "Result",
    "__version__",
    "assert_close",
    "assert_correct",
    "assert_fixtures",
    "assert_same_bits",
    "assert_scenario",
    "capture",
    "check",
    "compare",
    "find_op",
    "kernel",
    "load_ops",
    "mark",
    "op",
    "ops",
    "record",
    "replay",
    "run",
    "scenario",
]
