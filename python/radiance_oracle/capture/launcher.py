"""The capture command: runs a program with the recorder in each of its Python processes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.resources
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from . import tally
from .files import remove_unfinished
from .status import SETTINGS_VARIABLE, Settings, say
from .weights import stored_bytes

CATALOGUE_NAME = "catalogue.txt"
DEFAULT_MAX_BYTES = 20 * 10**9
# The usual ways to stop a server. Any other death is an accident.
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# These end no process, or cannot be caught.
UNFORWARDED_SIGNALS = {
    *(signal.SIGCHLD, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGURG, signal.SIGWINCH),
    *(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGKILL, signal.SIGSTOP),
}

# Python imports only the first sitecustomize on its path, so this one hands over to the next.
SITECUSTOMIZE = """\
import importlib.util, os, sys

this = sys.modules.pop("sitecustomize")
try:
    import _radiance_capture

    _radiance_capture.attach()
finally:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if importlib.util.find_spec("sitecustomize"):
        import sitecustomize
    else:
        sys.modules["sitecustomize"] = this
"""


def _step_range(text: str) -> tuple[int, int | None]:
    if text.isdecimal():
        return int(text), int(text) + 1
    match = re.fullmatch(r"(\d*):(\d*)", text)
    if match is None or (match[2] and int(match[2]) <= int(match[1] or 0)):
        raise argparse.ArgumentTypeError(f"'{text}' is not A:B with A below B, A:, :B or one step")
    return int(match[1] or 0), int(match[2]) if match[2] else None


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+)([kmgt]?)b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of bytes, such as 500000, 800M or 20G")
    return int(int(match[1]) * 1000 ** " kmgt".index(match[2] or " "))


def _catalogue() -> list[str]:
    """The built-in ops. A zipapp carries their names. A source tree that was not built knows none."""
    if __package__ == "radiance_oracle.capture":
        return [op.name for op in importlib.import_module("radiance_oracle").ops()]
    names = importlib.resources.files(__package__) / CATALOGUE_NAME
    return names.read_text().split() if names.is_file() else []


def _op_glob(text: str) -> str:
    if (ops := _catalogue()) and not any(fnmatchcase(op, text) for op in ops):
        raise argparse.ArgumentTypeError(
            f"{text!a} matches none of {', '.join(ops)}. For an op of your own, use --own-op"
        )
    return text


def _parse(argv: Sequence[str] | None) -> tuple[Settings, list[str]]:
    parser = argparse.ArgumentParser(prog="capture", description="Runs a command and records its kernel calls.")
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="a folder that has no captures yet")
    add("--op", action="append", type=_op_glob, metavar="GLOB", help="only these ops (default: all)")
    add("--own-op", action="append", dest="op", metavar="GLOB", help="the same, for ops that are not built in")
    add("--steps", type=_step_range, default=(0, None), metavar="A:B", help="record steps A to B - 1; the first is 0")
    add("--max-bytes", type=_byte_count, default=DEFAULT_MAX_BYTES, metavar="N", help="end there (default: 20G)")
    add(
        "--module", action="append", default=[], metavar="GLOB", help="also hook vLLM's function names in these modules"
    )
    add("--zipapp", metavar="FILE", help="write this command as one file, such as capture.pyz, and run nothing")
    add("--list", action="store_true", help="show what can be hooked in this environment, and run nothing")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(argv)
    if options.list:
        if importlib.util.find_spec("torch") is None:
            parser.error("this Python has no torch, so nothing can be hooked")
        print(importlib.import_module(".listing", __package__).listing())
        parser.exit()
    if options.zipapp:
        try:
            _write_zipapp(options.zipapp)
        except OSError as error:
            parser.error(f"cannot write {options.zipapp}: {error.strerror}")
        parser.exit()
    if not options.output:
        parser.error("give the folder to record into, with -o")
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give the command to run, after --")
    if shutil.which(command[0]) is None:
        parser.error(f"cannot run {command[0]}: there is no such program")
    folder = Path(options.output).absolute()
    settings = Settings(str(folder), options.op or [], options.steps, options.max_bytes, options.module)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings.claim_folder()
        for stale in folder.glob(tally.FILE_GLOB):
            stale.unlink()
    except OSError as error:
        parser.error(f"cannot write to {folder}: {error.strerror}")
    except ValueError as error:
        parser.error(f"cannot record into {folder}: {error}")
    return settings, command


class Relay:
    """Passes on each signal that would end the launcher and leave the command an orphan."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._child: subprocess.Popen[bytes] | None = None
        self._before = {number: signal.getsignal(number) for number in signal.valid_signals() - UNFORWARDED_SIGNALS}

    def run(self, command: list[str], environment: Mapping[str, str]) -> int:
        # The command inherits an ignored signal, as under nohup, only if it is still ignored here.
        for number, handler in self._before.items():
            if handler != signal.SIG_IGN:
                signal.signal(number, self._forward)
        child = subprocess.Popen(command, env=environment, close_fds=False)
        self._child, early = child, list(self.received)
        for number in self._before:
            signal.signal(number, self._forward)
        for pending in early:
            child.send_signal(pending)
        status = child.wait()
        return status if status >= 0 else 128 - status

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _forward(self, number: int, _: Any) -> None:
        self.received.append(number)
        # A terminal has sent its Ctrl-C to the child too, and a second one would cut a clean shutdown short.
        with contextlib.suppress(OSError):
            if number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(0) == os.getpgrp():
                return
        if self._child is not None:
            self._child.send_signal(number)


def _finish(settings: Settings, exit_code: int, received: Sequence[int]) -> None:
    folder = Path(settings.folder)
    open_calls = remove_unfinished(folder)
    sizes = [file.stat().st_size for file in folder.glob("*.safetensors")]
    megabytes = (sum(sizes) + stored_bytes(folder)) / 1e6
    say(f"recorded {len(sizes)} call{'s' * (len(sizes) != 1)} ({megabytes:.1f} MB) in {folder}")
    death = exit_code - 128
    with settings.status() as status:
        status.finished = True
        if death in signal.valid_signals() - STOP_SIGNALS:
            status.ended = status.ended or f"the command was killed by signal {death}"
        elif open_calls and STOP_SIGNALS & {death, *received}:
            status.skip("in progress when the command was stopped", open_calls)
        elif open_calls:
            status.ended = status.ended or "a process died during a call"
    for reason, count in status.skipped.items():
        say(f"skipped {count} calls: {reason}")
    if unseen := tally.total(folder):
        say(f"not seen: {tally.listed(unseen)}")
    ops = {file.stem.rpartition("-")[2] for file in folder.glob("*.safetensors")}
    for glob in settings.ops:
        if not any(fnmatchcase(op, glob) for op in ops):
            say(f"no recorded call is of the op {glob!a}. `radiance-diff ops` lists the ops' names")
    if status.ended:
        say(f"ended early: {status.ended}")
    elif not sizes and not status.skipped:
        within = " within --op and --steps" if settings.ops or tuple(settings.steps) != (0, None) else ""
        say(f"no hooked function ran{within}. `capture --list` shows what can be hooked")


def _sources() -> dict[str, bytes]:
    """This package's files, be they in a folder or a zipapp."""
    package = importlib.resources.files(__package__)
    files = {file.name: file for file in package.iterdir()}
    files |= {f"bindings/{file.name}": file for file in (package / "bindings").iterdir()}
    return {name: file.read_bytes() for name, file in files.items() if name.endswith(".py")}


def _write_zipapp(path: str) -> None:
    sources = _sources()
    with zipfile.ZipFile(path, "x") as archive:
        archive.writestr("__main__.py", sources["__main__.py"])
        archive.writestr(f"capture/{CATALOGUE_NAME}", " ".join(_catalogue()))
        for name, source in sources.items():
            archive.writestr(f"capture/{name}", source)


def _hook_into(workspace: str, settings: Settings) -> dict[str, str]:
    """Returns an environment in which Python starts the recorder."""
    package = Path(workspace, "_radiance_capture")
    (package / "bindings").mkdir(parents=True)
    for name, source in _sources().items():
        (package / name).write_bytes(source)
    Path(workspace, "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [workspace, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, SETTINGS_VARIABLE: json.dumps(dataclasses.asdict(settings))}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the command's exit code."""
    settings, command = _parse(argv)
    exit_code = 2
    with contextlib.closing(Relay()) as relay, tempfile.TemporaryDirectory(prefix="radiance-capture-") as workspace:
        try:
            exit_code = relay.run(command, _hook_into(workspace, settings))
        except OSError as error:
            say(f"cannot run {command[0]}: {error}")
        try:
            _finish(settings, exit_code, relay.received)
        except OSError as error:
            say(f"ended early: {error}")
    return exit_code
