"""`capture --list`: the bindings that meet something in the installed packages. It imports none of them but torch."""

from __future__ import annotations

import functools
import importlib.util
import re
from fnmatch import fnmatchcase
from pathlib import Path

from .bindings.binding import BINDINGS


@functools.cache
def _modules(package: str) -> dict[str, Path]:
    spec = importlib.util.find_spec(package)
    return {
        ".".join([package, *path.relative_to(folder).with_suffix("").parts]): path
        for folder in (spec and spec.submodule_search_locations) or []
        for path in Path(folder).rglob("*.py")
    }


@functools.cache
def _definitions(path: Path) -> list[str]:
    return re.findall(r"^(?:def|class) (\w+)", path.read_text(errors="replace"), re.MULTILINE)


def _package(place: str) -> str:
    return re.split(r"\W", place)[0]


def _exists(place: str) -> bool:
    modules, _, name = place.partition(":")
    if modules.startswith("torch.ops."):
        return bool(_modules("vllm"))
    return _package(place) in ("", "torch") or any(
        fnmatchcase(each, name.partition(".")[0])
        for module, path in _modules(_package(place)).items()
        if fnmatchcase(module, modules)
        for each in _definitions(path)
    )


def listing() -> str:
    places = [(place, binding.ops) for binding in BINDINGS for place in binding.places if binding.ops]
    width = max(len(ops) for _, ops in places)
    lines = [f"{ops:{width}}  {place}" for place, ops in sorted(places) if _exists(place)]
    absent = sorted({name for place, _ in places if (name := _package(place)) and not importlib.util.find_spec(name)})
    return "\n".join(
        [f"{'Judged as':{width}}  Function or class", *lines, *(f"{name} is not installed" for name in absent)]
    )
