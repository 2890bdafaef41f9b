"""python -m radiance_oracle run: every kernel of an adapter or of a user's module, each in a process of its own."""

from __future__ import annotations

import argparse
import functools
import glob
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from . import _native, fork_server, kernel_command, sources
from ._native import InputError
from .kernel_command import Selected
from .progress import Show, shown
from .report import Report
from .runner import run

_RUN_OPTIONS = (
    "device",
    "cases",
    "budget",
    "seed",
    "case",
    "model",
    "tp",
    "tokens",
    "recipe",
    "max_ulp",
    "accept",
    "failure_limit",
    "shard",
    "workers",
    "timeout",
)


def _parser() -> argparse.ArgumentParser:
    parser = kernel_command.parser("run", "Test Python kernels.")
    kernel_command.add_case_options(parser)
    add = parser.add_argument
    add("--cases", type=int, metavar="N", help="cases per kernel (default 200; with --model, its shapes and batches)")
    add("--budget", metavar="TIME", help="keep drawing for this long, such as 90s or 10m; the kernels share it")
    add("--case", action="append", metavar="LINE", help="run this case line instead; several run in order")
    add("--tokens", type=int, help="the length of the model's prefill")
    add("--max-ulp", type=int, metavar="N", help="also fail an element N ULPs past the correctly rounded value")
    add("--max-failures", "--failure-limit", dest="failure_limit", type=int, metavar="N", help="per kernel (default 3)")
    add("--jobs", type=int, default=1, metavar="N", help="kernels to test at once")
    add("--no-far-offsets", action="store_true", help="for kernels that keep 32-bit offsets on purpose")
    add("--save-failures", "--save", metavar="DIR", help="save failing cases there as captures")
    return parser


def _run_kernel(arguments: argparse.Namespace, place: int, on_case: Callable[[str], None], progress: Show) -> Report:
    kernel = sources.load(arguments.source)[place]
    described = _native.find_op(kernel.op)
    settings = _native.intersect(described, _native.CaseChoice(assignments=arguments.set).narrowing(described), {})
    try:
        _native.intersect(described, settings, kernel.serves)
    except InputError as error:
        return Report(_native.single_result(kernel.op, kernel.name, "", str(error), crashed=False))
    options = kernel_command.options(arguments, *_RUN_OPTIONS)
    options |= settings
    if arguments.jobs > 1:
        options.setdefault("workers", max(8 // arguments.jobs, 1))
    report = run(
        kernel.op,
        kernel,
        shrink=not arguments.no_shrink,
        far_offsets=not arguments.no_far_offsets,
        progress=progress,
        on_case=on_case,
        save_to=arguments.save_failures,
        rerun_command=kernel_command.rerun_command(arguments, settings, "--kernel", glob.escape(kernel.name)),
        **options,
    )
    return kernel_command.with_version(report, arguments.source)


def _test(arguments: argparse.Namespace, kernel: Selected, progress: Show) -> Report:
    cases = [""]
    task = pickle.dumps(functools.partial(_run_kernel, arguments, kernel.place))
    try:
        return fork_server.call(task, cases.append, progress)
    except fork_server.Ended as cause:
        message = f"its process ended: {cause}"
        return Report(_native.single_result(kernel.op, kernel.name, cases[-1], message, crashed=True))


def _test_each(arguments: argparse.Namespace, kernels: list[Selected]) -> Report:
    if arguments.budget is not None:
        arguments.budget = _native.parse_seconds(arguments.budget) / -(-len(kernels) // arguments.jobs)
    show, shares = shown(True, arguments.source), dict.fromkeys(kernels, 0.0)

    def progress(kernel: Selected, state: str, share: float) -> None:
        shares[kernel] = share
        if share < 1:
            place = f"kernel {kernels.index(kernel) + 1} of {len(kernels)}"
            show(f"{place}, {kernel.name}: {state}", sum(shares.values()) / len(kernels))

    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        return Report.joined(pool.map(lambda each: _test(arguments, each, functools.partial(progress, each)), kernels))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        show("", 1)


def main(argv: list[str]) -> int:
    arguments = kernel_command.parse(_parser(), argv)
    arguments.op = arguments.op or next(iter(" ".join(arguments.case or ()).split()), None)
    if arguments.jobs < 1:
        raise InputError("--jobs must be at least 1")
    if arguments.save_failures:
        _native.prepare_failure_folder(arguments.save_failures)
    return kernel_command.main(arguments, _test_each)
