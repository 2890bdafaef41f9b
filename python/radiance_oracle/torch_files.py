"""Turns what torch.save wrote into safetensors, without running any code from the file."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .capture.files import host_copy, write_atomically
from .capture.plan import describe, is_parameter, scalar


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, under keys such as "inputs/x" and "layers/0"."""
    if isinstance(value, (Mapping, list, tuple)):
        for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(member, f"{key}/{name}" if key else str(name))
    else:
        yield key or "tensor", value


def _json(value: Any) -> str:
    import torch

    return json.dumps(value, default=lambda x: x.tolist() if torch.is_tensor(x) and x.numel() <= 1024 else describe(x))


def _split_call(call: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The operands and the metadata. Unknown fields stay, so that `check` sees a parameter that is among them."""
    import torch

    params = dict(call.get("params") or {})
    operands: dict[str, Any] = {"inputs": {}, "outputs": {}}
    for group, tensors in operands.items():
        if not isinstance(call.get(group), Mapping):
            raise ValueError(f"it names an op, but its {group} are not a dict")
        for name, value in call[group].items():
            if group == "inputs" and is_parameter(value):
                if describe(params.setdefault(name, scalar(value))) != scalar(value):
                    raise ValueError(f"inputs and params disagree on {name}")
            elif isinstance(value, torch.Tensor):
                tensors[name] = value
            elif value is not None:
                raise ValueError(f"{group}/{name} is a {type(value).__name__}, but must be a tensor")
    fields = {**call, "params": params}
    return operands, {
        str(name): str(describe(value)) if scalar(value) is not None or torch.is_tensor(value) else _json(value)
        for name, value in fields.items()
        if name not in operands
    }


def convert(source: Path, destination: Path) -> tuple[list[str], list[str]]:
    """Returns the keys written, and those left out. A dict with `op`, `inputs` and `outputs` becomes a capture."""
    import torch
    from safetensors.torch import save

    if os.path.lexists(destination):
        raise ValueError(f"{destination} already exists")
    try:
        content = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it is damaged, or holds objects that only running its code could rebuild") from error
    metadata: dict[str, str] = {}
    if isinstance(content, Mapping) and isinstance(content.get("op"), str):
        content, metadata = _split_call(content)
    found = [(key, leaf) for key, leaf in _leaves(content) if isinstance(leaf, torch.Tensor)]
    if not found:
        raise ValueError("it holds no tensor")
    if len(dict(found)) < len(found):
        raise ValueError("two of its tensors would have the same key")
    metadata.setdefault("strides", json.dumps({key: tensor.stride() for key, tensor in found}))
    write_atomically(destination, save({key: host_copy(tensor) for key, tensor in found}, metadata))
    others = [key for key, leaf in _leaves(content) if leaf is not None and not isinstance(leaf, torch.Tensor)]
    return [key for key, _ in found], others


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="convert", description=__doc__)
    parser.add_argument("source", type=Path, metavar="IN.pt")
    parser.add_argument("destination", type=Path, nargs="?", metavar="OUT.safetensors", help="default: beside IN.pt")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.safetensors", help="the same")
    options = parser.parse_args(argv)
    destination = options.destination or options.output or options.source.with_suffix(".safetensors")
    # As an exception, these let a write remove its temporary file.
    ending = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
    taken = [number for number in ending if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        keys, others = convert(options.source, destination)
    except Exception as error:  # A damaged file makes torch raise errors of many kinds.
        print(f"convert: {options.source}: {str(error) or type(error).__name__!a}", file=sys.stderr)
        return 2
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
    print(f"wrote {destination}: {', '.join(map(ascii, keys))}")
    if others:
        print(f"convert: left out what is no tensor: {', '.join(map(ascii, others)):.2000}", file=sys.stderr)
    return 0
