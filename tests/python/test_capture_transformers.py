"""Unmodified transformers under the hook."""

import json
import sys

import pytest
from capture_support import EXAMPLE, HOOK, calls, capture_program, not_seen, radiance_diff, run

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3_5_text"]
FAULTS = {
    "attention": "paged_attention",
    "norm": "rmsnorm",
    "rope": "rope",
    "activation": "act_and_mul",
    "linear": "skinny_gemm",
}


def generate(folder, *arguments):
    outcome = run(sys.executable, HOOK, "-o", folder, "--", sys.executable, EXAMPLE / "generate.py", *arguments)
    assert outcome.returncode == 0, outcome.stderr
    assert "skipp" not in outcome.stderr
    return outcome.stdout


@pytest.mark.parametrize("model", [*MODELS, "qwen3_5_moe_text"])
def test_a_healthy_run_is_judged_and_passes(tmp_path, model):
    printed = generate(tmp_path, model)
    verdict = radiance_diff("check", tmp_path)
    assert verdict.returncode == 0, verdict.stdout
    recorded = calls(tmp_path)
    assert len(recorded) >= 19 * sum(not_seen(tmp_path).values())
    assert [name.endswith("RotaryEmbedding") for name in not_seen(tmp_path)] == [True]
    (tally,) = (json.loads(path.read_text()) for path in tmp_path.glob("unseen-*.json"))
    moments = {(call["meta"]["step"], call["meta"].get("layer")) for call in recorded}
    assert moments == {(step, layer) for step in range(3) for layer in [None, *tally["layers"]]}
    if "moe" in model:
        assert printed == run(sys.executable, EXAMPLE / "generate.py", model).stdout != ""


@pytest.mark.parametrize("model", MODELS)
def test_each_fault_beneath_the_hook_is_the_first_bad_call(tmp_path, model):
    generate(tmp_path, model, "--fault", *FAULTS)
    for step, op in enumerate(FAULTS.values()):
        verdict = radiance_diff("check", *tmp_path.glob(f"step{step:05}-*"))
        assert verdict.returncode == 1
        assert verdict.stdout.startswith(f"First bad call: step {step}, layer 3, rank 0, {op}\n"), verdict.stdout


OTHERS = """
import torch, transformers
from transformers.models.llama import modeling_llama

def build(name, attention="sdpa", **sizes):
    sizes |= dict(vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2,
                  intermediate_size=96, head_dim=16, pad_token_id=0, sliding_window=5, initializer_range=0.1)
    config = transformers.AutoConfig.for_model(name, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)

torch.manual_seed(0)
ids, left = torch.randint(3, 64, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [3]])).long()
for name, attention in (("mistral", "sdpa"), ("gemma2", "eager"), ("cohere", "sdpa"), ("glm4", "eager")):
    build(name, attention)(ids, attention_mask=left.flip(1) if name == "glm4" else left)

def mine(module, q, k, v, mask, scaling, **_):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=2 * scaling, enable_gqa=True)
    return out.transpose(1, 2), None

transformers.AttentionInterface.register("mine", mine)
build("llama", "mine")(ids)
right = modeling_llama.apply_rotary_pos_emb
modeling_llama.apply_rotary_pos_emb = lambda q, k, cos, sin: right(q, k, cos, -sin)
build("llama")(ids)
"""


def test_other_models_masks_and_replaced_kernels(tmp_path):
    outcome = capture_program(tmp_path, OTHERS)
    assert (outcome.returncode, "skipp" in outcome.stderr) == (0, False), outcome.stderr
    folder = tmp_path / "calls"
    params = {(call["meta"]["step"], call["op"]): call["params"] for call in calls(folder)}
    assert (params[0, "paged_attention"]["window"], params[1, "paged_attention"]["softcap"]) == (5, 50)
    assert (params[0, "rmsnorm"]["weight_offset"], params[1, "rmsnorm"]["weight_offset"]) == (0, 1)
    assert [params[step, "rope"]["style"] for step in range(4)] == ["neox", "neox", "interleaved", "interleaved"]
    assert not_seen(folder)["transformers.models.cohere.modeling_cohere.CohereLayerNorm"] == 2
    assert radiance_diff("check", *folder.glob("step0000[0-3]-*")).returncode == 0
    for step, op in ((4, "paged_attention"), (5, "rope")):
        verdict = radiance_diff("check", *folder.glob(f"step{step:05}-*"))
        assert verdict.stdout.startswith(f"First bad call: step {step}, layer 0, rank 0, {op}\n"), verdict.stdout


IN_VLLM = """
import torch, transformers
from torch import nn

def attend(module, query, key, value, attention_mask, **options):
    return torch.nn.functional.silu(query).transpose(1, 2).flatten(2), None

def normalise(self, x, residual=None):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon) * self.weight

def get_fusers(model):
    model(torch.arange(5)[None])

attend.__module__ = "vllm.model_executor.models.transformers"
transformers.AttentionInterface.register("vllm", attend)
members = {"forward": normalise, "tp_size": 1, "variance_epsilon": 1e-6, "weight": torch.rand(32)}
Norm = type("TPAwareNormMixin", (nn.Module,), members | {"__module__": f"{attend.__module__}.fusers.rms_norm"})
sizes = dict(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
model = transformers.AutoModel.from_config(transformers.LlamaConfig(**sizes), attn_implementation="vllm")
model.norm = Norm()
get_fusers(model)
model(torch.arange(5)[None])
"""


def test_a_model_that_vllm_takes_from_transformers(tmp_path):
    outcome = capture_program(tmp_path, IN_VLLM)
    assert outcome.returncode == 0, outcome.stderr
    recorded = calls(tmp_path / "calls")
    assert {call["meta"]["step"] for call in recorded} == {0}
    ops = [call["op"] for call in recorded]
    assert ("paged_attention" in ops, ops.count("act_and_mul"), ops[-1]) == (False, 4, "rmsnorm")
    assert radiance_diff("check", tmp_path / "calls").returncode == 0


COMPLEX_ROPE = """
import torch, transformers
from transformers.models.llama4 import modeling_llama4

sizes = dict(vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2,
             head_dim=16, intermediate_size=96, intermediate_size_mlp=96, num_local_experts=2, pad_token_id=0)
config = transformers.AutoConfig.for_model("llama4_text", **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
ids = torch.arange(3, 12)[None]
model(ids)
right = torch.view_as_real
# The tracer sees the right one, as it would if the fault lay in a kernel of torch's.
torch.view_as_real = lambda x: right(x) if torch._is_functional_tensor(x) or x.ndim < 4 else right(x).flip(-1)
model(ids)
"""


def test_a_rope_that_no_op_describes_is_judged_by_its_own_definition(tmp_path):
    outcome = capture_program(tmp_path, COMPLEX_ROPE)
    assert outcome.returncode == 0, outcome.stderr
    healthy, faulty = (radiance_diff("check", *tmp_path.glob(f"calls/step0000{step}-*")) for step in (0, 1))
    assert healthy.returncode == 0, healthy.stdout
    assert faulty.stdout.startswith("First bad call: step 1, layer 0, rank 0, apply_rotary_emb\n"), faulty.stdout
