"""Times the whole `radiance-diff check` process beside a PyTorch check of the same file, on the same cores.

PyTorch reads the file, runs a vectorised f32 reference and calls assert_close; its import is not counted.
Needs torch and h5py.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import torch
from oracle_cases import OTHERS, SERVING, Tensors, Workload


def write_capture(path: Path, workload: Workload) -> None:
    torch.manual_seed(0)
    inputs = workload.inputs()
    with h5py.File(path, "w") as file:
        file.attrs["op"] = workload.op
        for group, tensors in (("inputs", inputs), ("outputs", workload.reference(inputs, True))):
            for name, tensor in tensors.items():
                is_bf16 = tensor.dtype == torch.bfloat16
                bits = tensor.contiguous().view(torch.uint16) if is_bf16 else tensor
                dataset = file.create_dataset(f"{group}/{name}", data=bits.numpy())
                if is_bf16 or name in workload.dtypes:
                    dataset.attrs["dtype"] = workload.dtypes.get(name, "bf16")


def read_group(group: h5py.Group) -> Tensors:
    tensors = {name: torch.from_numpy(dataset[...]) for name, dataset in group.items()}
    return {name: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for name, t in tensors.items()}


def check_with_pytorch(path: Path, workload: Workload) -> None:
    with h5py.File(path) as file:
        inputs, outputs = read_group(file["inputs"]), read_group(file["outputs"])
    for name, expected in workload.reference(inputs, False).items():
        torch.testing.assert_close(outputs[name], expected, rtol=5e-2, atol=1e-1)


def milliseconds(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        action()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def measure(program: Path, path: Path, workload: Workload, rounds: int) -> tuple[float, float, float]:
    def check(**environment: str) -> float:
        command = [str(program), "check", str(path)]
        return milliseconds(
            lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | environment), rounds
        )

    return check(), check(OMP_NUM_THREADS="1"), milliseconds(lambda: check_with_pytorch(path, workload), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/bin/radiance-diff")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, median of {arguments.rounds}")
    for workloads in (SERVING, OTHERS):
        print("\n| Call | Oracle, ms | On one core, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|---|")
        gains = []
        for workload in workloads:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "call.h5"
                write_capture(path, workload)
                oracle, serial, pytorch = measure(arguments.program, path, workload, arguments.rounds)
            gains.append(pytorch / oracle)
            print(f"| {workload.name} | {oracle:.0f} | {serial:.0f} | {pytorch:.0f} | {gains[-1]:.1f}x |", flush=True)
        print(f"| Geometric mean | | | | {statistics.geometric_mean(gains):.1f}x |")


if __name__ == "__main__":
    main()
