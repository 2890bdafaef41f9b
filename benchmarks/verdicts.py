"""The `radiance-diff check` process, beside a PyTorch check of the same file, which gets a GPU if there is one."""

import contextlib
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import h5py
import torch
from calls import SERVING, SMALLER, UNTUNED
from calls.large import LARGE_OPS, STRONGER_PEERS
from calls.layers import Tensors, Workload
from calls.variants import VARIANTS
from table import NOT_TUNED, Row, duration, heading, median_seconds

ROUNDS = 5
# For the calls that take less time than a process does to start.
LAYERS = 40
IN_A_FOLDER = f"{LAYERS} calls at once"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_capture(path: Path, workload: Workload, seed: int = 0) -> None:
    torch.manual_seed(seed)
    inputs = workload.inputs()
    with h5py.File(path, "w") as file:
        file.attrs["op"] = workload.op
        file.create_group("params").attrs.update(workload.params)
        for group, tensors in (("inputs", inputs), ("outputs", workload.reference(inputs, True))):
            for name, tensor in tensors.items():
                is_bf16 = tensor.dtype == torch.bfloat16
                bits = tensor.contiguous().view(torch.uint16) if is_bf16 else tensor
                dataset = file.create_dataset(f"{group}/{name}", data=bits.numpy())
                if is_bf16 or name in workload.dtypes:
                    dataset.attrs["dtype"] = workload.dtypes.get(name, "bf16")


def read_group(group: h5py.Group) -> Tensors:
    tensors = {name: torch.from_numpy(dataset[...]).to(DEVICE) for name, dataset in group.items()}
    return {name: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for name, t in tensors.items()}


def check_file(path: Path, workload: Workload) -> None:
    with h5py.File(path) as file:
        inputs, outputs = read_group(file["inputs"]), read_group(file["outputs"])
    with torch.device(DEVICE) if DEVICE != "cpu" else contextlib.nullcontext():
        for name, expected in workload.reference(inputs, False).items():
            # A GPU's division can move a code to its neighbour.
            atol = 1 if DEVICE != "cpu" and expected.element_size() == 1 else 0.1
            if DEVICE == "cpu" or name not in ("ids", "index"):  # It also breaks ties in another order.
                torch.testing.assert_close(outputs[name], expected, rtol=5e-2, atol=atol)


def check_with_pytorch(paths: list[Path], workload: Workload) -> None:
    for path in paths:
        check_file(path, workload)


def spoil(path: Path) -> None:
    """Flips the signs of 128 outputs, or the last bits of indices, two thirds of the way in."""
    with h5py.File(path, "r+") as file:
        dataset = file["outputs"].get("out") or next(iter(file["outputs"].values()))
        values = dataset[...]
        bits = values.reshape(-1).view(f"u{values.itemsize}")
        bits[len(bits) * 2 // 3 :][:128] ^= 1 if values.dtype.kind == "i" else 1 << (8 * values.itemsize - 1)
        dataset[...] = values


def measure(program: Path, workload: Workload, calls: int) -> tuple[float, float, float]:
    """The seconds of the oracle, of PyTorch, and of the oracle once some outputs are wrong."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.h5" for number in range(calls)]

        def check(status: int) -> None:
            finished = subprocess.run([program, "check", *paths], capture_output=True, text=True)
            if finished.returncode != status:
                raise RuntimeError(f"{workload.op} exited with {finished.returncode}: {finished.stdout}")

        for seed, path in enumerate(paths):
            write_capture(path, workload, seed)
        ours = median_seconds(partial(check, 0), ROUNDS)
        theirs = median_seconds(partial(check_with_pytorch, paths, workload), ROUNDS)
        spoil(paths[0])
        return ours, theirs, median_seconds(partial(check, 1), 1)


def rows(program: Path, only: str) -> Iterator[Row]:
    peer = "" if DEVICE == "cpu" else f"; PyTorch has an {torch.cuda.get_device_name()}"
    yield heading("`check`", f"{torch.get_num_threads()} cores (failing){peer}")
    kinds = {"serving sizes": SERVING}
    if DEVICE == "cpu":
        kinds |= {"smaller calls": SMALLER, f"others{NOT_TUNED}": UNTUNED, "attention, GEMMs and experts": LARGE_OPS}
        kinds |= {"other formats and options": VARIANTS, "beside stronger peers": STRONGER_PEERS}
        kinds[IN_A_FOLDER] = [workload for workload in SERVING if workload.op in ("moe_route", "argmax")]
    for kind, workloads in kinds.items():
        gains = []
        for workload in (workload for workload in workloads if fnmatch(workload.op, only)):
            ours, theirs, failing = measure(program, workload, LAYERS if kind == IN_A_FOLDER else 1)
            gains.append(theirs / ours)
            shape = workload.shape + (NOT_TUNED if workloads is UNTUNED else "")
            shape += f", {kind}" if kind == IN_A_FOLDER else ""
            times = f"{duration(ours)} ({duration(failing)})", "PyTorch", duration(theirs)
            yield Row(f"`{workload.op}`", shape, *times, f"{gains[-1]:.1f}x")
        if len(gains) == len(workloads):
            mean = statistics.geometric_mean(gains)
            yield Row("*Geometric mean*", f"*{kind}*", result=f"*{mean:.1f}x*")
