"""Runs a task in a fork of a process that has imported torch but has never opened a GPU.

Multiprocessing's fork server would do, but that it runs the user's script again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any

_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as server, torch; server.serve(int(sys.argv[1]))"

# Starting one takes seconds, so they are kept for later tasks. Each ends when its connection closes.
_idle: list[tuple[subprocess.Popen[bytes], Connection]] = []
busy: set[int] = set()
"""Their process groups."""
os.register_at_fork(after_in_child=_idle.clear)


class Ended(Exception):
    """The task's process ended without an answer."""


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command, null = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)], subprocess.DEVNULL
        # A session of its own keeps Ctrl-C from it.
        return subprocess.Popen(command, -1, None, null, null, pass_fds=[theirs.fileno()], start_new_session=True), ours


def call(task: bytes, *hooks: Callable[..., object]) -> Any:
    """Calls the pickled `task` with stand-ins for the hooks, which are called in this process."""
    process, server = _idle.pop() if _idle else _start()
    busy.add(process.pid)
    answers: list[Any] = []
    try:
        for descriptor in (1, 2):
            reduction.send_handle(server, descriptor, process.pid)
        server.send((os.getcwd(), dict(os.environ), sys.path, task, len(hooks)))
        while not isinstance(message := server.recv(), Ended):
            (*hooks, answers.append)[message[0]](*message[1:])
        _idle.append((process, server))
    except BaseException as error:
        with server, process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, EOFError | ConnectionError):
            raise
        message = Ended("the process that starts it has ended")
    finally:
        busy.remove(process.pid)
    if isinstance(answer := next(iter(answers), message), BaseException):
        raise answer
    return answer


def serve(descriptor: int) -> None:
    """Each task has a fork of its own, so that it leaves nothing to the next."""
    caller = Connection(descriptor)
    with contextlib.suppress(BaseException):
        while child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            caller.send(Ended(signal.strsignal(-code) if code < 0 else f"exit code {code}"))
        for stream in (1, 2):
            os.dup2(reduction.recv_handle(caller), stream)
        folder, environment, sys.path[:], task, count = caller.recv()
        *hooks, answer = [functools.partial(lambda *words: caller.send(words), number) for number in range(count + 1)]
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        try:
            answer(pickle.loads(task)(*hooks))
        except BaseException as error:
            answer(error)
        sys.stdout.flush()
    # Tearing torch down would keep the caller waiting.
    os._exit(0)
