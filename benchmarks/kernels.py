"""The built-in kernels on a GPU, beside their peers."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peers import matrix, streaming
from peers import rows as row_kernels
from peers.harness import Comparison, copy_bandwidth, microseconds_per_launch
from table import NOT_TUNED, Row, heading


def bench(program: Path, comparisons: list[Comparison], **environment: str) -> list[dict[str, Any]]:
    """Each case is judged before it is timed, so a wrong kernel ends the run."""
    backend = "hip" if torch.version.hip else "cuda"
    command = [str(program), "bench", "--backend", backend, "--kernel", comparisons[0].kernel, "--json", "-"]
    command += [f"--case={comparison.case}" for comparison in comparisons]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    results: list[dict[str, Any]] = json.loads(finished.stdout)["results"]
    return results


def row(comparison: Comparison, timed: dict[str, Any], overlapping: float, bandwidth: float) -> Row:
    ours, moved = timed["microseconds"], comparison.moved or timed["bytes"]
    share = moved / ours / 1000 / bandwidth
    peers = [(microseconds_per_launch(peer, moved), peer.name) for peer in comparison.peers]
    theirs, peer = min(peers or [(moved / copy_bandwidth(moved // 2) / 1000, "A copy of as many bytes")])
    return Row(
        f"`{comparison.kernel}`",
        comparison.shape + ("" if comparison.tuned else NOT_TUNED),
        f"{ours:.2f} ({overlapping:.2f}) us",
        peer,
        f"{theirs:.2f} us",
        f"{theirs / ours:.2f}x; {share:.0%}",
    )


def rows(program: Path, only: str) -> Iterator[Row]:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    everything = [*streaming.comparisons(), *row_kernels.comparisons(), *matrix.comparisons()]
    bandwidth = copy_bandwidth(1 << 30)
    yield heading("Kernels", f"{torch.cuda.get_device_name()}, where a copy moves {bandwidth:.0f} GB/s")
    for _, group in groupby((each for each in everything if fnmatch(each.kernel, only)), lambda each: each.kernel):
        comparisons = list(group)
        results = bench(program, comparisons), bench(program, comparisons, RADIANCE_NO_OVERLAP="1")
        for comparison, overlapping, apart in zip(comparisons, *results, strict=True):
            yield row(comparison, apart, overlapping["microseconds"], bandwidth)
