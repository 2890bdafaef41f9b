"""python -m radiance_oracle run: every kernel of an adapter or of a user's module, each in a process of its own."""

from __future__ import annotations

import argparse
import faulthandler
import fnmatch
import glob
import importlib
import importlib.machinery
import importlib.util
import multiprocessing
import os
import shlex
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from . import _native, adapters
from ._native import InputError, NoDevice
from .declare import Kernel
from .report import Report
from .runner import run

# A worker is forked from a process that has imported torch but has touched neither a GPU nor OpenMP.
_WORKERS = multiprocessing.get_context("forkserver")
_WORKERS.set_forkserver_preload(["torch", __name__])

_RUN_OPTIONS = (
    "device",
    "cases",
    "seed",
    "case",
    "model",
    "tp",
    "tokens",
    "recipe",
    "max_ulp",
    "failure_limit",
    "workers",
    "timeout",
)


def _shard(text: str) -> tuple[int, int]:
    index, count = text.split("/")
    return int(index), int(count)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m radiance_oracle run", description="Test Python kernels.")
    add = parser.add_argument
    add("source", help=f"{', '.join(adapters.NAMES)}, or a module or .py file with @radiance_oracle.kernel functions")
    add("--op", help="only the kernels of this op")
    add("--kernel", metavar="GLOB", default="*", help="only the kernels with such a name")
    add("--list", action="store_true", help="name the kernels and stop")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--cases", type=int, metavar="N", help="cases per kernel (default 100; 3 with --model)")
    add("--seed", type=int, default=0, help="selects another series of cases")
    add("--case", metavar="LINE", help="run this one case line")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="keep cases to this value; may be repeated")
    add("--model", help="use the shapes and pitches of this model")
    add("--tp", type=int, help="the model's tensor-parallel size")
    add("--tokens", type=int, help="the length of the model's prefill")
    add("--recipe", default="", help="accept only this arithmetic")
    add("--max-ulp", type=int, metavar="N", help="also fail an element N ULPs past the correctly rounded value")
    add("--failure-limit", type=int, default=3, metavar="N", help="stop a kernel after N failures (default 3)")
    add("--no-shrink", action="store_true", help="report failures as they were found")
    add("--shard", type=_shard, default=(1, 1), metavar="K/N", help="run every Nth case, from the Kth")
    add("--jobs", type=int, default=1, metavar="N", help="kernels to test at once")
    add("--workers", type=int, metavar="N", help="processes that try each kernel's cases first; 0 for a debugger")
    add("--timeout", type=float, metavar="SECONDS", help="when a small launch counts as hung (default 20)")
    add("--no-far-offsets", action="store_true", help="for kernels that keep 32-bit offsets on purpose")
    add("--save", metavar="DIR", help="save failing cases there as captures")
    for form in ("json", "junit", "html"):
        add(f"--{form}", metavar="FILE", help="write the report to this file, or - for standard output")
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
    try:
        if source in adapters.NAMES:
            if importlib.util.find_spec(source) is None:
                raise InputError(f"{source} is not installed in this environment")
            namespace = vars(importlib.import_module(f".{source}", adapters.__name__))
        elif source.endswith(".py"):
            namespace = _import_file(Path(source).absolute())
        else:
            namespace = vars(importlib.import_module(source))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    return [value for value in namespace.values() if isinstance(value, Kernel)]


def _settings(assignments: list[str], op: str) -> dict[str, list[str]]:
    """Those that the op has."""
    settings: dict[str, list[str]] = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        if name in {"layout", *_native.find_op(op).settings} - {"seed"}:
            settings.setdefault(name, []).append(value)
    return settings


def _select(arguments: argparse.Namespace) -> dict[int, Kernel]:
    """The kernels to run, by their place in the source."""
    op = arguments.op or next(iter((arguments.case or "").split()), None)
    if op is not None:
        _native.find_op(op)
    everything = _load(arguments.source)
    kernels = {
        place: kernel
        for place, kernel in enumerate(everything)
        if op in (None, kernel.op) and fnmatch.fnmatchcase(kernel.name, arguments.kernel)
    }
    if not kernels:
        names = ", ".join(kernel.name for kernel in everything) or "no function declared with @radiance_oracle.kernel"
        raise InputError(f"no kernel is selected; {arguments.source} has {names}")
    for assignment in arguments.set:
        if "=" not in assignment or not any(_settings([assignment], kernel.op) for kernel in kernels.values()):
            raise InputError(f"--set {assignment} is not NAME=VALUE for any setting of the selected kernels")
    return kernels


def _rerun_command(arguments: argparse.Namespace, kernel: Kernel) -> str:
    words = ["python", "-m", "radiance_oracle", "run", arguments.source, "--kernel", glob.escape(kernel.name)]
    for flag, value in {
        "--device": arguments.device,
        "--recipe": arguments.recipe,
        "--max-ulp": arguments.max_ulp,
        "--timeout": arguments.timeout,
    }.items():
        if value not in (None, ""):
            words += [flag, str(value)]
    return shlex.join(words)


def _run_kernel(arguments: argparse.Namespace, kernel: Kernel, on_case: Callable[[str], None]) -> Report:
    described = _native.find_op(kernel.op)
    settings = _native.intersect(described, _settings(arguments.set, kernel.op), {})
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
        save_to=arguments.save,
        rerun_command=_rerun_command(arguments, kernel),
        **options,
    )
    if arguments.source in adapters.NAMES:
        report.notes.insert(0, f"{arguments.source} {importlib.import_module(arguments.source).__version__}")
    return report


def _work(arguments: argparse.Namespace, place: int, parent: Connection) -> None:
    """Sends each case line before it runs, so that a crash has a case, and at last a report or an error."""
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Standard output may carry a report.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        parent.send(_run_kernel(arguments, _load(arguments.source)[place], parent.send))
    except (InputError, NoDevice) as error:
        parent.send(error)


def _run_isolated(arguments: argparse.Namespace, place: int, kernel: Kernel) -> Report:
    reader, writer = _WORKERS.Pipe(duplex=False)
    worker = _WORKERS.Process(target=_work, args=(arguments, place, writer))
    worker.start()
    writer.close()
    case = ""
    try:
        while isinstance(outcome := reader.recv(), str):
            case = outcome
    except EOFError:
        worker.join()
        code = worker.exitcode or 0
        message = f"its process ended: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
        return Report(_native.single_result(kernel.op, kernel.name, case, message, crashed=True))
    worker.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _deliver(report: Report, arguments: argparse.Namespace) -> None:
    forms = {"json": report.to_json, "junit": report.to_junit, "html": report.to_html}
    paths = {form: getattr(arguments, form) for form in forms}
    print(report, end="", file=sys.stderr if "-" in paths.values() else sys.stdout)
    for form, path in paths.items():
        if path == "-":
            print(forms[form](), end="")
        elif path is not None:
            try:
                Path(path).write_text(forms[form](), encoding="utf-8")
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from error


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.jobs < 1:
        raise InputError("--jobs must be at least 1")
    if importlib.util.find_spec("torch") is None:
        raise InputError("running Python kernels needs torch, which is not installed in this environment")
    kernels = _select(arguments)
    if arguments.list:
        print(*(f"{kernel.name:<40}{kernel.op}" for kernel in kernels.values()), sep="\n")
        return 0
    # So that the workers are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        report = Report.joined(pool.map(lambda place: _run_isolated(arguments, place, kernels[place]), kernels))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in _WORKERS.active_children():
            worker.kill()
    _deliver(report, arguments)
    return report.exit_code
