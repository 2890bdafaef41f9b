"""The hook on upstream's real kernels, in the forms that examples/server does not call. Needs a GPU."""

import collections
import importlib.util

import pytest
import torch
from capture_support import calls, capture_program, radiance_diff

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

OPERANDS = """
import torch
torch.set_default_device("cuda")
torch.set_grad_enabled(False)
torch.manual_seed(0)
def normal(*shape): return torch.randn(*shape).bfloat16()
def integers(values): return torch.tensor(values, dtype=torch.int32)
q, k, v, a, b = normal(1, 150, 2, 128), normal(1, 150, 2, 128), normal(1, 150, 4, 128), normal(150, 4), normal(150, 4)
A_log, dt_bias = torch.randn(4) - 2, torch.randn(4)
g, beta, cu_seqlens = -torch.rand(1, 150, 4) / 20, torch.rand(1, 150, 4), integers([0, 100, 150])
"""

VLLM = """
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.third_party.flash_linear_attention import ops
from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd, rmsnorm_fn

pool, weight, drafts, accepted = normal(9, 5, 256).mT, normal(256, 4), integers([0, 3, 6, 6]), integers([2, 1, 1])
causal_conv1d_update(normal(8, 512)[:, :256], pool, weight, None, "silu", integers([7, 2, 0]), accepted, drafts, 3)
causal_conv1d_update(normal(2, 256, 2), normal(9, 256, 3), weight, normal(256), None, integers([4, 8]))
ops.fused_sigmoid_gating_delta_rule_update(
    A_log, a[:8], b[:8], dt_bias, q[:, :8], k[:, :8], v[:, :8], initial_state=torch.randn(12, 4, 128, 128) / 4,
    cu_seqlens=drafts, ssm_state_indices=integers([[9, 4, 2], [5, 11, 1], [0, 0, 0]]), num_accepted_tokens=accepted,
    use_qk_l2norm_in_kernel=True)
ops.chunk_gated_delta_rule(q, k, v, g, beta, None, torch.randn(2, 4, 128, 128), True, cu_seqlens,
                           use_qk_l2norm_in_kernel=True)
ops.fused_post_conv_gating(a, b, A_log, dt_bias)
rmsnorm_fn(v[0], normal(128), None, z=normal(150, 4, 128))
layer_norm_fwd(v[0].flatten(1), normal(128).expand(4, 128), None, 1e-6, z=normal(150, 512), group_size=128,
               is_rms_norm=True)

x, slots = normal(2, 256), integers([4, 8])
causal_conv1d_update(x, pool, weight, None, "silu", slots)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    causal_conv1d_update(x, pool, weight, None, "silu", slots)
graph.replay()
torch.cuda.synchronize()
"""

FLA = """
from fla.modules import FusedRMSNormGated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

common = dict(initial_state=torch.randn(2, 4, 128, 128), output_final_state=True, cu_seqlens=cu_seqlens.long(),
              use_qk_l2norm_in_kernel=True)
fused = dict(use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias, use_beta_sigmoid_in_kernel=True, state_v_first=True)
chunk_gated_delta_rule(q, k, v, g=a[None], beta=b[None], **common, **fused)
fused_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, **common)
fused_recurrent_gated_delta_rule(q, k, v, g=a[None], beta=b[None], **common, **fused)
FusedRMSNormGated(128).bfloat16()(v, normal(1, 150, 4, 128))
"""


def recorded_ops(folder, package, source):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    outcome = capture_program(folder, OPERANDS + source)
    assert outcome.returncode == 0, outcome.stderr
    verdict = radiance_diff("check", folder / "calls")
    print(outcome.stderr, verdict.stdout)
    assert verdict.returncode == 0
    return collections.Counter(call["op"] for call in calls(folder / "calls")), outcome.stderr


def test_vllm(tmp_path):
    ops, messages = recorded_ops(tmp_path, "vllm", VLLM)
    stages = {"l2norm": 2, "gdn_chunk_o": 1, "gdn_prefill": 1}
    assert ops == {"causal_conv1d_update": 3, "gdn_decode": 1, "gdn_gating": 1, "gated_rmsnorm": 2, **stages}
    assert "skipped 1 calls: made during graph capture" in messages


def test_fla(tmp_path):
    ops, messages = recorded_ops(tmp_path, "fla", FLA)
    assert (ops["gdn_prefill"], ops["gated_rmsnorm"]) == (3, 1)
    assert "skipped" not in messages
