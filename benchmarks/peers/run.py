"""Times the built-in kernels beside their peers on a GPU, and prints one Markdown table.

Every module in this folder that has a function `comparisons()` adds rows. See docs/kernels.md.
"""

import argparse
import importlib
import json
import subprocess
import sys
from fnmatch import fnmatch
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from harness import Comparison, copy_bandwidth, microseconds_per_launch

FOLDER = Path(__file__).resolve().parent


def all_comparisons(patterns: list[str]) -> list[Comparison]:
    names = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "run")
    modules = [importlib.import_module(name) for name in names]
    found = [row for module in modules if hasattr(module, "comparisons") for row in module.comparisons()]
    return [row for row in found if any(fnmatch(row.kernel, pattern) for pattern in patterns)]


def bench(program: Path, kernel: str, rows: list[Comparison]) -> list[dict[str, Any]]:
    """Each case is judged before it is timed, so a wrong kernel ends the run."""
    backend = "hip" if torch.version.hip else "cuda"
    command = [str(program), "bench", "--backend", backend, "--kernel", kernel, "--json", "-"]
    finished = subprocess.run([*command, *(f"--case={row.case}" for row in rows)], capture_output=True, text=True)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    results: list[dict[str, Any]] = json.loads(finished.stdout)["results"]
    return results


def table_row(row: Comparison, result: dict[str, Any], bandwidth: float) -> str:
    ours, moved = result["microseconds"], result["bytes"]
    cells = [f"`{row.kernel}`", row.shape + ("" if row.tuned else " (not tuned to)"), f"{ours:.2f}"]
    cells.append(f"{moved / ours / 1000 / bandwidth:.0%}")
    if not row.peers:
        return " | ".join([*cells, "", "", ""])
    theirs, name = min((microseconds_per_launch(peer, moved), peer.name) for peer in row.peers)
    return " | ".join([*cells, name, f"{theirs:.2f}", f"{theirs / ours:.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=["*"], metavar="GLOB", help="the kernels to time; by default all")
    parser.add_argument("--program", type=Path, default=FOLDER.parents[1] / "build/bin/radiance-diff")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    rows = all_comparisons(arguments.kernels)
    if not rows:
        sys.exit(f"no comparison matches {' '.join(arguments.kernels)}")

    bandwidth = copy_bandwidth(1 << 30)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}.")
    print(f"A copy of 1 GiB moves {bandwidth:.0f} GB/s, and one of 32 MiB {copy_bandwidth(32 << 20):.0f} GB/s.\n")
    print("| Kernel | Shape | us | Of the 1 GiB copy's bandwidth | Peer | Peer, us | Speed-up |")
    print("|---|---|--:|--:|---|--:|--:|")
    for kernel, group in groupby(rows, key=lambda row: row.kernel):
        timed = list(group)
        for row, result in zip(timed, bench(arguments.program, kernel, timed), strict=True):
            print(f"| {table_row(row, result, bandwidth)} |", flush=True)


if __name__ == "__main__":
    main()
