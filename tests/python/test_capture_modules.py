"""The hook on a program's modules and torch.ops: what it records, what it counts, and what it leaves alone."""

import json
import os
import sys

from capture_support import HOOK, calls, capture_program, not_seen, radiance_diff, run

MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
torch.set_grad_enabled(False)
library = torch.library.Library("mine", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CPU")

class OwnRMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.eps, self.weight = 1e-5, nn.Parameter(torch.rand(size))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * (1 + self.weight)

class CenteredRMSNorm(OwnRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other, self.drop = OwnRMSNorm(16), CenteredRMSNorm(16), nn.Dropout(0)
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        heads = self.linear(self.drop(self.norm(x))).view(1, -1, 2, 8).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).reshape(x.shape)
        return x + torch.ops.mine.twice(self.other(F.silu(mixed))).softmax(-1)

model, x = nn.Sequential(Block(), Block()), torch.randn(5, 16)
"""


def test_known_kinds_are_recorded_and_the_rest_counted(tmp_path):
    source = """
model[1].linear.register_forward_hook(lambda module, inputs, out: out * 3)
for _ in range(3):
    print(model(x).tolist())
assert "forward" not in vars(model[1].linear)
"""
    outcome = capture_program(tmp_path, MODEL + source, "--steps", "1:")
    assert outcome.stdout == run(sys.executable, tmp_path / "program.py").stdout != "", outcome.stderr
    ops = ("rmsnorm", "skinny_gemm", "paged_attention", "act_and_mul")
    moments = [(call["meta"]["step"], call["meta"]["layer"], call["op"]) for call in calls(tmp_path / "calls")]
    assert moments == [(step, layer, op) for step in (1, 2) for layer in (0, 1) for op in ops]
    (tally,) = (json.loads(path.read_text()) for path in (tmp_path / "calls").glob("unseen-*.json"))
    counts = {"__main__.CenteredRMSNorm": 4, "torch.ops.mine.twice": 4, "__main__.Block": 4}
    assert tally == {"rank": 0, "layers": [0, 1], "not_seen": counts}
    assert "not seen: " in outcome.stderr
    assert radiance_diff("check", tmp_path / "calls").returncode == 0


def test_a_first_step_with_nothing_hooked_is_told_at_once(tmp_path):
    source = "model(x); import sys; print('the second step', file=sys.stderr); model(x)"
    messages = capture_program(tmp_path, MODEL + source, "--op", "l2nrom").stderr
    assert messages.count("no call that --op l2nrom selects was hooked") == 1
    assert messages.index("the first step has ended") < messages.index("the second step")
    assert "no recorded call is of the op 'l2nrom'" in messages


def test_a_graph_replay_is_counted(tmp_path):
    source = """
import contextlib, torch
with contextlib.suppress(Exception):  # There may be no GPU.
    torch.cuda.CUDAGraph.replay(None)
"""
    capture_program(tmp_path, source)
    assert not_seen(tmp_path / "calls") == {"torch.cuda.graphs.CUDAGraph": 1}


def test_the_program_keeps_its_memory_compilers_and_fast_paths(tmp_path):
    source = """
import gc, weakref
from radiance_oracle import capture

class Caller:
    def work(self):
        big = torch.ones(4, 16)
        capture("l2norm")(lambda x: x / 4)(big)
        model(big)
        kept = weakref.ref(big)
        del big
        return kept() is None

class Outer(nn.Module):
    def forward(self, x):
        return compiled(x) + scripted(x) + encoder(x[None])[0]

gc.disable()
print(Caller().work())
compiled = torch.compile(lambda x: model[0].linear(F.silu(x)), backend="eager", fullgraph=True)
scripted, encoder = torch.jit.script(nn.Linear(16, 16)), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
print(Outer()(x).tolist())
"""
    outcome = capture_program(tmp_path, MODEL + source)
    assert outcome.stdout.startswith("True\n"), outcome.stderr
    assert outcome.stdout == run(sys.executable, tmp_path / "program.py").stdout
    assert not_seen(tmp_path / "calls")["torch.nn.modules.transformer.TransformerEncoderLayer"] == 1


def test_a_failure_of_the_hook_is_reported_and_harms_nothing(tmp_path):
    source = """
import sys
sys.modules["_radiance_capture.torch_hooks"].layer_numbers = None
sys.modules["_radiance_capture.bindings.layer_plans"].linear = None
print(model(x).shape)
"""
    outcome = capture_program(tmp_path, MODEL + source)
    assert (outcome.returncode, outcome.stdout) == (0, "torch.Size([5, 16])\n")
    assert "the hook failed: TypeError" in outcome.stderr
    assert "Linear: TypeError" in outcome.stderr
    assert "rmsnorm" in {call["op"] for call in calls(tmp_path / "calls")}


CUSTOM_OP = """
import torch

class Clipped(torch.nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error, self.gain = error, torch.nn.Parameter(torch.rand(8))

    def forward_native(self, x):
        self.cache = x.clamp(max=0.5)
        return self.cache * self.gain

    def forward(self, x):
        return torch.where(x > 0.5, 0.5, x) * self.gain * self.error

class Opaque(Clipped):
    def forward_native(self, x):
        return x * x.sum().item()
"""


def test_a_custom_op_is_judged_by_its_forward_native_and_listed(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/layers.py").write_text(CUSTOM_OP)
    (tmp_path / "vllm/_custom_ops.py").write_text("def wvSplitK(a, b): ...")
    source = """
import torch
from vllm.layers import Clipped, Opaque
model = torch.nn.Sequential(*map(torch.nn.Sequential, (Clipped(1), Clipped(1.2), Opaque(1))))
model(torch.randn(4, 8))
assert not hasattr(model[0][0], "cache")
"""
    outcome = capture_program(tmp_path, source)
    assert outcome.returncode == 0, outcome.stderr
    verdict = radiance_diff("check", tmp_path / "calls").stdout
    assert verdict.startswith("First bad call: step 0, layer 1, rank 0, Clipped\n")
    assert "1 passed, 1 failed" in verdict
    assert not_seen(tmp_path / "calls") == {"vllm.layers.Opaque": 1}

    listing = run(sys.executable, HOOK, "--list", env={**os.environ, "PYTHONPATH": str(tmp_path)}).stdout
    assert all(text in listing for text in ("_custom_ops:wvSplitK", "linear:Linear", "sglang is not installed"))
    assert "LLMM1" not in listing
