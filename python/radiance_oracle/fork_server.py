"""A process that has imported torch but never opens a GPU, so that workers can be forked from it.

Multiprocessing's fork server would do, but that it runs the user's script again.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from . import pickling, worker
from ._native import InputError, NoDevice
from .memory import TorchMemory

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

# Starting one takes seconds, so they are kept for later runs. Each ends when its connection closes.
_idle: list[tuple[subprocess.Popen[bytes], Connection]] = []
os.register_at_fork(after_in_child=_idle.clear)


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
        # A session of its own keeps Ctrl-C from it.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
        )
    return process, ours


class RemoteRehearsal:
    """Does what _native.Rehearsal does, in a fork server."""

    def __init__(self, memory: TorchMemory, kernels: bytes, workers: int, timeout: float | None) -> None:
        try:
            self._process, self._connection = _idle.pop()
        except IndexError:
            self._process, self._connection = _start()
        self._opening: tuple[Any, ...] | None = (memory, kernels, workers, timeout)
        self._is_in_step = True

    def attempt(self, subjects: Sequence[str], time_scale: float) -> str:
        self._is_in_step = False
        try:
            if self._opening:
                self._connection.send((os.getcwd(), dict(os.environ), sys.path, *self._opening))
                self._opening = None
            self._connection.send((subjects, time_scale))
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            raise NoDevice("the process that starts workers has ended") from error
        self._is_in_step = True
        if isinstance(answer, Exception):
            raise answer
        return str(answer)

    def close(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            if self._is_in_step and not self._opening:
                self._connection.send(None)
                # By then the workers have given back their share of the GPU.
                self._connection.recv()
            if self._is_in_step:
                _idle.append((self._process, self._connection))
                return
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _serve_run(caller: Connection) -> None:
    folder, environment, sys.path[:], memory, kernels, workers, timeout = caller.recv()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with contextlib.closing(worker.rehearsal(memory, lambda: pickling.unpack(kernels), workers, timeout)) as rehearsal:
        while request := caller.recv():
            try:
                caller.send(rehearsal.attempt(*request))
            except (InputError, NoDevice) as error:
                caller.send(error)
    caller.send(None)


def serve(descriptor: int) -> None:
    caller = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            _serve_run(caller)
    # Tearing torch down would keep the caller's pipes open for a while.
    os._exit(0)
