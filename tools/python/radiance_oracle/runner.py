"""Runs Python kernels on generated cases and on captures. The cases and the verdicts are the C++ library's."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._native import Decline, InputError
from .declare import Function, Values, kernel, narrowing
from .progress import Progress
from .report import Report

if TYPE_CHECKING:
    import torch

    from .binding import Binding

Device: TypeAlias = "str | torch.device | None"
Location: TypeAlias = str | os.PathLike[str]

_PREFILL_TOKENS = 3296


@contextlib.contextmanager
def _bound(
    op: str, functions: Sequence[Function], device: Device, *, learns: bool, **declarations: Any
) -> Iterator[tuple[_native.Session, list[Binding]]]:
    # Imported here because the rest of the package works without torch.
    from .binding import Binding
    from .memory import TorchMemory

    kernels = [kernel(op, **declarations)(function) for function in functions]
    memory = TorchMemory(device)
    with memory.current():
        yield _native.Session(memory), [Binding(declared, memory, learns=learns) for declared in kernels]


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


def _save_failures(report: Report, session: _native.Session, bindings: Sequence[Binding], folder: Location) -> None:
    """Saves each shrunk case, or else the first failure. A baseline's results go into a file of their own."""
    for result in [result for result in report.failures if result.shrunk] or report.failures[:1]:
        line = result.shrunk or result.case
        digest = hashlib.sha256(f"{result.kernel} {line}".encode()).hexdigest()[:10]
        for binding, suffix in zip(bindings, ("", "-baseline"), strict=False):
            path = Path(folder, f"{result.op}-{digest}{suffix}.h5").absolute()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                session.record(binding.native(), line, str(path), {})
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
    max_ulp: int | None = None,
    failure_limit: int = 3,
    shrink: bool = True,
    shard: tuple[int, int] = (1, 1),
    save_to: Location | None = None,
    progress: bool = True,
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
        max_ulp: Also fail an element this many ULPs past the correctly rounded value.
        failure_limit: Stop after this many failures.
        shrink: Whether to look for the smallest case that fails in the same way.
        shard: (K, N) runs every Nth case, from the Kth.
        save_to: A folder in which to save failing cases as captures.
        progress: Whether a long run reports to standard error.
        rerun_command: Printed with each failure, followed by `--case LINE`.
        **settings: The values that cases keep to, as for `kernel`.

    Raises:
        InputError: For an unknown op, setting or value.
        NoDevice: If `device` is absent.
    """
    from .binding import Relearned

    _require_positive(cases=cases, tp=tp, failure_limit=failure_limit)
    index, count = shard
    if not 1 <= index <= count:
        raise InputError(f"shard must be (K, N) with K from 1 to N, not {shard}")
    cases = cases or (3 if model else 100)
    # With a model, `tokens` is the length of the prefill, unless the op has an axis of that name.
    is_prefill = model is not None and "tokens" not in _native.find_op(op).settings
    tokens = int(str(settings.pop("tokens", _PREFILL_TOKENS))) if is_prefill else _PREFILL_TOKENS
    preset = _preset(op, model, tp, tokens, settings)
    options = _native.RunOptions(cases, seed, preset, max_ulp, failure_limit, shrink, index, count, rerun_command)
    functions = [function] if same_bits_as is None else [function, same_bits_as]
    with (
        _bound(op, functions, device, learns=case is None, recipe=recipe, laws=laws, **settings) as (session, bindings),
        contextlib.closing(Progress(bindings[0].name, len(range(index - 1, cases, count)), enabled=progress)) as shown,
    ):
        text = None
        while text is None:
            baseline = None if same_bits_as is None else bindings[1].native()
            with contextlib.suppress(Relearned):
                text = session.run(bindings[0].native(), baseline, options, case, shown)
        report = Report(text, [note for binding in bindings for note in binding.notes()])
        if save_to is not None:
            _save_failures(report, session, bindings, save_to)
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


def replay(op: str, function: Function, *paths: Location, device: Device = None, recipe: str = "") -> Report:
    """Runs a kernel on the recorded inputs and strides of each capture of `op` among files and folders."""
    with _bound(op, [function], device, learns=False, recipe=recipe) as (session, (binding,)):
        return Report(session.replay(binding.native(), [os.fspath(path) for path in paths]))


def record(op: str, function: Function, case: str, path: Location, *, device: Device = None, **meta: object) -> None:
    """Runs a kernel on one case line and saves the call as an HDF5 capture, with `meta` as its provenance."""
    with _bound(op, [function], device, learns=False) as (session, (binding,)):
        session.record(binding.native(), case, os.fspath(path), {name: str(value) for name, value in meta.items()})
