"""Pickles kernels for a worker that was not forked from their process."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import io
import linecache
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from .declare import Kernel

_Source = tuple[str, list[str]]


def _extension(name: str, path: str) -> types.ModuleType:
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, importlib.machinery.ExtensionFileLoader(name, path), origin=path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])  # type: ignore[union-attr]
    return sys.modules[name]


def _symbol(library: ctypes.CDLL, name: str, arguments: Any, result: Any) -> Any:
    function = getattr(library, name)
    function.argtypes, function.restype = arguments, result
    return function


def _library(kind: type[ctypes.CDLL], path: str, signatures: dict[str, tuple[Any, Any]]) -> ctypes.CDLL:
    library = kind(path)
    for name, signature in signatures.items():
        _symbol(library, name, *signature)
    return library


def _parts_of_symbol(symbol: Any) -> tuple[Any, ...]:
    """A function that is in no library, such as a callback, has no name."""
    return symbol._objects["0"], symbol.__name__, symbol.argtypes, symbol.restype


def _parts_of_jitted(jitted: Any) -> tuple[Any, ...]:
    path = jitted.fn.__code__.co_filename
    kept = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return type(jitted), jitted.fn, (path, linecache.getlines(path)), {name: getattr(jitted, name) for name in kept}


def _jitted(kind: Any, function: types.FunctionType, source: _Source, options: dict[str, Any]) -> Any:
    # Triton reads the source. Cloudpickle drops the file's name, and a notebook's cell is in no file.
    path, lines = source
    function.__code__ = function.__code__.replace(co_filename=path)
    linecache.cache[path] = (len(lines), None, lines, path)
    return kind(function, **options)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds what kernels are made of: Triton functions, extensions built on the spot, and ctypes libraries."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):
            used = {name: symbol for name, symbol in vars(value).items() if isinstance(symbol, value._FuncPtr)}
            signatures = {name: (symbol.argtypes, symbol.restype) for name, symbol in used.items()}
            return _library, (type(value), value._name, signatures)
        if isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            return _symbol, _parts_of_symbol(value)
        if isinstance(value, type) and issubclass(value, ctypes._Pointer):
            return ctypes.POINTER, (value._type_,)
        if isinstance(value, types.ModuleType) and "." not in value.__name__:
            path = getattr(value, "__file__", None) or ""
            if path.endswith(".so"):
                return _extension, (value.__name__, path)
        if isinstance(value, getattr(sys.modules.get("triton"), "JITFunction", ())):
            return _jitted, _parts_of_jitted(value)
        return super().reducer_override(value)


def _own_module(kernel: Kernel) -> types.ModuleType | None:
    function = kernel.function.func if isinstance(kernel.function, functools.partial) else kernel.function
    module = sys.modules.get(getattr(function, "__module__", ""))
    return None if module is None or module.__name__.partition(".")[0] == __package__ else module


def pack(kernels: Sequence[Kernel], *, with_globals: bool) -> bytes:
    """`with_globals` sends what the kernels use of their own modules, as it is now. Else the worker imports those."""
    modules = {module for module in map(_own_module, kernels) if module and with_globals}
    modules = {module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()}
    file = io.BytesIO()
    pickle.dump(sorted(torch.ops.loaded_libraries), file)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file).dump(kernels)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def unpack(parcel: bytes) -> list[Kernel]:
    file = io.BytesIO(parcel)
    for library in pickle.load(file):
        torch.ops.load_library(library)
    return list(pickle.load(file))
