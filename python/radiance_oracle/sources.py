"""Finds the kernels of an adapter, a module or a file."""

from __future__ import annotations

import dataclasses
import faulthandler
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path

from . import adapters
from ._native import InputError, NoDevice
from .declare import Kernel


def _import_file(path: Path) -> dict[str, object]:
    """Under its own name, by which a worker can import it too."""
    sys.path.insert(0, str(path.parent))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(path.stem, loader))
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)
    loader.exec_module(module)
    return vars(module)


def load(source: str) -> list[Kernel]:
    """Never in the command's own process, which the module could end."""
    faulthandler.enable()
    # Standard output may carry a report.
    os.dup2(2, 1)
    try:
        if source in adapters.NAMES:
            if importlib.util.find_spec(source) is None:
                raise InputError(f"{source} is not installed in this environment")
            modules = (found.name for found in pkgutil.iter_modules(adapters.__path__))
            namespace: dict[str, object] = {
                f"{module}.{name}": value
                for module in modules
                if module.partition("_")[0] == source
                for name, value in vars(importlib.import_module(f".{module}", adapters.__name__)).items()
            }
        elif source.endswith(".py"):
            namespace = _import_file(Path(source).absolute())
        else:
            namespace = vars(importlib.import_module(source))
    except InputError:
        raise
    except SystemExit as error:
        raise NoDevice(f"{source} exits when it is imported ({error.code}), so no kernel was run") from None
    except Exception as error:
        raise InputError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    kernels: dict[str, Kernel] = {}
    for variable, value in namespace.items():
        if isinstance(value, Kernel) and value not in kernels.values():
            # Under one name, a kernel that passed would cover for one that showed nothing.
            name = f"{value.name}.{variable}" if value.name in kernels else value.name
            kernels[name] = dataclasses.replace(value, name=name)
    return list(kernels.values())
