"""Runs Python kernels on generated cases. The cases and the verdicts are the C++ library's."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._native import InputError
from .declare import Function, Kernel, Values, kernel, narrowing
from .progress import Show, shown
from .report import Accept, Report, entries_of, warn_under_pytest

if TYPE_CHECKING:
    import torch

    from .isolation import Hooks

Device: TypeAlias = "str | torch.device | None"
Location: TypeAlias = str | os.PathLike[str]


def perform(
    work: Callable[[_native.Session, Hooks], str],
    kernels: Sequence[Kernel],
    device: Device,
    workers: int | None,
    timeout: float | None,
    hooks: Hooks = (),
) -> Report:
    # Imported here because the rest of the package works without torch.
    from . import isolation, memory

    if workers is not None and workers < 0:
        raise InputError(f"workers must be at least 0, not {workers}")
    if timeout is not None and not timeout > 0:
        raise InputError(f"timeout must be above 0 seconds, not {timeout}")
    # On a GPU, more than 8 only take turns.
    workers = min(len(os.sched_getaffinity(0)), 8) if workers is None else workers
    try:
        return isolation.perform(isolation.Job(work, memory.find_device(device), workers, timeout), kernels, hooks)
    except isolation.NoWorkers as error:
        return Report(_native.single_result(kernels[0].op, kernels[0].name, "", str(error), crashed=False))


def run(
    op: str,
    function: Function,
    *,
    device: Device = None,
    cases: int | None = None,
    budget: str | float | None = None,
    seed: int = 0,
    case: str | Sequence[str] | None = None,
    model: Location | None = None,
    tp: int | None = None,
    same_bits_as: Function | None = None,
    recipe: str = "",
    laws: Sequence[str] = (),
    far_offsets: bool = True,
    max_ulp: int | None = None,
    accept: Accept = (),
    failure_limit: int = 3,
    shrink: bool = True,
    shard: tuple[int, int] = (1, 1),
    workers: int | None = None,
    timeout: float | None = None,
    save_to: Location | None = None,
    progress: bool | Show = True,
    on_case: Callable[[str], None] | None = None,
    rerun_command: str = "",
    **settings: Values,
) -> Report:
    """Generates cases of `op`, calls `function` on each, judges the results and shrinks failures.

    Args:
        device: "cpu", "cuda" or "cuda:N". By default the GPU, if torch has one.
        cases: How many to generate: by default 200, or with `model` one for each of its shapes and batches.
        budget: Keep drawing cases for this long: seconds, or a time such as "10m".
        seed: Selects another series of cases.
        case: Run this case line instead, or these in order and in one process.
        model: Use the shapes and pitches of this model, on one of `tp` ranks, with a prefill of `tokens`. It is a
            built-in name, a Hugging Face config.json, or the folder of one.
        same_bits_as: Compare with this kernel, bit for bit, instead of with the reference.
        recipe: As for `kernel`.
        laws: As for `kernel`.
        far_offsets: As for `kernel`.
        max_ulp: Also fail an element this many ULPs past the correctly rounded value.
        accept: What passes too: "coarse" or a recipe, either of them perhaps after "OP:"; or several of those.
        failure_limit: Stop after this many failures. Coarse results do not count.
        shrink: Whether to look for the smallest case that fails in the same way.
        shard: (K, N) runs every Nth case, from the Kth.
        workers: How many processes run the kernel, so that a crash or a hang costs only that case. By default one per
            core, up to 8. With 0 it runs in this process, where its side effects stay and a debugger can follow it.
        timeout: The seconds after which a small launch counts as hung, by default 20. Compiling does not count.
        save_to: A folder in which to save failing cases as captures.
        progress: Whether a run of over 2 s reports to standard error; or a function to tell instead, of a text and the
            share that is done.
        on_case: Called in this process with each case line, before its verdict is awaited.
        rerun_command: Printed with each failure, followed by `--case LINE`.
        **settings: The values that cases keep to, as for `kernel`.

    Raises:
        InputError: For an unknown op, setting or value.
        NoDevice: If `device` is absent.
    """
    from . import memory

    # With a model, `tokens` is the length of the prefill, unless the op has an axis of that name.
    is_prefill = model is not None and "tokens" in settings.keys() - _native.find_op(op).settings.keys()
    choice: dict[str, Any] = {"tokens": int(str(settings.pop("tokens")))} if is_prefill else {}
    declare = kernel(op, name=None, recipe=recipe, laws=laws, far_offsets=far_offsets, **settings)
    kernels = [declare(function), *([] if same_bits_as is None else [declare(same_bits_as)])]
    choice |= {
        "cases": cases,
        "seed": seed,
        "tp": tp,
        "failure_limit": failure_limit,
        "model": os.fspath(model or ""),
        "budget": "" if budget is None else str(budget),
        "is_on_gpu": memory.find_device(device).type == "cuda",
        "shard": "/".join(map(str, shard)),
        "lines": [case] if isinstance(case, str) else list(case or ()),
        "assignments": [f"{name}={value}" for name, values in narrowing(op, settings).items() for value in values],
        "skips_shrinking": not shrink,
        "skips_far_offsets": not all(each.far_offsets for each in kernels),
    }
    folder = "" if save_to is None else os.path.abspath(save_to)
    accepted = entries_of(accept)

    def work(session: _native.Session, hooks: Hooks) -> str:
        return session.run(_native.CaseChoice(**choice), max_ulp, accepted, rerun_command, folder, *hooks)

    hooks: Hooks = [on_case or str, shown(progress, kernels[0].name)]
    return warn_under_pytest(perform(work, kernels, device, workers, timeout, hooks))


def assert_correct(op: str, function: Function, **options: Any) -> Report:
    """Does what `run` does, and raises AssertionError with the whole report unless it is ok.

    Under pytest, failing cases are saved in $RADIANCE_FAILURES, or else in ./radiance-failures.
    """
    __tracebackhide__ = True
    if "PYTEST_CURRENT_TEST" in os.environ:
        options.setdefault("save_to", os.environ.get("RADIANCE_FAILURES", "radiance-failures"))
    report = run(op, function, **options)
    if not report.ok:
        raise AssertionError(f"{op}: {report.complaint()}")
    return report


def assert_same_bits(op: str, baseline: Function, candidate: Function, **options: Any) -> Report:
    """Raises AssertionError unless both kernels give the same bits on every case. Takes the options of `run`."""
    __tracebackhide__ = True
    return assert_correct(op, candidate, same_bits_as=baseline, **options)
