"""Generated runs, from the start of the process to its end; and `ro.run` beside a loop that a user would write."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from table import Row, duration, heading, seconds_of

import radiance_oracle as ro
from radiance_oracle.adapters import sglang, sglang_layers

SMALL_CASES = 10_000
SMALL = {
    "skinny_gemm": ["k=256", "n=48"],
    "causal_conv1d_prefill": ["channels=256", "lengths=5,20,3"],
}
# Cases, rows and channels.
PYTHON_RUNS = [(300, 48, 128), (10, 20_000, 256)]


def gated_norm(x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x, z = x.float(), z.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float() * z * z.sigmoid()).bfloat16()


def by_hand(cases: int, count: int, channels: int) -> None:
    for _ in range(cases):
        x, z = torch.randn(2, count, channels, dtype=torch.bfloat16)
        weight = torch.randn(channels, dtype=torch.bfloat16)
        expected = torch.rms_norm(x.float(), [channels], weight.float(), 1e-6) * torch.nn.functional.silu(z.float())
        torch.testing.assert_close(gated_norm(x, z, weight, 1e-6), expected.bfloat16())


def by_oracle(device: str, cases: int, count: int, channels: int, **options: Any) -> None:
    ro.assert_correct(
        "gated_rmsnorm",
        lambda call: gated_norm(call.x, call.z, call.weight, call.eps),
        device=device,
        cases=cases,
        progress=False,
        rows=count,
        channels=channels,
        dtype="bf16",
        activation="silu",
        **options,
    )


def times_of(action: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and on the processors. Those of the workers count."""

    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    before = used()
    return seconds_of(action), used() - before


def cpu_rows() -> Iterator[Row]:
    for cases, count, channels in PYTHON_RUNS:
        ours, our_cpu = times_of(partial(by_oracle, "cpu", cases, count, channels))
        by_hand(1, count, channels)
        theirs, their_cpu = times_of(partial(by_hand, cases, count, channels))
        result = f"{ours / theirs:.1f}x its time, {our_cpu / their_cpu:.1f}x its CPU time"
        shape = f"{cases} cases of {count} x {channels}"
        yield Row("`ro.run`, CPU", shape, duration(ours), "Draw, run, `assert_close`", duration(theirs), result)


def gpu_row(what: str, cases: int, count: int, channels: int) -> Row:
    # Each is taken just before a verdict is awaited.
    times = [time.perf_counter()]
    by_oracle("cuda", cases, count, channels, on_case=lambda _: times.append(time.perf_counter()))
    start, _, first, *_, last = times
    each = (last - first) / (cases - 2)
    result = f"{duration(first - start)} to the first verdict, then {duration(each)} a case"
    return Row(what, f"{cases} cases of {count} x {channels}", duration(time.perf_counter() - start), result=result)


def triton_row(kernel: ro.Kernel) -> Row:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        seconds = seconds_of(
            partial(ro.run, kernel.op, kernel, cases=100, failure_limit=100, shrink=False, progress=False)
        )
        compiled = f"{len(list(Path(cache).glob('*/*.ttir')))} variants compiled"
    return Row(f"`ro.run`, `{kernel.name}`", "100 cases, cold cache", duration(seconds), result=compiled)


def rows(program: Path, _only: str) -> Iterator[Row]:
    def timed(*arguments: str) -> float:
        return seconds_of(lambda: subprocess.run([program, *arguments], check=True, capture_output=True))

    listing = subprocess.run([program, "kernels"], check=True, capture_output=True, text=True).stdout
    device = listing.splitlines()[-1].partition(" on ")[2]
    is_emulated = "emulator" in device
    yield heading("Generated cases", f"{device}, {len(os.sched_getaffinity(0))} cores")
    yield Row("`run`", "The whole catalogue", duration(timed("run")))
    yield Row("`scenario`", "Every line-up", duration(timed("scenario")))
    yield from cpu_rows()
    if is_emulated:
        return
    yield from (gpu_row("`ro.run`, GPU", *sizes) for sizes in PYTHON_RUNS)
    yield from map(triton_row, (sglang_layers.rmsnorm, sglang.conv_update, sglang.decode))
    torch.zeros(1, device="cuda")
    for call in ("first", "second"):
        yield gpu_row(f"The {call} once the caller has used the GPU", *PYTHON_RUNS[0])
    yield Row(
        "`import torch`", "", duration(seconds_of(partial(subprocess.run, [sys.executable, "-c", "import torch"])))
    )
    for kernel, settings in SMALL.items():
        seconds = timed("run", f"--kernel={kernel}", f"--cases={SMALL_CASES}", *(f"--set={text}" for text in settings))
        rate = SMALL_CASES / seconds
        shape = f"{SMALL_CASES:,} cases, {' '.join(settings)}"
        yield Row(f"`run`, `{kernel}`", shape, duration(seconds), result=f"{rate:.0f}/s")
