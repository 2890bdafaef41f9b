"""The other commands and the Python API, each on a small and on a large input."""

import contextlib
import os
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import torch
from calls.delta import prefill
from calls.layers import gated_norm
from table import Row, duration, heading, median_seconds
from verdicts import spoil, write_capture

import radiance_oracle as ro

OP = "gated_rmsnorm"
SIZES = [(40, 384), (50_000, 384)]
Action = Callable[[], object]


def norm(call: ro.Call) -> torch.Tensor:
    x, z = call.x.float(), call.z.float()
    gate = z * z.sigmoid() if call.activation == "silu" else z.sigmoid()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + call.eps) * call.weight.float() * gate).to(call.x.dtype)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


def actions(program: Path, folder: Path, rows: int, channels: int) -> dict[str, Action]:
    def command(line: str, status: int = 0) -> Action:
        def run() -> None:
            finished = subprocess.run([program, *line.split()], cwd=folder, capture_output=True, text=True)
            if finished.returncode != status:
                raise RuntimeError(f"{line} exited with {finished.returncode}: {finished.stdout}{finished.stderr}")

        return run

    for name in ("right", "wrong"):
        write_capture(folder / f"{name}.h5", gated_norm(rows, channels))
    with h5py.File(folder / "wrong.h5", "r+") as file:
        file["outputs/out"][rows // 2] = 0
    command("golden add right.h5 --name whole --dir kept")()
    tensor = torch.randn(rows, channels).bfloat16()
    traced = ro.op(swiglu, gate="rows channels", up="rows channels", rows=rows, channels=channels)
    inputs = " ".join(f"--input {name}=right.h5:inputs/{name}" for name in ("x", "z", "weight"))
    case = f"{OP} rows={rows} channels={channels}"
    sizes = f"--set rows={rows} --set channels={channels} --cases 1"
    return {
        "`check`": command("check right.h5"),
        "`check`, one row wrong": command("check wrong.h5", 1),
        "`check --html`": command("check right.h5 --html report.html"),
        "`compare`, one row differs": command("compare right.h5 wrong.h5", 1),
        "`pack`": command(f"pack --op {OP} {inputs} --output out=right.h5:outputs/out -o packed.h5 --force"),
        "`golden add --shrink`": command("golden add wrong.h5 --shrink --known-bad --name bug --dir . --force"),
        "`golden verify`": command("golden verify --dir kept"),
        "`replay`": command("replay right.h5"),
        "`run`, one case": command(f"run --op {OP} {sizes}"),
        "`same-bits`, one case": command(f"same-bits {OP} {OP} {sizes}"),
        "`ro.check`": partial(ro.check, folder / "right.h5"),
        "`ro.compare`": partial(ro.compare, tensor, tensor.clone()),
        "`ro.record`": lambda: ro.record(OP, norm, case, folder / f"{uuid.uuid4()}.h5"),
        "`ro.replay`": partial(ro.replay, OP, norm, folder / "right.h5"),
        "`ro.run`, one case": partial(ro.assert_correct, OP, norm, case=case),
        "`ro.assert_fixtures`": partial(ro.assert_fixtures, folder / "kept", ro.kernel(OP)(norm)),
        "`ro.assert_same_bits`, one case": partial(ro.assert_same_bits, OP, norm, norm, case=case),
        "`ro.op` of SwiGLU, one case": partial(ro.assert_correct, traced, lambda c: swiglu(c.gate, c.up), cases=1),
    }


def rows(program: Path, _only: str) -> Iterator[Row]:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    yield heading(f"Commands on `{OP}`", f"{device}, {len(os.sched_getaffinity(0))} cores")
    with contextlib.ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in SIZES]
        by_size = [actions(program, folder, *size) for folder, size in zip(folders, SIZES, strict=True)]
        shapes = "; ".join(f"{rows} x {channels}" for rows, channels in SIZES)
        for name in by_size[0]:
            yield Row(name, shapes, "; ".join(duration(median_seconds(timed[name], 3)) for timed in by_size))
        write_capture(path := folders[0] / "prefill.h5", prefill(3300, 8, 24))
        spoil(path)
        shrink = [program, "golden", "add", path, "--shrink", "--known-bad", "--name=long", "--dir=.", "--force"]
        seconds = median_seconds(partial(subprocess.run, shrink, cwd=folders[0], capture_output=True, check=True), 3)
        yield Row("`golden add --shrink`", "`gdn_prefill`, 3300 tokens, 24 heads", duration(seconds))
    for name, workers in {"`ro.run`": None, "`ro.run`, `workers=0`": 0}.items():
        seconds = median_seconds(partial(ro.assert_correct, OP, norm, workers=workers), 3)
        yield Row(name, "200 generated cases", duration(seconds))
