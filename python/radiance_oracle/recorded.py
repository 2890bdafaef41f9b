"""Records a Python kernel's calls as captures, and runs Python kernels on captures."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence

from . import _native
from .declare import Function, Kernel, declared, kernel
from .progress import Show, shown
from .report import Accept, Report, entries_of, warn_under_pytest
from .runner import Device, Location, perform


def replay_kernels(
    kernels: Sequence[Kernel],
    paths: Sequence[Location],
    *,
    every_file: bool,
    device: Device = None,
    accept: Accept = (),
    workers: int | None = None,
    timeout: float | None = None,
    progress: bool | Show = True,
) -> Report:
    names, accepted = [os.fspath(path) for path in paths], entries_of(accept)
    return perform(
        lambda session, hooks: session.replay(names, accepted, every_file, *hooks),
        kernels,
        device,
        # One is enough, since files are replayed in order.
        1 if workers is None else workers,
        timeout,
        [shown(progress, "replay")],
    )


def replay(
    op: str,
    function: Function,
    *paths: Location,
    device: Device = None,
    recipe: str = "",
    accept: Accept = (),
    workers: int | None = None,
    timeout: float | None = None,
) -> Report:
    """Runs a kernel on the recorded inputs and strides of each capture of `op` among files and folders."""
    kernels = [kernel(op, recipe=recipe)(function)]
    return warn_under_pytest(
        replay_kernels(kernels, paths, every_file=False, device=device, accept=accept, workers=workers, timeout=timeout)
    )


def assert_fixtures(
    path: Location,
    *kernels: Kernel,
    device: Device = None,
    accept: Accept = (),
    workers: int | None = None,
    timeout: float | None = None,
) -> Report:
    """Replays a folder of fixtures, or one, on the declared kernels of each file's op.

    Raises:
        AssertionError: With the whole report, if a result is wrong, if there is no fixture, or if no kernel takes one.
    """
    __tracebackhide__ = True
    report = replay_kernels(
        declared(kernels), [path], every_file=True, device=device, accept=accept, workers=workers, timeout=timeout
    )
    if not report.ok:
        raise AssertionError(f"{os.fspath(path)}: {report.complaint()}")
    return warn_under_pytest(report)


def record(
    op: str,
    function: Function,
    case: str,
    path: Location,
    *,
    device: Device = None,
    workers: int | None = None,
    timeout: float | None = None,
    **meta: object,
) -> None:
    """Runs a kernel on one case line and saves the call as a new capture, with `meta` as its provenance.

    If the kernel raises or crashes, the outputs are saved as they were before, with a warning.
    """
    arguments = case, os.fspath(path), {name: str(value) for name, value in meta.items()}
    report = perform(lambda session, _: session.record(*arguments), [kernel(op)(function)], device, workers, timeout)
    if report.counts["declined"]:
        raise _native.NoDevice(report.results[0].details["notes"][0])
    if report.counts["crashed"]:
        warnings.warn(f"{path} holds no results, since the kernel crashed:\n{report}", stacklevel=2)
