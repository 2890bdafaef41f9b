"""The radiance-diff program that ships inside the package."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import _native, plugins
from .report import Accept, Report, entries_of, warn_under_pytest

# Beside the compiled module, which an editable install keeps apart from the sources.
PATH = Path(_native.__file__).parent / "bin" / "radiance-diff"


def main() -> None:
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(PATH, [str(PATH), *sys.argv[1:]])


def check(*paths: str | os.PathLike[str], recipe: str = "", max_ulp: int | None = None, accept: Accept = ()) -> Report:
    """Judges captures, or folders of them, as `radiance-diff check` does. Needs neither torch nor a GPU."""
    options = [*([f"--recipe={recipe}"] if recipe else []), *([] if max_ulp is None else [f"--max-ulp={max_ulp}"])]
    options += [f"--accept={entry}" for entry in entries_of(accept)]
    return report_of("check", options, paths)


def report_of(name: str, options: Sequence[str], paths: Sequence[str | os.PathLike[str]]) -> Report:
    """Runs one command of the program."""
    command = [PATH, name, "--json", "-", *options, *(f"--plugin={path}" for path in plugins.loaded), "--", *paths]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if not finished.stdout:
        raise _native.InputError(finished.stderr.strip())
    return warn_under_pytest(Report(finished.stdout))
