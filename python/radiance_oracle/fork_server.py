"""A process that has imported torch but never opens a GPU, so that workers can be forked from it.

Multiprocessing's fork server would do, but that it runs the user's script again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection

import cloudpickle

from . import pickling
from ._native import NoDevice
from .declare import Kernel
from .isolation import Hooks, Job
from .report import Report

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

# Starting one takes seconds, so they are kept for later runs. Each ends when its connection closes.
_idle: list[tuple[subprocess.Popen[bytes], Connection]] = []
os.register_at_fork(after_in_child=_idle.clear)


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
        # A session of its own keeps Ctrl-C from it.
        null = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=null, stdout=null, pass_fds=[theirs.fileno()], start_new_session=True)
    return process, ours


def host(job: Job, kernels: Sequence[Kernel], hooks: Hooks) -> Report:
    """Does what `job.host` does, in a fork of the server. Only workers unpack the functions, which may open a GPU."""
    try:
        functions, imported = pickling.pack([kernel.function for kernel in kernels])
        order = cloudpickle.dumps((job, [dataclasses.replace(kernel, function=print) for kernel in kernels]))
    except Exception as error:
        raise NoDevice(f"{type(error).__name__}: {error}") from error
    process, server = _idle.pop() if _idle else _start()
    try:
        for descriptor in (1, 2):
            reduction.send_handle(server, descriptor, process.pid)
        server.send((os.getcwd(), dict(os.environ), sys.path, order, functions, len(hooks)))
        while isinstance(answer := server.recv(), tuple):
            hooks[answer[0]](*answer[1:])
    except BaseException as error:
        with server, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if isinstance(error, EOFError | ConnectionError):
            raise NoDevice("the process that starts workers has ended") from error
        raise
    _idle.append((process, server))
    if isinstance(answer, BaseException):
        raise answer
    note = f"workers took these from a fresh import, since they cannot be copied: {', '.join(imported)}"
    return Report(answer).noting(note) if imported else Report(answer)


def _serve_job(caller: Connection) -> None:
    for descriptor in (1, 2):
        os.dup2(reduction.recv_handle(caller), descriptor)
    folder, environment, sys.path[:], order, functions, count = caller.recv()
    hooks = [functools.partial(lambda *message: caller.send(message), number) for number in range(count)]
    try:
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        job, kernels = pickle.loads(order)
        caller.send(job.host(kernels, lambda: pickling.unpack(functions), hooks))
    except BaseException as error:
        caller.send(error)


def serve(descriptor: int) -> None:
    """Each job has a fork of its own, so that it leaves nothing to the next."""
    caller = Connection(descriptor)
    while child := os.fork():
        if os.waitpid(child, 0)[1] != 0:
            os._exit(0)
    try:
        _serve_job(caller)
        os._exit(0)
    finally:
        os._exit(1)
