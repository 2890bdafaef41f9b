"""python -m radiance_oracle run, and the adapters as far as they go without a GPU."""

import importlib
import json
import shlex
from pathlib import Path

import pytest

import radiance_oracle as ro
from radiance_oracle.adapters.upstream import Upstream

KERNELS = """
import os
import torch
import radiance_oracle as ro

@ro.kernel("l2norm")
def right(call):
    print("chatter")
    x = call.x.float()
    return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps)).to(call.x.dtype)

@ro.kernel("l2norm")
def dies(call):
    os.abort()

@ro.kernel("l2norm", dtype="bf16")
def wrong(call):
    return right(call) * 2
"""


@pytest.fixture
def command(python):
    Path("mine.py").write_text(KERNELS)
    return lambda line: python("-m", "radiance_oracle", *shlex.split(line))


def test_each_kernel_has_its_own_process_and_failures_rerun(command):
    finished = command("run mine.py --device cpu --cases 5 --jobs 2 --json - --junit report.xml --save saved")
    assert finished.returncode == 1
    results = json.loads(finished.stdout)["results"]
    assert {(result["kernel"], result["status"]) for result in results} == {
        ("right", "pass"),
        ("dies", "crashed"),
        ("wrong", "fail"),
    }
    assert next(result["case"] for result in results if result["kernel"] == "dies") == results[0]["case"]
    assert next(result["shrunk"]["case"] for result in results if result["kernel"] == "dies") == "l2norm"
    assert "<failure" in Path("report.xml").read_text()
    assert ro.check("saved").counts["fail"] == 2
    rerun = command(results[-1]["rerun"].removeprefix("python -m radiance_oracle"))
    assert "0 passed, 1 failed" in rerun.stdout


def test_a_crash_without_workers_costs_only_that_kernel(command):
    results = json.loads(command("run mine.py --device cpu --cases 1 --workers 0 --json -").stdout)["results"]
    assert [result["status"] for result in results] == ["pass", "crashed", "fail"]
    assert results[1]["case"] == results[0]["case"]


def test_the_torch_adapter_passes(command):
    finished = command("run torch --device cpu --cases 20 --set dtype=bf16")
    assert finished.returncode == 0, finished.stdout
    assert "pass torch.linear" in finished.stdout


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run absent_module", 2, "cannot load absent_module"),
        ("run mine.py --kernel nothing", 2, "has right, dies, wrong"),
        ("run mine.py --set taps=4", 2, "--set taps=4"),
        ("run mine.py --kernel right --device cuda:99", 3, "no cuda:99"),
        ("run mine.py --kernel wrong --set dtype=f16", 3, "declined"),
    ],
)
def test_exit_codes(command, line, code, message):
    finished = command(line)
    assert finished.returncode == code
    assert message in finished.stdout + finished.stderr


def test_the_package_imports_without_torch(python):
    assert python("-c", "import sys, radiance_oracle; sys.exit('torch' in sys.modules)").returncode == 0


def test_the_vllm_adapter_covers_every_op_that_vllm_has():
    adapter = importlib.import_module("radiance_oracle.adapters.vllm")
    covered = {value.op for value in vars(adapter).values() if isinstance(value, ro.Kernel)}
    assert {op.name for op in ro.ops()} - covered == {"skinny_gemm", "nvfp4_gemv"}


def test_upstream_is_found_after_a_move_and_only_its_own_refusals_decline(tmp_path, monkeypatch):
    package = tmp_path / "moved"
    package.mkdir()
    (package / "old.py").write_text(
        "import json\ndef check(width):\n    assert width < 5, 'too wide'\n    return json.loads('{' * width or '1')\n"
    )
    (package / "broken.py").write_text("import some_absent_dependency\n")
    monkeypatch.syspath_prepend(tmp_path)
    check = Upstream("moved.new.place:check", "moved.old:check")
    assert (check(0), check.takes("width"), check.takes("height")) == (1, True, False)
    with pytest.raises(ro.Decline, match="too wide"):
        check(5)
    with pytest.raises(json.JSONDecodeError):
        check(1)
    with pytest.raises(ro.Decline, match="has no absent"):
        Upstream("moved.old:absent")()
    with pytest.raises(ModuleNotFoundError):
        Upstream("moved.broken:check")()
