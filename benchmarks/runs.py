"""Generated runs, from the start of the process to its end; and `ro.run` beside a loop that a user would write."""

import os
import resource
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from table import Row, duration, heading, seconds_of

import radiance_oracle as ro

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


def by_hand(device: str, cases: int, count: int, channels: int) -> None:
    for _ in range(cases):
        x, z = torch.randn(2, count, channels, dtype=torch.bfloat16, device=device)
        weight = torch.randn(channels, dtype=torch.bfloat16, device=device)
        expected = torch.rms_norm(x.float(), [channels], weight.float(), 1e-6) * torch.nn.functional.silu(z.float())
        torch.testing.assert_close(gated_norm(x, z, weight, 1e-6), expected.bfloat16())


def by_oracle(device: str, cases: int, count: int, channels: int) -> None:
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
    )


def times_of(action: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and on the processors. Those of the workers count."""

    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    before = used()
    return seconds_of(action), used() - before


def python_rows(device: str) -> Iterator[Row]:
    for cases, count, channels in PYTHON_RUNS:
        shape = f"{cases} cases of {count} x {channels}"
        ours, our_cpu = times_of(partial(by_oracle, device, cases, count, channels))
        if device == "cuda":
            yield Row("`ro.run`, GPU", shape, duration(ours), result=f"{duration(ours / cases)} a case")
            continue
        by_hand(device, 1, count, channels)
        theirs, their_cpu = times_of(partial(by_hand, device, cases, count, channels))
        result = f"{ours / theirs:.1f}x its time, {our_cpu / their_cpu:.1f}x its CPU time"
        yield Row("`ro.run`, CPU", shape, duration(ours), "Draw, run, `assert_close`", duration(theirs), result)


def rows(program: Path, _only: str) -> Iterator[Row]:
    def timed(*arguments: str) -> float:
        return seconds_of(lambda: subprocess.run([program, *arguments], check=True, capture_output=True))

    listing = subprocess.run([program, "kernels"], check=True, capture_output=True, text=True).stdout
    device = listing.splitlines()[-1].partition(" on ")[2]
    is_emulated = "emulator" in device
    yield heading("Generated cases", f"{device}, {len(os.sched_getaffinity(0))} cores")
    yield Row("`run`", "The whole catalogue", duration(timed("run")))
    yield Row("`scenario`", "Every line-up", duration(timed("scenario")))
    yield from python_rows("cpu")
    if is_emulated:
        return
    yield from python_rows("cuda")
    for kernel, settings in SMALL.items():
        seconds = timed("run", f"--kernel={kernel}", f"--cases={SMALL_CASES}", *(f"--set={text}" for text in settings))
        rate = SMALL_CASES / seconds
        shape = f"{SMALL_CASES:,} cases, {' '.join(settings)}"
        yield Row(f"`run`, `{kernel}`", shape, duration(seconds), result=f"{rate:.0f}/s")
