"""Turns what torch.save wrote into safetensors, without running any code from the file."""

from __future__ import annotations

import argparse
import json
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .capture import host_copy, write_atomically


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, under keys such as "inputs/x" and "layers/0"."""
    if isinstance(value, (Mapping, list, tuple)):
        for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(member, f"{key}/{name}" if key else str(name))
    else:
        yield key or "tensor", value


def convert(source: Path, destination: Path) -> list[str]:
    """Returns the keys written. A dict with `op`, `inputs` and `outputs` (and `params`, `meta`) becomes a capture."""
    import torch
    from safetensors.torch import save

    if destination.exists():
        raise ValueError(f"{destination} already exists")
    try:
        content = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it is damaged, or holds objects that only running its code could rebuild") from error
    metadata = {}
    if isinstance(content, Mapping) and isinstance(content.get("op"), str):
        metadata["op"] = content["op"]
        for field in ("params", "meta"):
            metadata[field] = json.dumps(
                content.get(field, {}), default=lambda x: x.tolist() if torch.is_tensor(x) else str(x)
            )
        content = {group: content.get(group) for group in ("inputs", "outputs")}
    found = [(key, leaf) for key, leaf in _leaves(content) if isinstance(leaf, torch.Tensor)]
    if not found:
        raise ValueError("it holds no tensor")
    if len(dict(found)) < len(found):
        raise ValueError("two of its tensors would have the same key")
    metadata["strides"] = json.dumps({key: tensor.stride() for key, tensor in found})
    write_atomically(destination, save({key: host_copy(tensor) for key, tensor in found}, metadata))
    return [key for key, _ in found]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="convert", description=__doc__)
    parser.add_argument("source", type=Path, metavar="IN.pt")
    parser.add_argument("destination", type=Path, nargs="?", metavar="OUT.safetensors", help="default: beside IN.pt")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.safetensors", help="the same")
    options = parser.parse_args(argv)
    destination = options.destination or options.output or options.source.with_suffix(".safetensors")
    try:
        keys = convert(options.source, destination)
    except Exception as error:  # A damaged file makes torch raise errors of many kinds.
        print(f"convert: {options.source}: {str(error) or type(error).__name__!a}", file=sys.stderr)
        return 2
    print(f"wrote {destination}: {', '.join(map(ascii, keys))}")
    return 0
