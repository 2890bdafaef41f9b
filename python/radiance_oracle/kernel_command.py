"""What the commands that run Python kernels share: their flags, the choice of kernels, and the reports."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import glob
import importlib
import importlib.util
import os
import pickle
import shlex
import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from . import _native, adapters, fork_server, sources
from ._native import InputError, NoDevice
from .declare import Kernel, Narrowing, kernel
from .progress import Show, shown
from .report import Report


class Selected(NamedTuple):
    place: int
    """Among the kernels of the source."""
    op: str
    name: str


Test: TypeAlias = Callable[[argparse.Namespace, list[Selected]], Report]
Work: TypeAlias = Callable[[argparse.Namespace, list[Kernel], Show], Report]


def _shard(text: str) -> tuple[int, int]:
    index, count = text.split("/")
    return int(index), int(count)


def _report_parser(**options: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(**options)
    for form in ("json", "junit", "html"):
        parser.add_argument(
            f"--{form}", default="", metavar="FILE", help="write the report to this file, or - for standard output"
        )
    return parser


def parser(command: str, description: str) -> argparse.ArgumentParser:
    result = _report_parser(prog=f"python -m radiance_oracle {command}", description=description)
    result.set_defaults(command=command, set=[], max_ulp=None)
    add = result.add_argument
    add("source", help=f"{', '.join(adapters.NAMES)}, or a module or .py file with @radiance_oracle.kernel functions")
    add("--op", help="only the kernels of this op; a glob will do")
    add("--kernel", metavar="GLOB", default="*", help="only the kernels with such a name")
    add("--list", action="store_true", help="name the kernels and stop")
    add("--device", "--backend", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--recipe", default="", help="accept only this arithmetic")
    add("--accept", action="append", default=[], help="let this pass too: coarse, a recipe, or either after OP:")
    add("--workers", type=int, metavar="N", help="processes that run each kernel's cases; 0 for a debugger")
    add("--timeout", type=float, metavar="SECONDS", help="when a small launch counts as hung (default 20)")
    return result


def add_case_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--seed", type=int, help="selects another series of cases")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="keep cases to this value; may be repeated")
    add("--model", help="use the shapes and pitches of a built-in model, a config.json or a model folder")
    add("--tp", type=int, help="the model's tensor-parallel size")
    add("--no-shrink", action="store_true", help="report failures as they were found")
    add("--shard", type=_shard, metavar="K/N", help="run every Nth case, from the Kth")


def parse(command: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Clears the reports before anything else can fail, bad usage included."""
    if not {"-h", "--help"} & {*argv}:
        with contextlib.suppress(argparse.ArgumentError):
            lenient = _report_parser(add_help=False, exit_on_error=False, allow_abbrev=False)
            reports, others = lenient.parse_known_args(argv)
            _native.clear_reports(list(vars(reports).values()), others)
    return command.parse_args(argv)


def options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those that were given."""
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def _select(arguments: argparse.Namespace) -> list[Selected]:
    everything = sources.load(arguments.source)
    absent: list[str] = []
    if arguments.source in adapters.NAMES:
        from .memory import TorchMemory, find_device

        vendor = TorchMemory(find_device(arguments.device)).vendor
        absent = [name for name, vendors in adapters.VENDORS.items() if vendor not in vendors]
    files = [
        file
        for module in list(sys.modules.values())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
    ]
    _native.clear_reports([arguments.json, arguments.junit, arguments.html], files)
    op = arguments.op or "*"
    if op == glob.escape(op):
        _native.find_op(op)
    # Only the op's name leaves this process.
    selected = [
        Selected(place, kernel.op[:], kernel.name)
        for place, kernel in enumerate(everything)
        if fnmatch.fnmatchcase(kernel.op, op) and fnmatch.fnmatchcase(kernel.name, arguments.kernel)
        if kernel.name not in absent
    ]
    if not selected:
        names = ", ".join(kernel.name for kernel in everything) or "no function declared with @radiance_oracle.kernel"
        raise InputError(f"no kernel is selected; {arguments.source} has {names}")
    _native.CaseChoice(assignments=arguments.set).check_assignments([op for _, op, _ in selected])
    return selected


def rerun_command(arguments: argparse.Namespace, settings: Narrowing, *selection: str) -> str:
    words = ["python", "-m", "radiance_oracle", arguments.command, arguments.source, *selection]
    for flag, value in {
        "--device": arguments.device,
        "--recipe": arguments.recipe,
        "--max-ulp": arguments.max_ulp,
        "--timeout": arguments.timeout,
    }.items():
        if value not in (None, ""):
            words += [flag, str(value)]
    words += [f"--accept={entry}" for entry in arguments.accept]
    # Some settings are declarations too, without which the case would be declined.
    words += [f"--set={name}={value}" for name, values in settings.items() for value in values]
    return shlex.join(words)


def with_version(report: Report, source: str) -> Report:
    if source not in adapters.NAMES:
        return report
    return report.noting(f"{source} {importlib.import_module(source).__version__}")


def _work_on(work: Work, arguments: argparse.Namespace, selected: list[Selected], progress: Show) -> Report:
    everything = sources.load(arguments.source)
    kernels = [kernel(everything[place].op, recipe=arguments.recipe)(everything[place]) for place, _, _ in selected]
    return with_version(work(arguments, kernels, progress), arguments.source)


def together(work: Work) -> Test:
    """Does the work on all the selected kernels at once, in a process of its own."""

    def test(arguments: argparse.Namespace, selected: list[Selected]) -> Report:
        task = pickle.dumps(functools.partial(_work_on, work, arguments, selected))
        try:
            return fork_server.call(task, shown(True, arguments.command))
        except fork_server.Ended as cause:
            _, op, name = selected[0]
            return Report(_native.single_result(op, name, "", f"its process ended: {cause}", crashed=True))

    return test


def _deliver(report: Report, arguments: argparse.Namespace) -> int:
    forms = [(arguments.json, report.to_json), (arguments.junit, report.to_junit), (arguments.html, report.to_html)]
    print(report, end="", flush=True, file=sys.stderr if any(path == "-" for path, _ in forms) else sys.stdout)
    exit_code = report.exit_code
    for path, form in forms:
        # One report that cannot be written does not cost the others.
        try:
            if path:
                _native.write_text(path, form())
        except InputError as error:
            print(f"radiance_oracle: {_native.printable(str(error))}", file=sys.stderr)
            exit_code = 2
    return exit_code


def main(arguments: argparse.Namespace, test: Test) -> int:
    if importlib.util.find_spec("torch") is None:
        raise InputError("running Python kernels needs torch, which is not installed in this environment")
    # So that the workers are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        selected = fork_server.call(pickle.dumps(functools.partial(_select, arguments)))
        if arguments.list:
            print(*(f"{name:<40}{op}" for _, op, name in selected), sep="\n")
            return 0
        report = test(arguments, selected)
    except fork_server.Ended as cause:
        raise NoDevice(f"{arguments.source} ends its process when it is imported ({cause})") from None
    finally:
        for group in list(fork_server.busy):
            os.killpg(group, signal.SIGKILL)
    return _deliver(report, arguments)
