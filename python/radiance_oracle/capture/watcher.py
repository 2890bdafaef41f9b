"""Follows the tree of a program's calls. The outermost that is one op is recorded, and an unknown leaf is counted."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from .call import Call
from .plan import Plan, Unsupported
from .recorder import WARM_UP_FUNCTIONS, Recorder, calling_frames, process
from .tally import Tally

Function = TypeVar("Function", bound=Callable[..., Any])

vars(process).setdefault("watcher", None)


# The parent of calls that are not watched: those of a warm-up, of steps that were not asked for, and the hook's own.
UNWATCHED = Call("", "", lambda: None, is_covered=True)


class Thread(threading.local):
    call: Call | None = None
    is_tracing = False
    layers: Mapping[int, int] = {}
    """Those of the model that is running."""


def _has_data(plan: Plan) -> bool:
    tensors: list[Any] = [tensor for tensor in plan.inputs.values() if tensor is not None]
    if any(tensor.is_meta or tensor._python_dispatch for tensor in tensors):
        raise Unsupported("an operand is no plain tensor")
    return not tensors or tensors[0].numel() > 0


def _is_warming_up() -> bool:
    return any(frame.f_code.co_name in WARM_UP_FUNCTIONS for frame in calling_frames())


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.thread = Thread()
        self.before_step: list[Callable[[], None]] = []
        self.without_mode: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        """Hides a block from the mode that watches torch's functions."""
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self.tally = Tally(self.recorder.settings.folder)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Nothing that goes wrong in the hook reaches the program, and none of its own calls is watched."""
        try:
            with self.within(UNWATCHED):
                yield
        except Exception as error:
            error.__traceback__ = None  # As in Recorder._guard.
            self.recorder.skip(f"the hook failed: {error!r:.200}")

    @contextlib.contextmanager
    def within(self, call: Call) -> Iterator[None]:
        parent, self.thread.call = self.thread.call, call
        try:
            yield
        finally:
            self.thread.call = parent

    def is_wanted(self, is_stage: bool = False) -> bool:
        parent = self.thread.call
        return not self.recorder.is_over and (
            parent is None or not parent.is_covered or (is_stage and parent is not UNWATCHED)
        )

    def watch_root(self, call: Call, ends_step: bool) -> Any:
        """For a module or a graph that no other has called."""
        is_watched = False
        with self.guard():
            if not _is_warming_up():
                if call.is_in_model:
                    self.recorder.clock.start_model()
                is_watched = not call.is_in_model or self.recorder.is_in_range() or "step" in self.recorder.clock.marked
                for action in self.before_step:
                    action()
        if not is_watched:
            with self.within(UNWATCHED):
                return call.run()
        result = self.watch(call)
        if ends_step and self.recorder.is_in_range():
            self.tally.warn_if_empty(self.recorder.settings.ops)
        return result

    def watch(self, call: Call) -> Any:
        parent = self.thread.call
        if parent is not None:
            call.is_covered, call.is_in_model = parent.is_covered, parent.is_in_model
            call.layer = parent.layer if call.layer is None else call.layer
        is_planned = call.plan is None

        def plan() -> list[Plan]:
            nonlocal is_planned
            is_planned = True
            with self.within(UNWATCHED):
                plans = call.plan() if call.plan else []
                call.is_covered, plans = call.is_covered or bool(plans), list(filter(_has_data, plans))
            self.tally.has_recorded |= any(self.recorder.settings.wants(each.op) for each in plans)
            return plans

        self.thread.call = call
        try:
            if call.plan is None:
                return call.run()
            with self.without_mode():
                return self.recorder.call(call, plan)
        finally:
            self.thread.call = parent
            if is_planned:
                self._count(call, parent)

    def watch_launches(self, kind: Any) -> None:
        """`kind` is a class of Triton's kernels."""
        original = kind.run

        @functools.wraps(original)
        def run(kernel: Any, /, *positional: Any, **keywords: Any) -> Any:
            if self.thread.is_tracing:
                raise Unsupported("it launches a Triton kernel")
            if self.thread.call is None or not self.is_wanted():
                return original(kernel, *positional, **keywords)
            launch = functools.partial(original, kernel, *positional, **keywords)
            return self.watch(Call(kernel.fn.__module__, kernel.fn.__name__, launch))

        kind.run = run

    def watch_compiled(self, kind: Any, method: str) -> None:
        """`kind` is a class of compiled or captured graphs, whose kernels run with no Python."""
        original = getattr(kind, method)

        @functools.wraps(original)
        def run(*positional: Any, **keywords: Any) -> Any:
            if not self.is_wanted():
                return original(*positional, **keywords)
            launch = functools.partial(original, *positional, **keywords)
            call = Call(kind.__module__, kind.__name__, launch, has_unknown_work=True)
            return self.watch(call) if self.thread.call else self.watch_root(call, ends_step=True)

        setattr(kind, method, run)

    def _count(self, call: Call, parent: Call | None) -> None:
        if parent is not None:
            parent.has_parts = True
        if self.recorder.is_in_range():
            is_unseen = not call.is_covered and (call.has_unknown_work or not call.has_parts)
            if is_unseen and (call.is_in_model or not _is_warming_up()):
                self.tally.not_seen[f"{call.package}.{call.name}"] += 1
            layer = self.recorder.clock.marked.get("layer", call.layer)
            if layer is not None:
                self.tally.layers.add(layer)
        if parent is None:
            with self.guard():
                self.tally.save(self.recorder.rank or 0)


def _skip_compiled(name: str) -> bool:
    if process.recorder is not None:
        process.recorder.skip(f"{name}: it ran under torch.compile, where only its tracing is counted")
    return True


# What torch.compiler.assume_constant_result does, without importing torch: the compiler calls the function in earnest,
# and leaves it out of the graph.
vars(_skip_compiled)["_dynamo_marked_constant"] = True


def named(signature: inspect.Signature, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    bound = signature.bind(*positional, **keywords)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name)
    return arguments


def hooked(
    function: Function,
    plan: Callable[[dict[str, Any]], list[Plan]],
    *,
    is_stage: bool,
    original: Any = None,
    place: tuple[str, str] | None = None,
) -> Function:
    """`plan` takes the arguments by name. `original` gives those names, if `function` is a replacement for it."""
    original = function if original is None else original
    package, name = place or (function.__module__, getattr(function, "__name__", type(function).__name__))
    signature = functools.cache(lambda: inspect.signature(getattr(original, "forward", original)))

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def wrapper(*positional: Any, **keywords: Any) -> Any:
        import torch

        # While torch.compile traces, tensors hold no data.
        is_compiled = torch.compiler.is_compiling() and _skip_compiled(name)
        if is_compiled or process.watcher is None or not process.watcher.is_wanted(is_stage):
            return function(*positional, **keywords)

        def arguments() -> dict[str, Any]:
            return named(signature(), positional, keywords)

        def weight() -> Any:
            return next((value for key, value in arguments().items() if key in ("weight", "A_log")), None)

        run = functools.partial(function, *positional, **keywords)
        return process.watcher.watch(Call(package, name, run, lambda: plan(arguments()), weight))

    vars(wrapper)["_radiance_hook"] = id(wrapper)
    return cast(Function, wrapper)


def is_hooked(function: Any) -> bool:
    """A wrapper of the program's own may have copied the mark."""
    return getattr(function, "_radiance_hook", None) == id(function)
