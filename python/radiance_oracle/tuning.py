"""Rations Triton's autotuning in a worker. Each of a run's many shapes would compile every configuration."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from ._native import InputError

NOTE = (
    "some shapes were not autotuned, but each got one configuration, untimed. RADIANCE_TUNE=always tunes each, and "
    "RADIANCE_TUNE=never repeats a failure that a new process does not show"
)
_AUTOTUNER = "triton.runtime.autotuner"
# A tuner may take so many seconds, or this share of its worker's time if that is more.
_FREE_SECONDS = 2.0
_SHARE = 0.05


def mode() -> str:
    word = os.environ.get("RADIANCE_TUNE", "")
    if word not in ("", "always", "never"):
        raise InputError(f"RADIANCE_TUNE is {word!r}, but must be always, never or unset")
    return word


class Ration:
    def __init__(self, mode: str, on_skip: Callable[[], None]) -> None:
        self._on_skip = on_skip
        self._mode = mode
        self._start = time.monotonic()
        self._spent: dict[object, float] = {}
        self._is_enforced = False

    def enforce(self) -> None:
        """Triton is optional, and a kernel may import it as late as its first call."""
        if self._is_enforced or self._mode == "always":
            return
        if _AUTOTUNER in sys.modules or (self._mode == "never" and importlib.util.find_spec("triton")):
            self._is_enforced = True
            module = importlib.import_module(_AUTOTUNER)
            tune = module.Autotuner.run
            module.Autotuner.run = lambda tuner, *args, **kwargs: self._run(tune, tuner, args, kwargs)

    def _run(self, tune: Callable[..., object], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        known, start = len(tuner.cache), time.monotonic()
        has_time = self._spent.setdefault(tuner, getattr(tuner, "bench_time", 0.0)) <= max(
            _FREE_SECONDS, _SHARE * (start - self._start)
        )
        is_due = has_time and self._mode != "never"
        arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        with contextlib.nullcontext() if is_due else _untimed(tuner, arguments):
            result = tune(tuner, *args, **kwargs)
        if len(tuner.cache) > known and is_due:
            self._spent[tuner] += time.monotonic() - start
        elif len(tuner.cache) > known:
            self._on_skip()
        return result


def _untimed(tuner: Any, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[object]:
    """Makes the tuner take the first configuration that launches, from a start that depends only on its key."""
    key = [arguments.get(name) for name in tuner.keys] + [getattr(each, "dtype", 0) for each in arguments.values()]
    first = zlib.crc32(repr(key).encode()) % len(tuner.configs)
    bench = tuner._bench
    has_launched = False

    def launch_once(launch: Callable[[], None], **_: object) -> list[float]:
        nonlocal has_launched
        launch()
        has_launched = True
        return [0.0] * 3

    return mock.patch.multiple(
        tuner,
        create=True,
        configs=tuner.configs[first:] + tuner.configs[:first],
        do_bench=launch_once,
        _bench=lambda *args, **kwargs: [math.inf] * 3 if has_launched else bench(*args, **kwargs),
        # The user's server would take these for timings.
        cache_results=False,
    )
