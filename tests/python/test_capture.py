"""The capture hook and `convert`, on the CPU."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import xml.etree.ElementTree

import pytest
import torch
from capture_support import EXAMPLE, HOOK, RADIANCE_DIFF, calls, capture_program, radiance_diff, run
from safetensors.torch import load_file

CONV = """
import torch
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

def serve(steps=1, layers=1, slots=(9, 0, 4)):
    torch.manual_seed(0)
    weights = [torch.randn(32, 4).bfloat16() for _ in range(layers)]
    pool = torch.randn(12, 3, 32).bfloat16().mT
    for _ in range(steps):
        for weight in weights:
            x = torch.randn(3, 48).bfloat16()[:, :32]
            out = causal_conv1d_update(x, pool, weight, None, "silu", torch.tensor(slots, dtype=torch.int32))
    print(out.tolist(), pool.float().sum().item(), torch.rand(1).item(), flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    """Has a package with vLLM's layout, whose conv is plain torch."""
    module = tmp_path / "vllm/model_executor/layers/mamba/ops/causal_conv1d.py"
    module.parent.mkdir(parents=True)
    shutil.copy(EXAMPLE / "torch_kernels.py", module)
    return tmp_path


def edit_kernel(folder, old, new):
    module = next(folder.rglob("causal_conv1d.py"))
    assert old in module.read_text()
    module.write_text(module.read_text().replace(old, new))


def zipapp(folder):
    assert run(sys.executable, HOOK, "--zipapp", folder / "capture.pyz").returncode == 0
    return folder / "capture.pyz"


def assert_check(folder, exit_code, *texts):
    for form in ((), ("--json", "-"), ("--junit", "-"), ("--html", "-")):
        verdict = radiance_diff("check", folder / "calls", *form)
        assert verdict.returncode == exit_code, verdict.stdout
        assert all(text in verdict.stdout for text in texts), verdict.stdout


def test_the_zipapp_records_chosen_steps_and_changes_nothing(folder):
    outcome = capture_program(folder, CONV + "serve(4, 2)", "--steps", "1:3", hook=zipapp(folder))
    assert outcome.stdout == run(sys.executable, folder / "program.py").stdout != ""
    recorded = calls(folder / "calls")
    assert [(call["meta"]["step"], call["meta"]["layer"]) for call in recorded] == [(1, 0), (1, 1), (2, 0), (2, 1)]
    first = recorded[0]
    assert first["pools"]["conv_state"]["slots"] == [0, 9, 4]
    assert load_file(first["path"])["inputs/slot"].tolist() == [1, 0, 2]
    assert (first["strides"]["inputs/x"], first["strides"]["inputs/conv_state"]) == ([48, 1], [96, 1, 32])
    assert {path.stat().st_mode & 0o777 for path in (folder / "calls").iterdir()} == {0o600}
    assert radiance_diff("check", folder / "calls").returncode == 0

    again = capture_program(folder, "")
    assert again.returncode == 2
    assert "already has captures" in again.stderr


def test_a_stray_write_to_a_slot_that_was_left_out_fails(folder):
    edit_kernel(folder, "    return x\n", "    conv_state[7, 5, 1] *= -1\n    return x\n")
    capture_program(folder, CONV + "serve()")
    verdict = radiance_diff("check", folder / "calls")
    assert verdict.returncode == 1
    assert "checksum" in verdict.stdout


def test_workers_are_recorded_and_an_existing_sitecustomize_still_runs(folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("GREETING = 'from the site'")
    source = """
import multiprocessing, sitecustomize
if __name__ == "__main__":
    print(sitecustomize.GREETING, flush=True)
    serve()
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=serve)
        worker.start()
        worker.join()
    raise SystemExit(7)
"""
    environment = {**os.environ, "PYTHONPATH": str(folder / "site"), "OMP_NUM_THREADS": "1"}
    outcome = capture_program(folder, CONV + source, env=environment)
    assert outcome.returncode == 7, outcome.stderr
    assert "from the site" in outcome.stdout
    assert sorted(call["meta"]["rank"] for call in calls(folder / "calls")) == [0, 1, 2]


def test_the_cap_ends_the_capture_and_not_the_program(folder):
    outcome = capture_program(folder, CONV + "serve(9)", "--max-bytes", "10k")
    assert (outcome.returncode, outcome.stdout != "") == (0, True)
    assert outcome.stderr.count("the capture ends here") == 1
    assert 0 < sum(path.stat().st_size for path in (folder / "calls").glob("*.safetensors")) <= 10_000
    assert_check(folder, 3, "--max-bytes")


@pytest.mark.parametrize("limit", [1000, 0])
def test_a_failed_write_ends_the_capture_and_leaves_no_part_of_a_file(folder, limit):
    source = f"import resource; serve(); resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit})); serve(2)"
    outcome = capture_program(folder, CONV + source)
    assert (outcome.returncode, outcome.stdout.count("\n")) == (0, 2)
    assert "the capture ends here, and the program goes on: cannot write" in outcome.stderr
    assert sorted(path.suffix for path in (folder / "calls").iterdir()) == [".json", ".safetensors"]
    assert_check(folder, 3, "cut short")


DEATHS = {
    "killed by signal 9": "os.kill(os.getpid(), 9)",
    "the recorder was killed": "os.kill(os.getppid(), 9)",
    "died during a call": "causal_conv1d_update.__wrapped__.__globals__['torch'] = Fatal(); serve()",
}


@pytest.mark.parametrize("cause", DEATHS)
def test_a_killed_recorder_is_not_green(folder, cause):
    fatal = "import os\nclass Fatal:\n    def __getattr__(self, name): os._exit(0)\n"
    capture_program(folder, CONV + fatal + "serve()\n" + DEATHS[cause], env={**os.environ, "TMPDIR": str(folder)})
    assert_check(folder, 3, cause)


def test_calls_that_cannot_be_judged_are_skipped_and_counted(folder):
    edit_kernel(folder, "    null_block_id: int = 0,\n", "    null_block_id: int = 0,\n    novelty=None,\n")
    source = """
from unittest import mock
def _dummy_run(): serve(3)
_dummy_run()
with mock.patch("torch.cuda.is_initialized"), mock.patch("torch.cuda.is_current_stream_capturing"):
    serve(2)
one = torch.ones(1, 1)
causal_conv1d_update(one, torch.ones(2, 1, 1), torch.ones(1, 2), None, "silu", torch.tensor([1]), novelty=one)
serve()
"""
    outcome = capture_program(folder, CONV + source)
    assert outcome.returncode == 0, outcome.stderr
    assert "skipped 3 calls: made on dummy data" in outcome.stderr
    assert "skipped 2 calls: made during graph capture" in outcome.stderr
    assert "skipped 1 calls: causal_conv1d_update: no op has its argument novelty" in outcome.stderr
    assert len(calls(folder / "calls")) == 1
    assert_check(folder, 0, "skipped 3 calls: made on dummy data")


def with_zipapp(folder):
    return {**os.environ, "PYTHONPATH": str(zipapp(folder))}


def test_the_decorator_records_any_function(folder):
    source = """
import torch
from capture import capture, mark

@capture("l2norm", names={"rows": "x", "block": None})
def normalise(rows, out, eps=1e-3, block=64):
    out.copy_(rows * (rows.square().sum(-1, keepdim=True) + eps).rsqrt())

@capture("gdn_gating", outputs=("g", "beta"))
def gates(a, b, A_log, dt_bias):
    return -A_log.exp() * torch.nn.functional.softplus(a + dt_bias), b.sigmoid()

@capture("skinny_gemm")
def product(x, weight):
    return x @ weight.T

mark(step=40, layer=2)
normalise(torch.randn(5, 16), torch.empty(5, 16))
gates(*torch.randn(2, 3, 4), *torch.randn(2, 4))
product(*torch.randn(2, 4, 4))
try:
    product(torch.ones(2), torch.ones(3, 3))
except RuntimeError:
    print("the error is the program's own")
"""
    outcome = capture_program(folder, source, "--op", "l2*", "--op", "gdn_*", env=with_zipapp(folder))
    assert "the error is the program's own" in outcome.stdout, outcome.stderr
    norm, gates = calls(folder / "calls")
    assert (norm["params"], norm["meta"]["step"], gates["meta"]["layer"]) == ({"eps": 1e-3}, 40, 2)
    assert radiance_diff("check", folder / "calls").returncode == 0


def test_the_decorator_drops_nothing_in_silence(folder):
    source = """
import numpy, torch
from capture import capture, mark

@capture("l2norm")
def normalise(x, eps):
    return x * (x.square().sum(-1, keepdim=True) + float(eps[0] if isinstance(eps, list) else eps)).rsqrt()

mark(step=numpy.int64(3))
x = torch.randn(5, 3, 16)
for eps in (numpy.float32(0.5), numpy.array(0.5), torch.tensor(0.5), torch.tensor([0.5]), [0.5]):
    normalise(x, eps)
torch.compile(lambda x: normalise(x, 0.5), backend="eager", fullgraph=True)(x)
try:
    normalise(x, None)
except TypeError:
    pass
"""
    outcome = capture_program(folder, source, env=with_zipapp(folder))
    assert outcome.returncode == 0, outcome.stderr
    assert_check(folder, 2, "arguments/eps is a list", "it ran under torch.compile", "it raised TypeError")
    assert "4 passed, 0 failed, 1 unreadable" in radiance_diff("check", folder / "calls").stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGQUIT, signal.SIGRTMIN])
def test_a_signal_reaches_the_program_and_a_second_capture_is_refused(tmp_path, number):
    program = f"import os, signal; signal.signal({number:d}, lambda *_: os._exit(5)); print(flush=True); os.read(0, 1)"
    command = [sys.executable, HOOK, "-o", tmp_path, "--", sys.executable, "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        assert "another capture" in run(sys.executable, HOOK, "-o", tmp_path, "true").stderr
        launcher.send_signal(number)
        assert launcher.wait(60) == 5
    assert run(sys.executable, HOOK, "-o", tmp_path, "true").returncode == 0


def test_op_takes_every_op_of_the_catalogue(tmp_path):
    ops = re.findall(r"^### (\w+)$", radiance_diff("ops", "--all").stdout, re.MULTILINE)
    assert "l2norm" in ops
    flags = [f"--op={op}" for op in ops]
    installed = ["-m", "radiance_oracle", "capture"]
    run(sys.executable, *installed, "--zipapp", tmp_path / "capture.pyz")
    for command in (installed, [tmp_path / "capture.pyz"]):
        outcome = run(sys.executable, *command, "-o", tmp_path, *flags, "--own-op", "swiglu", "true")
        assert outcome.returncode == 0, outcome.stderr
        misspelt = run(sys.executable, *command, "-o", tmp_path, "--op", "l2nrom", "true")
        assert (misspelt.returncode, "'l2nrom' matches none of" in misspelt.stderr) == (2, True)


@pytest.mark.parametrize(
    "words",
    [["--steps", "5:2", "true"], ["--max-bytes", "lots", "true"], [], ["no-such-program"]],
)
def test_bad_usage_exits_2(tmp_path, words):
    assert run(sys.executable, HOOK, "-o", tmp_path, *words).returncode == 2


@pytest.fixture
def convert(monkeypatch):
    """The package without its native part."""
    package = type(sys)("oracle_files")
    package.__path__ = [str(HOOK.parent)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    from oracle_files.torch_files import main

    return lambda *words: main([str(word) for word in words])


def norm_call(scale=1.0):
    x = torch.randn(4, 32)[:, :16]
    out = scale * x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    return {"op": "l2norm", "params": {"eps": 1e-6}, "inputs": {"x": x}, "outputs": {"out": out}}


def test_convert_makes_a_capture_and_overwrites_nothing(tmp_path, convert):
    torch.save(norm_call(), tmp_path / "call.pt")
    assert convert(tmp_path / "call.pt", tmp_path / "call.safetensors") == 0
    assert radiance_diff("check", tmp_path).returncode == 0
    assert calls(tmp_path)[0]["strides"]["inputs/x"] == [32, 1]
    assert convert(tmp_path / "call.pt", "-o", tmp_path / "call.safetensors") == 2


def test_convert_drops_no_parameter(tmp_path, convert):
    call = norm_call()
    del call["params"]
    for name, content, exit_code, text in (
        ("among_inputs", call | {"inputs": call["inputs"] | {"eps": 0.5}}, 1, "1 failed"),
        ("misnamed", call | {"parameters": {"eps": 0.5}}, 2, "parameters/eps is 0.5"),
        ("at_the_top", call | {"eps": 0.5}, 2, "eps is an attribute of the root"),
    ):
        torch.save(content, tmp_path / f"{name}.pt")
        assert convert(tmp_path / f"{name}.pt") == 0
        verdict = radiance_diff("check", tmp_path / f"{name}.safetensors")
        assert (verdict.returncode, text in verdict.stdout) == (exit_code, True), verdict.stdout


def test_convert_runs_no_code(tmp_path, convert):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": torch.ones(1), "y": Payload()}, tmp_path / "code.pt")
    assert convert(tmp_path / "code.pt") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["code.pt"]


def test_reports_parse_and_colour_only_a_terminal(tmp_path, convert):
    torch.save(norm_call(1.5) | {"meta": {"step": "<b>\x1b\x00&"}}, tmp_path / "call.pt")
    convert(tmp_path / "call.pt", tmp_path / "<\x07>.safetensors")
    suites = xml.etree.ElementTree.fromstring(radiance_diff("check", tmp_path, "--junit", "-").stdout)
    assert "[step <b>\\x1b\\x00&]" in suites.find(".//failure").text

    for variables, is_coloured in (({}, True), ({"NO_COLOR": "1"}, False)):
        reader, writer = pty.openpty()
        subprocess.run([RADIANCE_DIFF, "check", tmp_path], stdout=writer, env={"TERM": "xterm", **variables})
        assert (b"\x1b" in os.read(reader, 4096)) == is_coloured
        os.close(reader)
        os.close(writer)
