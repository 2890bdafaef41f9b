"""Hooks a package's functions as their module is loaded, before anyone can import them from it."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import json
import os
import sys
import types
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from .recorder import Recorder, process
from .status import SETTINGS_VARIABLE, Settings
from .watcher import Watcher, hooked, is_hooked

if TYPE_CHECKING:
    from .bindings.binding import Binding

# Those that bindings name. The bindings themselves cannot be loaded before torch.
PACKAGES = ("vllm", "sglang", "fla", "transformers", "transformers_modules")
TRITON_KERNELS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}
GRAPHS = {"torch.cuda.graphs": ("CUDAGraph", "replay"), "torch._inductor.output_code": ("CompiledFxGraph", "__call__")}


class ImportHook:
    def __init__(self, watcher: Watcher, modules: Sequence[str]) -> None:
        self._watcher = watcher
        self._modules = modules
        self._has_torch = False
        self._sites: list[tuple[Any, str, Binding, Any, types.ModuleType]] = []
        watcher.before_step.append(self._hook_replacements)

    def _is_named(self, module: str) -> bool:
        return any(fnmatchcase(module, glob) for glob in self._modules)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_of_torch = name == "torch" or name in TRITON_KERNELS or name in GRAPHS
        if not (is_of_torch or name.partition(".")[0] in PACKAGES or self._is_named(name)):
            return None
        finders = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader = spec.loader

        def load_and_hook(module: types.ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            with self._watcher.guard():
                self.hook(module)

        loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec

    def hook(self, module: types.ModuleType) -> None:
        name = module.__name__
        if name in TRITON_KERNELS:
            self._watcher.watch_launches(getattr(module, TRITON_KERNELS[name]))
        elif name in GRAPHS:
            self._watcher.watch_compiled(getattr(module, GRAPHS[name][0]), GRAPHS[name][1])
        elif name == "torch":
            from .torch_hooks import watch_torch

            self._has_torch = True
            watch_torch(self._watcher)
        elif self._has_torch:
            from . import bindings

            for owner, attribute, binding in bindings.sites_in(module, self._is_named(name)):
                original = vars(owner)[attribute]
                binding.prepare(original)
                if binding.kind == "function":
                    self._sites.append((owner, attribute, binding, original, module))
                    self._wrap(*self._sites[-1])
                elif binding.kind == "patch":
                    setattr(owner, attribute, binding.plan(original))

    @staticmethod
    def _wrap(owner: Any, attribute: str, binding: Binding, original: Any, module: types.ModuleType) -> None:
        current = inspect.getattr_static(owner, attribute, None)
        if callable(current) and not is_hooked(current):
            plan = functools.partial(binding.plan_by_name, original, module)
            place = module.__name__, attribute if owner is module else f"{owner.__name__}.{attribute}"
            setattr(owner, attribute, hooked(current, plan, is_stage=binding.is_stage, original=original, place=place))

    def _hook_replacements(self) -> None:
        """What a program or a library such as Liger puts in a hooked function's place is the kernel to judge."""
        for site in self._sites:
            self._wrap(*site)


def attach() -> None:
    """Starts recording in this process, as the environment says."""
    if process.recorder is None and SETTINGS_VARIABLE in os.environ:
        settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
        process.recorder = Recorder(settings)
        process.watcher = Watcher(process.recorder)
        hook = ImportHook(process.watcher, settings.modules)
        sys.meta_path.insert(0, hook)
        if "torch" in sys.modules:
            with process.watcher.guard():
                hook.hook(sys.modules["torch"])
