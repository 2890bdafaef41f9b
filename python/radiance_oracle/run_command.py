"""python -m radiance_oracle run: every kernel of an adapter or of a user's module, each in a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import faulthandler
import fnmatch
import functools
import glob
import importlib
import importlib.machinery
import importlib.util
import os
import pickle
import pkgutil
import shlex
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import _native, adapters, fork_server
from ._native import InputError, NoDevice
from .declare import Kernel, Narrowing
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
    "workers",
    "timeout",
)


def _shard(text: str) -> tuple[int, int]:
    index, count = text.split("/")
    return int(index), int(count)


def _report_parser(**options: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m radiance_oracle run", **options)
    for form in ("json", "junit", "html"):
        parser.add_argument(
            f"--{form}", default="", metavar="FILE", help="write the report to this file, or - for standard output"
        )
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = _report_parser(description="Test Python kernels.")
    add = parser.add_argument
    add("source", help=f"{', '.join(adapters.NAMES)}, or a module or .py file with @radiance_oracle.kernel functions")
    add("--op", help="only the kernels of this op; a glob will do")
    add("--kernel", metavar="GLOB", default="*", help="only the kernels with such a name")
    add("--list", action="store_true", help="name the kernels and stop")
    add("--device", "--backend", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--cases", type=int, metavar="N", help="cases per kernel (default 200; with --model, its shapes and batches)")
    add("--budget", metavar="TIME", help="keep drawing for this long, such as 90s or 10m; the kernels share it")
    add("--seed", type=int, default=0, help="selects another series of cases")
    add("--case", action="append", metavar="LINE", help="run this case line instead; several run in order")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="keep cases to this value; may be repeated")
    add("--model", help="use the shapes and pitches of a built-in model, a config.json or a model folder")
    add("--tp", type=int, help="the model's tensor-parallel size")
    add("--tokens", type=int, help="the length of the model's prefill")
    add("--recipe", default="", help="accept only this arithmetic")
    add("--accept", action="append", default=[], help="let this pass too: coarse, a recipe, or either after OP:")
    add("--max-ulp", type=int, metavar="N", help="also fail an element N ULPs past the correctly rounded value")
    add("--max-failures", "--failure-limit", dest="failure_limit", type=int, metavar="N", help="per kernel (default 3)")
    add("--no-shrink", action="store_true", help="report failures as they were found")
    add("--shard", type=_shard, default=(1, 1), metavar="K/N", help="run every Nth case, from the Kth")
    add("--jobs", type=int, default=1, metavar="N", help="kernels to test at once")
    add("--workers", type=int, metavar="N", help="processes that run each kernel's cases; 0 for a debugger")
    add("--timeout", type=float, metavar="SECONDS", help="when a small launch counts as hung (default 20)")
    add("--no-far-offsets", action="store_true", help="for kernels that keep 32-bit offsets on purpose")
    add("--save-failures", "--save", metavar="DIR", help="save failing cases there as captures")
    return parser


def _import_file(path: Path) -> dict[str, object]:
    """Under its own name, by which a worker can import it too."""
    sys.path.insert(0, str(path.parent))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(path.stem, loader))
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)
    loader.exec_module(module)
    return vars(module)


def _load(source: str) -> list[Kernel]:
    """Never in the command's own process, which the module could end."""
    faulthandler.enable()
    # Standard output may carry a report.
    os.dup2(2, 1)
    try:
        if source in adapters.NAMES:
            if importlib.util.find_spec(source) is None:
                raise InputError(f"{source} is not installed in this environment")
            modules = (found.name for found in pkgutil.iter_modules(adapters.__path__))
            namespace: dict[str, object] = {
                f"{module}.{name}": value
                for module in modules
                if module.partition("_")[0] == source
                for name, value in vars(importlib.import_module(f".{module}", adapters.__name__)).items()
            }
        elif source.endswith(".py"):
            namespace = _import_file(Path(source).absolute())
        else:
            namespace = vars(importlib.import_module(source))
    except InputError:
        raise
    except SystemExit as error:
        raise NoDevice(f"{source} exits when it is imported ({error.code}), so no kernel was run") from None
    except Exception as error:
        raise InputError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    kernels: dict[str, Kernel] = {}
    for variable, value in namespace.items():
        if isinstance(value, Kernel) and value not in kernels.values():
            # Under one name, a kernel that passed would cover for one that showed nothing.
            name = f"{value.name}.{variable}" if value.name in kernels else value.name
            kernels[name] = dataclasses.replace(value, name=name)
    return list(kernels.values())


def _select(arguments: argparse.Namespace) -> list[tuple[int, str, str]]:
    """The kernels to run: the place of each in the source, its op and its name."""
    everything = _load(arguments.source)
    absent: list[str] = []
    if arguments.source in adapters.NAMES:
        from .memory import TorchMemory, find_device

        vendor = TorchMemory(find_device(arguments.device)).vendor
        absent = [name for name, vendors in adapters.VENDORS.items() if vendor not in vendors]
    sources = [
        file
        for module in list(sys.modules.values())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
    ]
    _native.clear_reports([arguments.json, arguments.junit, arguments.html], sources)
    op = arguments.op or next(iter(" ".join(arguments.case or ()).split()), "*")
    if op == glob.escape(op):
        _native.find_op(op)
    # Only the op's name leaves this process.
    selected = [
        (place, kernel.op[:], kernel.name)
        for place, kernel in enumerate(everything)
        if fnmatch.fnmatchcase(kernel.op, op) and fnmatch.fnmatchcase(kernel.name, arguments.kernel)
        if kernel.name not in absent
    ]
    if not selected:
        names = ", ".join(kernel.name for kernel in everything) or "no function declared with @radiance_oracle.kernel"
        raise InputError(f"no kernel is selected; {arguments.source} has {names}")
    _native.CaseChoice(assignments=arguments.set).check_assignments([op for _, op, _ in selected])
    return selected


def _rerun_command(arguments: argparse.Namespace, kernel: Kernel, settings: Narrowing) -> str:
    words = ["python", "-m", "radiance_oracle", "run", arguments.source, "--kernel", glob.escape(kernel.name)]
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


def _run_kernel(arguments: argparse.Namespace, place: int, on_case: Callable[[str], None]) -> Report:
    kernel = _load(arguments.source)[place]
    described = _native.find_op(kernel.op)
    settings = _native.intersect(described, _native.CaseChoice(assignments=arguments.set).narrowing(described), {})
    try:
        _native.intersect(described, settings, kernel.serves)
    except InputError as error:
        return Report(_native.single_result(kernel.op, kernel.name, "", str(error), crashed=False))
    options = {name: value for name, value in vars(arguments).items() if name in _RUN_OPTIONS and value is not None}
    options |= settings
    if arguments.jobs > 1:
        options.setdefault("workers", max(8 // arguments.jobs, 1))
    report = run(
        kernel.op,
        kernel,
        shrink=not arguments.no_shrink,
        far_offsets=not arguments.no_far_offsets,
        shard=arguments.shard,
        on_case=on_case,
        save_to=arguments.save_failures,
        rerun_command=_rerun_command(arguments, kernel, settings),
        **options,
    )
    if arguments.source in adapters.NAMES:
        return report.noting(f"{arguments.source} {importlib.import_module(arguments.source).__version__}")
    return report


def _test(arguments: argparse.Namespace, place: int, op: str, name: str) -> Report:
    cases = [""]
    try:
        return fork_server.call(pickle.dumps(functools.partial(_run_kernel, arguments, place)), cases.append)
    except fork_server.Ended as cause:
        return Report(_native.single_result(op, name, cases[-1], f"its process ended: {cause}", crashed=True))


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


def _clear_reports(argv: list[str]) -> None:
    """Before anything else can fail, bad usage included."""
    with contextlib.suppress(argparse.ArgumentError):
        reports, others = _report_parser(add_help=False, exit_on_error=False, allow_abbrev=False).parse_known_args(argv)
        _native.clear_reports(list(vars(reports).values()), others)


def main(argv: list[str]) -> int:
    if not {"-h", "--help"} & {*argv}:
        _clear_reports(argv)
    arguments = _parser().parse_args(argv)
    if arguments.jobs < 1:
        raise InputError("--jobs must be at least 1")
    if importlib.util.find_spec("torch") is None:
        raise InputError("running Python kernels needs torch, which is not installed in this environment")
    if arguments.save_failures:
        _native.prepare_failure_folder(arguments.save_failures)
    # So that the workers are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        kernels = fork_server.call(pickle.dumps(functools.partial(_select, arguments)))
        if arguments.list:
            print(*(f"{name:<40}{op}" for _, op, name in kernels), sep="\n")
            return 0
        if arguments.budget is not None:
            arguments.budget = _native.parse_seconds(arguments.budget) / -(-len(kernels) // arguments.jobs)
        report = Report.joined(pool.map(lambda kernel: _test(arguments, *kernel), kernels))
    except fork_server.Ended as cause:
        raise NoDevice(f"{arguments.source} ends its process when it is imported ({cause})") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for group in list(fork_server.busy):
            os.killpg(group, signal.SIGKILL)
    return _deliver(report, arguments)
