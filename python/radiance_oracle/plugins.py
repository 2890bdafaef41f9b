"""Ops that are written in C++ and come in a shared library."""

from __future__ import annotations

import os

from . import _native

loaded: list[str] = []
"""Every process that is started for this one must load them too."""


def load_ops(path: str | os.PathLike[str]) -> list[str]:
    """Adds the ops of a plug-in to the catalogue, and returns their names."""
    whole = os.path.abspath(path)
    try:
        names = _native.load_ops(whole)
    except _native.InputError as error:
        raise _native.InputError(f"plug-in {path}: {error}") from None
    if not names:
        raise _native.InputError(f"plug-in {path}: it has no ops, which RADIANCE_OPS declares")
    if whole not in loaded:
        loaded.append(whole)
    return names
