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

VLLM_LAYERS = """
from types import SimpleNamespace
from vllm.kernels.triton.fused_sigmoid_gate_mul import fused_sigmoid_gate_mul
from vllm.model_executor.layers.fused_qk_norm_rope import fused_qk_rmsnorm_rope_gate
from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm
from vllm.models.qwen3_5.nvidia.ops.fused_norm_quant import gemma_add_rms_norm
from vllm.third_party.flash_linear_attention.ops import fused_gdn_decode_post_conv_mtp as speculative
from vllm.third_party.flash_linear_attention.ops.fused_gdn_prefill_post_conv import fused_post_conv_prep
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

x, mixed = normal(5, 512), normal(5, 1024)
gemma_add_rms_norm(x, normal(5, 512), normal(512), 1e-6)
fused_sigmoid_gate_mul(x, normal(5, 512))
fused_qk_rmsnorm_rope_gate(mixed, normal(5, 256), normal(256), normal(256), normal(99, 64), torch.randint(99, (3, 5)),
                           1e-6, 2, 1, 256, 64, [11, 11, 10], 1.0)
fused_post_conv_prep(mixed, a[:5], b[:5], A_log, dt_bias, 2, 128, 128, output_g_exp=True)
speculative.fused_gdn_decode_post_conv_mtp_triton(
    mixed, a[:5], b[:5], A_log, dt_bias, integers([[4, 2, 7], [1, 6, 3]]), integers([0, 3, 5]), integers([2, 3]),
    torch.randn(8, 4, 128, 128) / 4, normal(5, 4, 128), normal(128), normal(5, 4, 128), 128**-0.5, 1e-6, "silu")
fused_gdn_gated_rms_norm(x, normal(5, 512), normal(128), x, 1e-6, 4, 128, True, "silu")

layer = SimpleNamespace(**dict.fromkeys(("_q_scale", "_k_scale", "_v_scale"), torch.tensor(1.0)))
unused = ("seq_threshold_3D", "num_par_softmax_segments", "softmax_segm_output", "softmax_segm_max",
          "softmax_segm_expsum", "mm_prefix_range_tensor", "rswa_prefix_lens", "rswa_window")
batch = SimpleNamespace(num_actual_tokens=5, max_query_len=4, query_start_loc=integers([0, 4, 5]), max_seq_len=20,
                        seq_lens=integers([4, 20]), block_table=integers([[3, 0], [5, 1]]), causal=True,
                        **dict.fromkeys(unused))
back_end, cache = TritonAttentionImpl(4, 64, 0.125, 2, None, 9, "auto"), normal(6, 2, 16, 128)
new = normal(5, 2, 64), normal(5, 2, 64)
back_end.do_kv_cache_update(layer, *new, cache, torch.tensor([48, 49, 50, 51, 19]))
back_end.forward(layer, normal(5, 4, 64), *new, cache, batch, normal(5, 4, 64))
"""

SGLANG = """
from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule_packed_decode
from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import fused_sigmoid_gating_delta_rule_update
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_fn, causal_conv1d_update

pool, weight, slots, states = normal(9, 256, 3), normal(256, 4), integers([0, 5]), torch.randn(6, 4, 128, 128) / 4
causal_conv1d_fn(normal(12, 256).T, weight, None, pool, integers([0, 9, 12]), [9, 3], slots, slots > 0)
causal_conv1d_update(normal(2, 256), pool, weight, None, "silu", conv_state_indices=slots)
fused_gdn_gating(A_log, a[:2], b[:2], dt_bias)
fused_sigmoid_gating_delta_rule_update(A_log, a[:2], dt_bias, 1.0, 20.0, q[:, :2], k[:, :2], v[:, :2], b[:2], states,
                                       slots, None, True, integers([0, 1, 2]))
fused_recurrent_gated_delta_rule_packed_decode(normal(2, 1024), a[:2], b[:2], A_log, dt_bias, 0.1, states,
                                               normal(2, 1, 4, 128), slots, True)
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


def test_vllm_layers(tmp_path):
    ops, messages = recorded_ops(tmp_path, "vllm", VLLM_LAYERS)
    once = "rmsnorm act_and_mul qk_norm_rope l2norm gdn_decay gated_rmsnorm kv_cache_write paged_attention"
    assert ops == {**dict.fromkeys(once.split(), 1), "gdn_decode_norm": 2}, messages


def test_sglang(tmp_path):
    ops, messages = recorded_ops(tmp_path, "sglang", SGLANG)
    assert ops == {"causal_conv1d_prefill": 1, "causal_conv1d_update": 1, "gdn_gating": 1, "gdn_decode": 2}, messages


def test_fla(tmp_path):
    ops, messages = recorded_ops(tmp_path, "fla", FLA)
    assert (ops["gdn_prefill"], ops["gated_rmsnorm"]) == (3, 1)
    assert "skipped" not in messages
