"""Lets a new process import what this one has imported, as it is now, however modules and imports were patched."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import types
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

_NEVER_COPIED = {*sys.stdlib_module_names, "__main__", "__mp_main__", __package__}


@functools.cache
def _installed_in(folder: str) -> set[str]:
    records = [record.read_text(encoding="utf-8") for record in Path(folder).glob("*.dist-info/RECORD")]
    return {os.path.join(folder, line.partition(",")[0]) for record in records for line in record.splitlines()}


def is_installed(file: str) -> bool:
    """Also true of what `pip install --target` put in a folder."""
    return "-packages/" in file or any(file in _installed_in(folder) for folder in sys.path if file.startswith(folder))


def _changeable(contents: dict[str, Any], users: Container[str]) -> dict[str, Any]:
    """What a test may have set: a function of the user's, or a constant. Other state is the module's own business."""
    is_torch, is_local = contents["__name__"].partition(".")[0] == "torch", not is_installed(contents["__file__"])
    return {
        name: value
        for name, value in contents.items()
        if (type(value) is types.FunctionType and value.__globals__.get("__name__") in users)
        or (type(value) in (bool, int, float, str) and name[0] != "_" and (is_local or name.isupper()) and not is_torch)
    }


class ModuleCopies(importlib.abc.Loader):
    """A finder for sys.meta_path. It knows each module's file or, for a stand-in that has none, its contents."""

    def __init__(self, users: Container[str], dumps: Callable[..., bytes]) -> None:
        self._files: dict[str, tuple[str, list[str] | None]] = {}
        self._changes: dict[str, bytes] = {}
        self._stand_ins: dict[str, bytes] = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _NEVER_COPIED:
                continue
            contents = dict(vars(module)) if isinstance(module, types.ModuleType) else {}
            file, folders = contents.get("__file__") or "", contents.get("__path__")
            if os.path.isfile(file) and contents["__name__"] == name:
                self._files[name] = file, None if folders is None else list(folders)
                if name not in users and (changes := _changeable(contents, users)):
                    self._changes[name] = dumps(changes)
            elif isinstance(folders, list | None) and not name.startswith("torch."):
                own = {
                    key: held for key, held in contents.items() if held is not sys.modules.get(f"{name}.{key}", self)
                }
                parts = type(module), own | {"__spec__": None, "__loader__": None}
                # Extension modules leave such entries too, and put them back when they are imported.
                with contextlib.suppress(Exception):
                    self._stand_ins[name] = dumps(module) if os.path.isfile(file) or not own else dumps(parts, module)

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._changes.keys() & sys.modules.keys():
            self._change(name, sys.modules[name])

    def _change(self, name: str, module: types.ModuleType) -> None:
        vars(module).update(pickle.loads(self._changes[name]))

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return importlib.machinery.ModuleSpec(name, self, is_package=True) if name in self._stand_ins else None
        file, folders = self._files[name]
        spec: Any = importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
        if spec and name in self._changes:
            run = spec.loader.exec_module

            def run_and_change(module: types.ModuleType) -> None:
                run(module)
                self._change(name, module)

            spec.loader.exec_module = run_and_change
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        copy = pickle.loads(self._stand_ins[module.__name__])
        if isinstance(copy, tuple):
            vars(module).update(copy[1], __spec__=module.__spec__)
            module.__class__ = copy[0]
        else:
            sys.modules[module.__name__] = copy
