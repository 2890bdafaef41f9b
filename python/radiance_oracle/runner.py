"""Runs Python kernels on generated cases and on captures. The cases and the verdicts are the C++ library's."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._native import Decline, InputError
from .declare import Function, Kernel, Values, kernel, narrowing
from .progress import Progress
from .report import Report

if TYPE_CHECKING:
    import torch

    from .harness import Harness

Device: TypeAlias = "str | torch.device | None"
Location: TypeAlias = str | os.PathLike[str]

_PREFILL_TOKENS = 3296


def _harness(
    kernels: Sequence[Kernel], device: Device, workers: int | None, timeout: float | None, *, learns: bool
) -> contextlib.AbstractContextManager[Harness]:
    # Imported here because the rest of the package works without torch.
    from .harness import open_harness

    if workers is not None and workers < 0:
        raise InputError(f"workers must be at least 0, not {workers}")
    if timeout is not None and not timeout > 0:
        raise InputError(f"timeout must be above 0 seconds, not {timeout}")
    return open_harness(kernels, device, workers, timeout, learns=learns)


def _require_positive(**numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and number < 1:
            raise InputError(f"{name} must be at least 1, not {number}")


def _preset(
    op: str, model: str | None, tp: int | None, tokens: int, settings: Mapping[str, Values]
) -> dict[str, list[str]]:
    if model is None:
        if tp is not None:
            raise InputError("tp goes with model")
        return {}
    described = _native.find_op(op)
    open_settings = {"layout", *described.settings} - narrowing(op, settings).keys()
    preset = _native.preset(described, model, tp or 1, tokens)
    return {name: values for name, values in preset.items() if name in open_settings}


def _save_failures(report: Report, harness: Harness, folder: Location) -> None:
    """Saves each shrunk case, or else the first failure. A baseline's results go into a file of their own."""
    for result in [result for result in report.failures if result.shrunk] or report.failures[:1]:
        line = result.shrunk or result.case
        digest = hashlib.sha256(f"{result.kernel} {line}".encode()).hexdigest()[:10]
        for binding, suffix in zip(harness.bindings, ("", "-baseline"), strict=False):
            path = Path(folder, f"{result.op}-{digest}{suffix}.h5").absolute()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                harness.perform(
                    functools.partial(
                        _native.Session.record, kernel=binding.native(), case=line, path=str(path), meta={}
                    )
                )
                report.notes.append(f"case={line!r} is saved as {path}")
            except (OSError, InputError, Decline) as error:
                report.notes.append(f"case={line!r} could not be saved: {error}")


def run(
    op: str,
    function: Function,
    *,
    device: Device = None,
    cases: int | None = None,
    seed: int = 0,
    case: str | None = None,
    model: str | None = None,
    tp: int | None = None,
    same_bits_as: Function | None = None,
    recipe: str = "",
    laws: Sequence[str] = (),
    far_offsets: bool = True,
    max_ulp: int | None = None,
    failure_limit: int = 3,
    shrink: bool = True,
    shard: tuple[int, int] = (1, 1),
    workers: int | None = None,
    timeout: float | None = None,
    save_to: Location | None = None,
    progress: bool = True,
    on_case: Callable[[str], None] | None = None,
    rerun_command: str = "",
    **settings: Values,
) -> Report:
    """Generates cases of `op`, calls `function` on each, judges the results and shrinks failures.

    Args:
        device: "cpu", "cuda" or "cuda:N". By default the GPU, if torch has one.
        cases: How many to generate: by default 100, or 3 with `model`.
        seed: Selects another series of cases.
        case: Run this one case line instead.
        model: Use the shapes and pitches of this model, on one of `tp` ranks, with a prefill of `tokens`.
        same_bits_as: Compare with this kernel, bit for bit, instead of with the reference.
        recipe: As for `kernel`.
        laws: As for `kernel`.
        far_offsets: As for `kernel`.
        max_ulp: Also fail an element this many ULPs past the correctly rounded value.
        failure_limit: Stop after this many failures.
        shrink: Whether to look for the smallest case that fails in the same way.
        shard: (K, N) runs every Nth case, from the Kth.
        workers: How many processes try each case before this one does, so that a crash or a hang costs only that
            case. By default one per spare core, up to 8. With 0 there is no such protection, as a debugger wants.
        timeout: The seconds after which a small launch counts as hung, by default 20. Compiling does not count.
        save_to: A folder in which to save failing cases as captures.
        progress: Whether a long run reports to standard error.
        on_case: Called with each case line before the case is tried.
        rerun_command: Printed with each failure, followed by `--case LINE`.
        **settings: The values that cases keep to, as for `kernel`.

    Raises:
        InputError: For an unknown op, setting or value.
        NoDevice: If `device` is absent.
    """
    _require_positive(cases=cases, tp=tp, failure_limit=failure_limit)
    index, count = shard
    if not 1 <= index <= count:
        raise InputError(f"shard must be (K, N) with K from 1 to N, not {shard}")
    cases = cases or (3 if model else 100)
    # With a model, `tokens` is the length of the prefill, unless the op has an axis of that name.
    is_prefill = model is not None and "tokens" not in _native.find_op(op).settings
    tokens = int(str(settings.pop("tokens", _PREFILL_TOKENS))) if is_prefill else _PREFILL_TOKENS
    preset = _preset(op, model, tp, tokens, settings)
    declare = kernel(op, name=None, recipe=recipe, laws=laws, far_offsets=far_offsets, **settings)
    kernels = [declare(function), *([] if same_bits_as is None else [declare(same_bits_as)])]
    with (
        _harness(kernels, device, workers, timeout, learns=case is None) as harness,
        contextlib.closing(Progress(kernels[0].name, len(range(index - 1, cases, count)), enabled=progress)) as shown,
    ):

        def job(session: _native.Session) -> str:
            reaches_far = harness.isolation.reaches_far
            options = _native.RunOptions(
                cases, seed, preset, reaches_far, max_ulp, failure_limit, shrink, index, count, rerun_command
            )
            candidate, *baseline = (binding.native(harness.isolation.narrowing) for binding in harness.bindings)
            return session.run(candidate, next(iter(baseline), None), options, case, shown)

        report = Report(harness.perform(job, on_case), harness.notes())
        if any("overflows 32 bits" in note for result in report.failures for note in result.details["notes"]):
            report.notes.append("a kernel that keeps 32-bit offsets on purpose declares far_offsets=False")
        if save_to is not None:
            _save_failures(report, harness, save_to)
    return report


def assert_correct(op: str, function: Function, **options: Any) -> Report:
    """Does what `run` does, and raises AssertionError with the whole report unless it is ok.

    Under pytest, failing cases are saved in $RADIANCE_FAILURES, or else in ./radiance-failures.
    """
    __tracebackhide__ = True
    if "PYTEST_CURRENT_TEST" in os.environ:
        options.setdefault("save_to", os.environ.get("RADIANCE_FAILURES", "radiance-failures"))
    report = run(op, function, **options)
    if not report.ok:
        raise AssertionError(f"{op}: {'the kernel is wrong' if report.failures else 'nothing was shown'}\n{report}")
    return report


def assert_same_bits(op: str, baseline: Function, candidate: Function, **options: Any) -> Report:
    """Raises AssertionError unless both kernels give the same bits on every case. Takes the options of `run`."""
    __tracebackhide__ = True
    return assert_correct(op, candidate, same_bits_as=baseline, **options)


def replay(
    op: str,
    function: Function,
    *paths: Location,
    device: Device = None,
    recipe: str = "",
    workers: int | None = None,
    timeout: float | None = None,
) -> Report:
    """Runs a kernel on the recorded inputs and strides of each capture of `op` among files and folders."""
    names = [os.fspath(path) for path in paths]
    with _harness([kernel(op, recipe=recipe)(function)], device, workers, timeout, learns=False) as harness:
        return Report(harness.perform(lambda session: session.replay(harness.bindings[0].native(), names)))


def record(op: str, function: Function, case: str, path: Location, *, device: Device = None, **meta: object) -> None:
    """Runs a kernel on one case line and saves the call as an HDF5 capture, with `meta` as its provenance."""
    provenance = {name: str(value) for name, value in meta.items()}
    with _harness([kernel(op)(function)], device, 0, None, learns=False) as harness:
        harness.perform(lambda session: session.record(harness.bindings[0].native(), case, os.fspath(path), provenance))
