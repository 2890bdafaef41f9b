"""Writes a starting corpus for each fuzz target into the folder given."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def main(folder: Path) -> None:
    for target in ("graph", "npy", "npz", "safetensors"):
        (folder / target).mkdir(parents=True, exist_ok=True)
    matrix = np.arange(6).reshape(2, 3)
    for number, dtype in enumerate(("<f4", ">f8", "<f2", ">i2", "<u8", "i1", "?")):
        np.save(folder / f"npy/{number}.npy", matrix.astype(dtype, order="F" if number % 2 else "C"))
    np.savez(folder / "npz/stored.npz", x=matrix, y=np.float32(1))
    zipfile.ZIP64_LIMIT = 10  # type: ignore[misc]
    np.savez_compressed(folder / "npz/zip64.npz", x=matrix, y=np.zeros(0))
    fields = {
        "params": {"eps": 1e-6, "activation": None, "l2norm": True},
        "meta": {"versions": {"torch": [2, 11]}},
        "strides": {"inputs/x": [8, 1]},
        "dtypes": {"x": "bf16"},
        "pools": {"state": {"slots": [0, 7], "before": "a", "after": "b"}},
        "format_version": 2,
        "weights": {"inputs/weight": {"sha256": "0" * 64, "crc32": 7, "dtype": "bf16", "shape": [2, 3]}},
    }
    tensors = {
        "inputs/x": matrix.astype("f4"),
        "inputs/state": matrix.astype("f2"),
        "outputs/state": matrix.astype("u1"),
    }
    metadata = {"op": "l2norm"} | {name: json.dumps(value) for name, value in fields.items()}
    save_file(tensors, folder / "safetensors/call.safetensors", metadata)
    nodes = [
        {"kind": "input", "name": "x", "format": "bf16", "integers": [2, 3]},
        {"kind": "permute", "of": [0], "integers": [1, 0]},
        {"kind": "product", "of": [0, 1], "integers": [0]},
        {"kind": "top_indices", "of": [2], "integers": [1, 1]},
        {"kind": "gather", "of": [0, 3], "integers": [1]},
        {"kind": "slice", "of": [0], "integers": [1, 2, 2, -1]},
        {"kind": "concatenate", "of": [4, 5], "integers": [1]},
        {"kind": "reshape", "of": [6], "integers": [6]},
        {"kind": "may_round", "of": [7], "number": "0.5"},
    ]
    (folder / "graph/graph.json").write_text(json.dumps({"nodes": nodes, "outputs": {"out": 8}}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
