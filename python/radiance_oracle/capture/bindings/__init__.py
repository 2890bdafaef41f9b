"""What the calls of other packages mean. The hook, the adapters and the benchmarks all find them through here."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from . import (  # noqa: F401
    fla,
    sglang,
    torch_layers,
    transformers,
    transformers_attention,
    vllm,
    vllm_attention,
    vllm_cpu,
    vllm_layers,
)
from .binding import BINDINGS, Binding


def _places(*kinds: str) -> Iterator[tuple[str, str, Binding]]:
    for binding in BINDINGS:
        for modules, _, name in (place.partition(":") for place in binding.places if binding.kind in kinds):
            yield modules, name, binding


def sites_in(module: types.ModuleType, is_fork: bool) -> Iterator[tuple[Any, str, Binding]]:
    """The owner, name and binding of what a module defines. That of a fork may have any of vLLM's names."""
    found: set[tuple[int, str]] = set()
    for modules, name, binding in _places("function", "module", "patch"):
        if name == "*" or modules == "*":
            continue
        # vLLM moves its folders of ops from version to version.
        is_there = fnmatchcase(module.__name__, re.sub(r"^vllm\..*\.ops\.", "vllm.*.ops.", modules))
        if not (is_there or (is_fork and modules.startswith("vllm."))):
            continue
        glob, _, method = name.partition(".")
        for key, value in list(vars(module).items()):
            if not fnmatchcase(key, glob):
                continue
            # Hub kernels turn a function into an instance of their own class.
            is_own = getattr(value, "__module__", None) == module.__name__ or isinstance(value, nn.Module)
            owner, attribute = (value, method) if method else (module, key)
            is_kind = inspect.isclass(value) == (bool(method) or binding.kind == "module")
            if is_own and is_kind and callable(vars(owner).get(attribute)) and (id(owner), attribute) not in found:
                found.add((id(owner), attribute))
                yield owner, attribute, binding


@functools.lru_cache(maxsize=4096)
def of_module(kind: type) -> Binding | None:
    """A subclass means what its base does, unless it has a definition of its own. The fullest name wins."""
    definer = next(each for each in kind.__mro__ if {"forward", "forward_native"} & vars(each).keys())
    matches = [
        (len(f"{modules}:{name}".replace("*", "")), binding)
        for modules, name, binding in _places("module")
        if fnmatchcase(definer.__module__, modules) and fnmatchcase(definer.__name__, name)
    ]
    return max(matches, key=lambda match: match[0])[1] if matches else None


@functools.cache
def of_torch_op(namespace: str, name: str) -> Binding | None:
    return next((each for *place, each in _places("torch") if place == [f"torch.ops.{namespace}", name]), None)


def of_torch_functions() -> dict[str, Binding]:
    return {name: binding for module, name, binding in _places("torch") if module == "torch.nn.functional"}
