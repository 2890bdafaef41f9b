"""python -m radiance_oracle run, and the adapters as far as they go without a GPU."""

import importlib
import json
import shlex
from pathlib import Path

import pytest
import torch

import radiance_oracle as ro
from radiance_oracle.adapters.upstream import Upstream, state_with_dense_slots
from radiance_oracle.call import Call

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


@pytest.mark.parametrize("ending", ["sys.exit(0)", "os._exit(0)"])
def test_a_file_that_exits_on_import_shows_nothing_and_leaves_no_old_report(command, ending):
    Path("quits.py").write_text(f"import os, sys\n{ending}\n")
    Path("report.json").write_text('{"ok": true}')
    finished = command("run quits.py --json report.json")
    assert (finished.returncode, Path("report.json").exists()) == (3, False)
    assert "when it is imported" in finished.stderr


def test_a_namesake_does_not_cover_for_a_kernel_that_showed_nothing(command):
    Path("twins.py").write_text(
        "import mine\nfirst = mine.ro.kernel('l2norm')(lambda call: mine.right(call))\n"
        "second = mine.ro.kernel('l2norm', dtype='f16')(lambda call: mine.right(call))\n"
    )
    assert command("run twins.py --device cpu --cases 1 --set dtype=bf16").returncode == 3


def test_bad_usage_leaves_no_old_report(command):
    Path("report.xml").write_text("<testsuites/>")
    assert command("run mine.py --cases many --junit report.xml").returncode == 2
    assert not Path("report.xml").exists()


@pytest.mark.parametrize("line", ["mine.py --json x.safetensors", "mine.py --html link", "mine --junit mine.py"])
def test_a_report_overwrites_neither_data_nor_input(command, line):
    Path("x.safetensors").write_text("precious")
    Path("link").symlink_to("x.safetensors")
    finished = command(f"run {line} --device cpu --cases 1")
    assert (finished.returncode, "would overwrite" in finished.stderr, "chatter" in finished.stderr) == (2, True, False)
    assert (Path("x.safetensors").read_text(), Path("mine.py").read_text()) == ("precious", KERNELS)


def test_a_report_that_cannot_be_written_is_exit_2(command):
    finished = command("run mine.py --kernel right --backend cpu --cases 1 --max-failures 1 --json /dev/full")
    assert (finished.returncode, "1 passed" in finished.stdout) == (2, True)


def test_a_rerun_brings_the_earlier_calls_that_it_needs(command):
    Path("tires.py").write_text(
        "from mine import ro, right\ncalls = []\n@ro.kernel('l2norm')\ndef tires(call):\n"
        "    calls.append(0)\n    return right(call) * (1 if len(calls) < 3 else 2)\n"
    )
    line = "run tires.py --kernel tires --device cpu --workers 1 --max-failures 1 --set launch=eager --set repeats=1"
    rerun = json.loads(command(f"{line} --json -").stdout)["results"][-1]["rerun"]
    assert "2 passed, 1 failed" in command(rerun.removeprefix("python -m radiance_oracle")).stdout


def test_the_package_imports_without_torch(python):
    assert python("-c", "import sys, radiance_oracle; sys.exit('torch' in sys.modules)").returncode == 0


def test_the_vllm_adapter_covers_every_op_of_the_delta_net():
    adapter = importlib.import_module("radiance_oracle.adapters.vllm")
    covered = {value.op for value in vars(adapter).values() if isinstance(value, ro.Kernel)}
    delta_net = {op.name for op in ro.ops() if op.name.startswith(("causal_conv1d_", "gdn_"))}
    assert delta_net | {"l2norm", "gated_rmsnorm"} <= covered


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


def test_a_pool_with_gaps_in_its_slots_is_updated_through_a_copy_unless_it_has_unmapped_slots():
    memory = torch.zeros(2, 3, 4)
    with state_with_dense_slots(Call("gdn_decode", "gdn_decode", {"state": memory[..., :2]}, 0)) as state:
        assert state.is_contiguous()
        state += 1
    assert memory[..., :2].eq(1).all()
    assert memory[..., 2:].eq(0).all()

    far = "gdn_decode slot_reach=2^32"
    with state_with_dense_slots(Call("gdn_decode", far, {"state": memory}, 0)) as state:
        assert state is memory
    with pytest.raises(ro.Decline), state_with_dense_slots(Call("gdn_decode", far, {"state": memory[..., :2]}, 0)):
        pass


@pytest.mark.parametrize(
    ("shape", "group"), [("k=96 block=1x32", 32), ("k=40 block=row", 40), ("k=720 block=1x128", None)]
)
def test_the_4_bit_adapter_passes_the_true_group_size(monkeypatch, shape, group):
    adapter = importlib.import_module("radiance_oracle.adapters.vllm_gemm")

    def decline(*arguments):
        raise ro.Decline(f"groups of {arguments[-1]}")

    monkeypatch.setattr(adapter, "_w4a16", decline)
    report = ro.run("int4_gemm", adapter.w4a16, device="cpu", case=f"int4_gemm n=8 {shape}", workers=0)
    assert (f"groups of {group}" if group else "partial last group") in str(report)
