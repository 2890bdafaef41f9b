"""Turns the cases that mudler/vllm.cpp recorded into captures: convert_vllm_cpp.py SOURCE DESTINATION."""

import json
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np

OPS = {
    "causal_conv1d_fwd": "causal_conv1d_prefill",
    "causal_conv1d_update": "causal_conv1d_update",
    "gdn_decode": "gdn_decode",
    "gdn_packed_decode_bf16": "gdn_decode",
    "gdn_prefill": "gdn_prefill",
    "l2norm": "l2norm",
    "rmsnorm_gated": "gated_rmsnorm",
}
PATHS = {
    "gate": "inputs/z",
    "query_start_loc": "inputs/cu_seqlens",
    "state_indices": "inputs/slot",
    "conv_state_in": "inputs/conv_state",
    "conv_state_out": "outputs/conv_state",
    "out": "outputs/out",
} | {
    name: f"inputs/{name}" for name in ("x", "weight", "has_initial_state", "q", "k", "v", "a", "b", "A_log", "dt_bias")
}
DECODE_PATHS = {"state_in": "inputs/state", "state_out": "outputs/state"}
PREFILL_PATHS = {
    "state_in": "inputs/initial_state",
    "state_out": "outputs/final_state",
    "g": "inputs/g",
    "beta": "inputs/beta",
}


def convert(folder: Path, destination: Path) -> None:
    manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text())
    op = OPS[manifest["op"]]
    paths = PATHS | (PREFILL_PATHS if op == "gdn_prefill" else DECODE_PATHS)
    with h5py.File(destination, "w") as file:
        file.attrs["op"] = op
        params = file.create_group("params").attrs
        params.update(
            {name: manifest["args"][name] for name in ("activation", "eps", "scale") if name in manifest["args"]}
        )
        for name, entry in manifest["tensors"].items():
            if name in paths:
                file.create_dataset(paths[name], data=np.load(folder / entry["file"])).attrs["dtype"] = entry["dtype"]
        # Most cases keep each sequence's own state and no slot numbers.
        pool = file.get("inputs/conv_state", file.get("inputs/state"))
        if pool is not None and "inputs/slot" in file:
            params["null_slot"] = 0
        elif pool is not None:
            params["null_slot"] = -1
            file["inputs/slot"] = np.arange(len(pool), dtype=np.int32)


def main() -> None:
    source, destination = map(Path, sys.argv[1:])
    for manifest in sorted(source.glob("*/manifest.json")):
        convert(manifest.parent, destination / f"{manifest.parent.name}.h5")


if __name__ == "__main__":
    main()
