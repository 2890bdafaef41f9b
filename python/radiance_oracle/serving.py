"""Plays serving schedules against Python kernels that carry state from call to call."""

from __future__ import annotations

import os
from typing import Any

from . import _native
from ._native import InputError
from .declare import Kernel, Values, declared, kernel, narrowing
from .progress import Show, shown
from .report import Accept, Report, entries_of, warn_under_pytest
from .runner import Device, Location, perform


def scenario(
    *kernels: Kernel,
    device: Device = None,
    cases: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    case: str = "",
    model: Location | None = None,
    tp: int | None = None,
    accept: Accept = (),
    shrink: bool = True,
    shard: tuple[int, int] | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    progress: bool | Show = True,
    rerun_command: str = "",
    **settings: Values,
) -> Report:
    """Runs declared kernels through prefill, decode, rollback and the reuse of slots and blocks, judging each step.

    Args:
        cases: How many schedules each line-up of kernels gets: by default 20, or 3 with `model`.
        steps: The most steps in a schedule, by default 24.
        case: Run this schedule instead: the text of a schedule file, or a failure's `shrunk`.
        **settings: The values that the kernels keep to. Each kernel takes the settings that its op has.

    The other arguments are those of `run`.
    """
    members, assignments = [], {}
    for each in declared(kernels):
        described = _native.find_op(each.op)
        own = {}
        for name, values in settings.items():
            spelt = [f"{key}={value}" for key, listed in narrowing(each.op, {name: values}).items() for value in listed]
            if _native.CaseChoice(assignments=spelt).narrowing(described):
                own[name], assignments[name] = values, spelt
        members.append(kernel(each.op, name=None, recipe="", laws=(), far_offsets=True, **own)(each))
    for name in settings.keys() - assignments.keys():
        raise InputError(f"none of the kernels has a setting {name!r}; `radiance-diff ops OP` lists them")
    choice: dict[str, Any] = {
        "cases": cases,
        "seed": seed,
        "tp": tp,
        "model": os.fspath(model or ""),
        "shard": "/".join(map(str, shard or ())),
        # Beside a given schedule, they are only declarations.
        "assignments": [] if case else [text for spelt in assignments.values() for text in spelt],
        "skips_shrinking": not shrink,
    }
    arguments = steps, case, entries_of(accept), rerun_command
    return warn_under_pytest(
        perform(
            lambda session, hooks: session.scenario(_native.CaseChoice(**choice), *arguments, *hooks),
            members,
            device,
            workers,
            timeout,
            [shown(progress, "scenario")],
        )
    )


def assert_scenario(*kernels: Kernel, **options: Any) -> Report:
    """Does what `scenario` does, and raises AssertionError with the whole report unless it is ok."""
    __tracebackhide__ = True
    report = scenario(*kernels, **options)
    if not report.ok:
        raise AssertionError(report.complaint())
    return report
