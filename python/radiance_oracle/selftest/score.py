"""python -m radiance_oracle selftest"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tracing.close import judge
from .functions import SUBJECTS, Subject

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclasses.dataclass(frozen=True)
class Outcome:
    kernel: str
    is_fault: bool
    is_as_expected: bool
    report: str


def _results(function: Callable[..., Any], arguments: Sequence[Tensor]) -> list[Tensor]:
    result = function(*arguments)
    return list(result) if isinstance(result, tuple) else [result]


def _truncated(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """An f32 output is cut to a bf16."""
    narrow = wide.to(torch.bfloat16 if dtype == torch.float32 else dtype)
    return (narrow.view(torch.int16) - (narrow.float().abs() > wide.abs()).short()).view(narrow.dtype).to(dtype)


def _kernels(subject: Subject, arguments: list[Tensor], compiles: bool) -> Iterator[tuple[str, bool, list[Tensor]]]:
    """Each one's name, whether it is wrong, and its results."""
    own = _results(subject.function, arguments)
    yield "as written", False, own
    if compiles:
        yield "compiled", False, _results(torch.compile(subject.function, dynamic=False), arguments)

    def widened(tensors: list[Tensor]) -> list[Tensor]:
        return _results(subject.function, [x.float() if x.is_floating_point() else x for x in tensors])

    def rounded(results: list[Tensor]) -> list[Tensor]:
        return [result.to(like.dtype) for result, like in zip(results, own, strict=True)]

    wide = widened(arguments)
    yield "in f32, rounded once", False, rounded(wide)
    place = next(place for place, result in enumerate(own) if result.is_floating_point() and result.itemsize > 1)

    def with_fault(result: Tensor) -> list[Tensor]:
        return rounded([*wide[:place], result, *wide[place + 1 :]])

    yield "1% too large", True, with_fault(wide[place] * 1.01)
    yield "truncated", True, with_fault(_truncated(wide[place].float(), own[place].dtype))
    tail = wide[place].flatten().clone()
    last = tail.isfinite().logical_and(tail != 0).nonzero()[-3:]
    tail[last] = 0
    yield "a tail left out", True, with_fault(tail.view(wide[place].shape))
    if subject.summed:
        argument, axis = subject.summed
        short = [x.clone() for x in arguments]
        short[argument].select(axis, 7).zero_()
        lost = widened(short)[place]
        if lost.shape == short[argument].shape and subject.function.__name__ != "running_sums":
            # Only the sum misses the term, and the element itself is right.
            lost.select(axis, 7).copy_(wide[place].select(axis, 7))
        yield "one term lost", True, with_fault(lost)


def outcomes(
    name: str, dtype: torch.dtype, device: str = "cpu", seed: int = 0, compiles: bool = False
) -> Iterator[Outcome]:
    subject = SUBJECTS[name]
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        arguments = subject.draw(dtype, device)
    for kernel, is_fault, results in _kernels(subject, arguments, compiles):
        report = judge(results, subject.function, arguments, {})
        yield Outcome(
            f"{name}, {dtype}, {kernel}", is_fault, bool(report.failures) if is_fault else report.ok, str(report)
        )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m radiance_oracle selftest", description="Score traced references.")
    parser.add_argument("names", nargs="*", default=["*"], metavar="GLOB", help="only these functions")
    parser.add_argument("--device", default="cpu", help="where the kernels run")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile's kernels")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    names = [name for name in SUBJECTS if any(fnmatch.fnmatchcase(name, glob) for glob in options.names)]
    if not names:
        parser.error(f"the functions are {', '.join(SUBJECTS)}")
    score = {"functions": len(names), "faults": 0, "caught": 0, "controls": 0, "false_alarms": 0}
    for name in names:
        for dtype in DTYPES:
            for outcome in outcomes(name, dtype, options.device, options.seed, options.compile):
                score["faults" if outcome.is_fault else "controls"] += 1
                score["caught"] += outcome.is_fault and outcome.is_as_expected
                score["false_alarms"] += not outcome.is_fault and not outcome.is_as_expected
                if not outcome.is_as_expected:
                    print(
                        f"{'MISSED' if outcome.is_fault else 'FALSE ALARM'} {outcome.kernel}\n{outcome.report}",
                        flush=True,
                    )
    print(json.dumps(score))
    return int(score["caught"] < score["faults"] or score["false_alarms"] > 0)
