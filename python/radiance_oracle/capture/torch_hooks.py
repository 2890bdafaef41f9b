"""Shows the watcher a program's modules, its torch.ops and the torch functions between them."""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from . import bindings
from .call import Call
from .layers import layer_numbers
from .plan import Unsupported
from .watcher import Watcher

# Torch functions that are a kernel's work. Elementwise operators and copies between kernels are not.
HEAVY = re.compile(
    r"linear|_*r?matmul_*|.*(?<![a-z])(b|add|badd|addb)?mm|einsum|tensordot|conv(\dd|_transpose.*|olution)|.*attention.*"
    r"|.*norm|.*softmax|logsumexp|topk|sort|sum|mean|var|std|cumsum|embedding.*|.*pool\dd|fft_.*|linalg_.*"
)
# The mode is kept from these. Torch's own layers would leave their fast paths, and compiled code be compiled again.
OWN_CODE = ("torch.nn.modules.transformer", "torch.nn.modules.activation", "torch._dynamo", "torch.jit")
TORCH_NAMESPACES = ("aten::", "prim::", "prims::", "profiler::")


@functools.cache
def _is_heavy(name: str) -> bool:
    return HEAVY.fullmatch(name) is not None


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


class Mode(TorchFunctionMode):
    """Sees the torch functions that a module calls itself. Patching those would break TorchScript."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._bindings = bindings.of_torch_functions()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        parent, name = self._watcher.thread.call, getattr(func, "__name__", "")
        if parent is None or parent.is_covered:
            return func(*args, **kwargs)
        if name in self._bindings and not self._watcher.recorder.is_over:
            run, plan = (
                functools.partial(each, *args, **kwargs) for each in (func, self._bindings[name].plan_in_order)
            )
            return self._watcher.watch(Call("torch.nn.functional", name, run, plan))
        result = func(*args, **kwargs)
        if _is_heavy(name):
            first = result[0] if isinstance(result, tuple) and result else result
            parent.has_unknown_work |= isinstance(first, torch.Tensor) and first.is_floating_point()
        return result

    def turned(self, is_on: bool) -> contextlib.AbstractContextManager[Any]:
        if is_on == (_get_current_function_mode() is self):
            return contextlib.nullcontext()
        return self if is_on else _pop_mode_temporarily()


class ModuleHook:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._mode = Mode(watcher)
        self._roots: dict[int, dict[int, int]] = {}
        watcher.without_mode = functools.partial(self._mode.turned, False)

    def call(self, original: Callable[..., Any], module: nn.Module, positional: Any, keywords: Any) -> Any:
        if module._forward_hooks or module._forward_pre_hooks:
            return self._call_beneath_hooks(original, module, positional, keywords)
        return self._watch(module, functools.partial(original, module), positional, keywords)

    def _call_beneath_hooks(self, original: Any, module: nn.Module, positional: Any, keywords: Any) -> Any:
        """A module's own hooks may move, shard or steer its operands, and are no part of its kernel."""
        own, forward = vars(module).get("forward"), module.forward
        if getattr(own, "__self__", None) is self:
            return original(module, *positional, **keywords)

        def restore() -> None:
            if vars(module).get("forward") is shadow:
                vars(module).pop("forward") if own is None else vars(module).update(forward=own)

        def shadow(*positional: Any, **keywords: Any) -> Any:
            restore()
            return self._watch(module, forward, positional, keywords)

        vars(shadow)["__self__"] = self
        vars(module)["forward"] = shadow
        try:
            return original(module, *positional, **keywords)
        finally:
            restore()

    def _watch(self, module: nn.Module, forward: Callable[..., Any], positional: Any, keywords: Any) -> Any:
        watcher = self._watcher
        kind: Any = type(module)

        def run() -> Any:
            call = watcher.thread.call
            if call is None or call.is_covered:
                return forward(*positional, **keywords)
            with self._mode.turned(not kind.__module__.startswith(OWN_CODE)):
                result = forward(*positional, **keywords)
            # Such as dropout outside of training.
            call.has_parts |= bool(positional) and result is positional[0] and not vars(module).get("inplace")
            return result

        call = Call(kind.__module__, kind.__name__, run, weight=lambda: getattr(module, "weight", None))
        is_root, is_repeated = watcher.thread.call is None, False
        with watcher.guard():
            if binding := bindings.of_module(kind):
                call.plan = functools.partial(binding.plan_in_order, module, *positional, **keywords)
            if is_root:
                is_repeated = id(module) in self._roots
                watcher.thread.layers = self._layers_of(module)
                call.is_in_model = bool(watcher.thread.layers)
            layers = watcher.thread.layers
            index = layers.get(id(module), None if layers else vars(module).get("layer_idx"))
            call.layer = index if isinstance(index, int) else None
        return watcher.watch_root(call, call.is_in_model or is_repeated) if is_root else watcher.watch(call)

    def _layers_of(self, root: nn.Module) -> dict[int, int]:
        if id(root) not in self._roots:
            self._roots[id(root)] = layer_numbers(root)
            weakref.finalize(root, self._roots.pop, id(root), None)
        return self._roots[id(root)]


def _watch_op(watcher: Watcher, kind: type, name_of: Callable[[Any], str]) -> None:
    original = kind.__call__

    def call(op: Any, /, *positional: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or name_of(op).startswith(TORCH_NAMESPACES):
            return original(op, *positional, **keywords)
        namespace, _, name = name_of(op).partition("::")
        if watcher.thread.is_tracing:
            raise Unsupported(f"it calls torch.ops.{namespace}.{name}")
        binding = bindings.of_torch_op(namespace, name)
        if not watcher.is_wanted() or (binding is None and watcher.thread.call is None):
            return original(op, *positional, **keywords)
        plan = functools.partial(binding.plan_in_order, *positional, **keywords) if binding else None
        run = functools.partial(original, op, *positional, **keywords)
        with watcher.without_mode():
            return watcher.watch(Call(f"torch.ops.{namespace}", name, run, plan))

    kind.__call__ = call  # type: ignore[method-assign]


def watch_torch(watcher: Watcher) -> None:
    hook = ModuleHook(watcher)
    original: Any = nn.Module._call_impl

    def _call_impl(module: nn.Module, /, *positional: Any, **keywords: Any) -> Any:
        if _is_traced() or not watcher.is_wanted():
            return original(module, *positional, **keywords)
        return hook.call(original, module, positional, keywords)

    nn.Module._call_impl = _call_impl  # type: ignore[method-assign,assignment]
    _watch_op(watcher, torch._ops.OpOverloadPacket, lambda op: op._qualified_op_name)
    _watch_op(watcher, torch._ops.OpOverload, lambda op: op._schema.name)
