"""Pickles kernels for a worker that was not forked from their process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import io
import linecache
import multiprocessing.synchronize
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import torch

from .declare import Function, Kernel
from .module_copies import ModuleCopies, is_installed

_Source = tuple[str, list[str]]
_TORCH_OP = torch._ops.OpOverloadPacket, torch._ops.OpOverload

# What belongs to one process. The worker makes a new one.
_MADE_ANEW: dict[type, Any] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    multiprocessing.synchronize.Lock: threading.Lock,
    multiprocessing.synchronize.RLock: threading.RLock,
    ThreadPoolExecutor: ThreadPoolExecutor,
    torch.cuda.Stream: torch.cuda.Stream,
    torch.cuda.Event: torch.cuda.Event,
}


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


def _uses_torch_ops(function: types.FunctionType) -> bool:
    names = function.__code__.co_names
    return "ops" in names or any(isinstance(function.__globals__.get(name), _TORCH_OP) for name in names)


def _cached(function: Any, **options: Any) -> Any:
    return functools.lru_cache(**options)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds what kernels are made of: Triton functions, extensions built on the spot, and ctypes libraries."""

    def __init__(self, file: io.BytesIO, places: dict[int, str], off_the_gpu: bool = False) -> None:
        super().__init__(file)
        self._places = places
        self._off_the_gpu = off_the_gpu
        self._users = cloudpickle.list_registry_pickle_by_value()
        self.imports: set[str] = set()
        self.taken: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        if place := self._places.get(id(value)):
            self.taken.add(place)
        return place

    def reducer_override(self, value: Any) -> Any:
        if self._off_the_gpu and isinstance(value, torch.Tensor) and value.is_cuda:
            copy = value.detach().cpu()
            return (
                (torch.nn.Parameter, (copy, False))
                if isinstance(value, torch.nn.Parameter)
                else (torch.detach, (copy,))
            )
        if type(value) in _MADE_ANEW:
            return _MADE_ANEW[type(value)], ()
        if type(value) is threading.local:
            return threading.local, (), vars(value)
        if isinstance(value, types.FunctionType) and _uses_torch_ops(value):
            # They were put there by some import.
            modules = [held.__name__ for held in value.__globals__.values() if isinstance(held, types.ModuleType)]
            self.imports.update({*modules, value.__module__} - {"__main__"})
        if isinstance(value, _TORCH_OP):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ in {*self._users, "__main__"}:
            return functools.partial(_cached, **value.cache_parameters()), (value.__wrapped__,)
        if isinstance(value, ctypes.CDLL):
            used = {name: symbol for name, symbol in vars(value).items() if isinstance(symbol, value._FuncPtr)}
            signatures = {name: (symbol.argtypes, symbol.restype) for name, symbol in used.items()}
            return _library, (type(value), value._name, signatures)
        if isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            return _symbol, (value._objects["0"], value.__name__, value.argtypes, value.restype)  # type: ignore[index, attr-defined]
        if isinstance(value, type) and issubclass(value, ctypes._Pointer):
            return ctypes.POINTER, (value._type_,)
        if isinstance(value, types.ModuleType) and "." not in value.__name__:
            path = getattr(value, "__file__", None) or ""
            if path.endswith(".so"):
                return _extension, (value.__name__, path)
        if isinstance(value, getattr(sys.modules.get("triton"), "JITFunction", ())):
            return _jitted, _parts_of_jitted(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: str) -> Any:
        return pkgutil.resolve_name(place)


@contextlib.contextmanager
def _by_value(modules: Iterable[types.ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as registered:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _dumps(value: Any, *modules: types.ModuleType) -> bytes:
    with _by_value(modules):
        _Pickler(file := io.BytesIO(), {}).dump(value)
    return file.getvalue()


def _module_of(function: Function) -> str:
    return getattr(function.func if isinstance(function, functools.partial) else function, "__module__", "")


def _users_modules(own: Container[str]) -> dict[str, types.ModuleType]:
    """These, and the loose files that are no part of an installed package."""
    modules = {}
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and module.__name__ == name and not name.startswith(f"{__package__}."):
            file = vars(module).get("__file__") or ""
            is_loose = file.endswith(f"/{name}.py") and not is_installed(file) and name not in sys.stdlib_module_names
            if (name in own or is_loose) and name != "__main__":
                modules[name] = module
    return modules


def _find_unpicklable(modules: Iterable[types.ModuleType]) -> dict[int, str]:
    """Globals, by id, with their places. Functions come last, since most fail only for the data that they use."""
    places: dict[int, str] = {}
    held = [(f"{module.__name__}:{name}", value) for module in modules for name, value in vars(module).items()]
    ranks = {types.FunctionType: 1, type: 1, Kernel: 2, types.ModuleType: 2}
    for place, value in sorted(held, key=lambda entry: ranks.get(type(entry[1]), 0)):
        try:
            _Pickler(io.BytesIO(), places).dump(value)
        except Exception:
            places[id(value)] = place
    return places


def pack(functions: Sequence[Function]) -> tuple[bytes, list[str]]:
    """Sends what the functions use of the user's modules, as it is now.

    Also gives the globals that cannot be pickled, which a worker takes from a fresh import instead.
    """
    return _pack(functions, set(map(_module_of, functions)), off_the_gpu=False)


def pack_ops(ops: Sequence[str]) -> bytes:
    """For a process that must not open a GPU. So it imports no module of the user's, and gets weights on the CPU."""
    names = [_module_of(op.function) for op in ops if hasattr(op, "function")]
    own = {name for name in names if not is_installed(getattr(sys.modules.get(name), "__file__", None) or "")}
    return _pack(ops, own, off_the_gpu=True)[0]


def _pack(values: Sequence[object], own: Container[str], off_the_gpu: bool) -> tuple[bytes, list[str]]:
    modules = _users_modules(own)
    users = {*modules, "__main__"}
    with _by_value(modules.values()):
        try:
            (pickler := _Pickler(body := io.BytesIO(), {}, off_the_gpu)).dump(values)
        except Exception:
            (pickler := _Pickler(body := io.BytesIO(), _find_unpicklable(modules.values()), off_the_gpu)).dump(values)
        copies = ModuleCopies(users, _dumps)
        finders = []
        for finder in sys.meta_path:
            if finder.__module__ in users:
                with contextlib.suppress(Exception):
                    finders.append(_dumps(finder))
    parts = copies, finders, sorted(torch.ops.loaded_libraries), sorted(pickler.imports), body
    return pickle.dumps(parts), sorted(pickler.taken)


def unpack(parcel: bytes) -> list[Any]:
    copies, finders, libraries, imports, body = pickle.loads(parcel)
    copies.install()
    sys.meta_path[:0] = map(pickle.loads, finders)
    for library in libraries:
        torch.ops.load_library(library)
    for name in imports:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    return list(_Unpickler(io.BytesIO(body.getvalue())).load())
