"""Generates a few tokens with vLLM's engine on a GPU, with its Triton and torch kernels in place of the compiled ones.

With --fault, step N is a prefill with the Nth fault of vllm_faults.py planted in layer 3.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import torch
from generate import TINY, load
from primitive_faults import FAULTS
from vllm import LLM, SamplingParams

NATIVE = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


def start(model: str) -> LLM:
    return LLM(
        model,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=4,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=1 << 28,
        enable_prefix_caching=False,
        async_scheduling=False,
        attention_backend="TRITON_ATTN",
        additional_config={"gdn_prefill_backend": "triton"},
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"ir_op_priority": {op: ["native"] for op in NATIVE}},
        worker_extension_cls="vllm_faults.Extension",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TINY, help="a tiny random model")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--fault", nargs="+", default=[], choices=FAULTS)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        fault_file = Path(folder, "fault")
        fault_file.touch()
        os.environ |= {"FAULT_FILE": str(fault_file), "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        load(options.model, dtype=torch.bfloat16).save_pretrained(folder)
        engine = start(folder)
        sampling = SamplingParams(temperature=0, max_tokens=1 if options.fault else options.steps, ignore_eos=True)
        for fault in options.fault or [""]:
            fault_file.write_text(fault)
            (result,) = engine.generate({"prompt_token_ids": list(range(100, 480, 19))}, sampling, use_tqdm=False)
            print(result.outputs[0].token_ids)


if __name__ == "__main__":
    main()
