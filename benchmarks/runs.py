"""Generated runs, from the start of the process to its end."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from table import Row, duration, goal, heading, seconds_of

SMALL_CASES = 10_000
SMALL = {
    "skinny_gemm": ["k=256", "n=48"],
    "causal_conv1d_prefill": ["channels=256", "lengths=5,20,3"],
}


def rows(program: Path, _only: str) -> Iterator[Row]:
    def timed(*arguments: str) -> float:
        return seconds_of(lambda: subprocess.run([program, *arguments], check=True, capture_output=True))

    listing = subprocess.run([program, "kernels"], check=True, capture_output=True, text=True).stdout
    device = listing.splitlines()[-1].partition(" on ")[2]
    is_emulated = "emulator" in device
    yield heading("Generated cases", f"{device}, {len(os.sched_getaffinity(0))} cores")
    seconds, limit = timed("run"), 120 if is_emulated else 60
    yield Row("`run`", "The whole catalogue", duration(seconds), goal=goal(f"{limit} s", seconds < limit))
    yield Row("`scenario`", "Every line-up", duration(timed("scenario")))
    if is_emulated:
        return
    for kernel, settings in SMALL.items():
        seconds = timed("run", f"--kernel={kernel}", f"--cases={SMALL_CASES}", *(f"--set={text}" for text in settings))
        rate = SMALL_CASES / seconds
        shape = f"{SMALL_CASES:,} cases, {' '.join(settings)}"
        yield Row(
            f"`run`, `{kernel}`", shape, duration(seconds), result=f"{rate:.0f}/s", goal=goal("1000/s", rate >= 1000)
        )
