"""Generates a few tokens with unmodified transformers, and knows nothing of the oracle.

With --fault, step N is a prefill with the Nth fault planted in layer 3, in the torch primitives that the model calls.
"""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

import torch
import transformers
from primitive_faults import FAULTS

LAYER = 3
SIZES = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
DENSE = SIZES | {"num_key_value_heads": 2, "intermediate_size": 512, "head_dim": 64}
HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 256}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
TINY = {"llama": DENSE, "qwen3_5_text": DENSE | HYBRID, "qwen3_5_moe_text": DENSE | HYBRID | EXPERTS}


def load(name: str, **options: Any) -> Any:
    torch.manual_seed(0)
    if name in TINY:
        config = transformers.AutoConfig.for_model(name, **TINY[name])
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


@torch.no_grad()
def prefill_with(fault: str, model: Any, prompt: torch.Tensor) -> None:
    layer = model.model.layers[LAYER]
    planted = contextlib.ExitStack()

    def plant(*_: Any) -> None:
        planted.enter_context(FAULTS[fault]())

    with layer.register_forward_pre_hook(plant), layer.register_forward_hook(lambda *_: planted.close()):
        model(prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a name or folder, or for a tiny random model one of {', '.join(TINY)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--fault", nargs="+", default=[], choices=FAULTS)
    options = parser.parse_args()

    model = load(options.model, dtype=torch.bfloat16, attn_implementation=options.attention).to(options.device)
    prompt = torch.arange(100, 480, 19, device=options.device)[None]
    for fault in options.fault:
        prefill_with(fault, model, prompt)
    if not options.fault:
        limits = {"min_new_tokens": options.steps, "max_new_tokens": options.steps}
        result = model.generate(prompt, **limits, do_sample=False, return_dict_in_generate=True, output_logits=True)
        print(result.sequences[0, -options.steps :].tolist(), torch.cat(result.logits).double().sum().item())


if __name__ == "__main__":
    main()
