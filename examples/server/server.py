"""A small server: Qwen3.5's delta-net layers with random weights, through one prefill and some decode steps.

It calls its kernels as vLLM's layer does, and knows nothing of the oracle.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from fault import Fault
from torch import Tensor, nn

HEAD_SIZE = 128
TAPS = 4
SLOTS = 16


@dataclass
class Batch:
    slots: Tensor  # Slot 0 marks a padded sequence.
    cu_seqlens: Tensor | None = None  # Of a prefill.


def vllm_kernels() -> Any:
    from vllm.model_executor.layers.mamba.ops import causal_conv1d
    from vllm.third_party.flash_linear_attention import ops
    from vllm.third_party.flash_linear_attention.ops import layernorm_guard

    return SimpleNamespace(**vars(causal_conv1d) | vars(layernorm_guard) | vars(ops))


class DeltaNetLayer(nn.Module):
    def __init__(self, kernels: Any, index: int, hidden: int, key_heads: int, value_heads: int) -> None:
        super().__init__()
        self.kernels, self.layer_idx, self.key_heads, self.value_heads = kernels, index, key_heads, value_heads
        values = value_heads * HEAD_SIZE
        self.channels = 2 * key_heads * HEAD_SIZE + values
        self.qkvz = nn.Linear(hidden, self.channels + values, bias=False, dtype=torch.bfloat16)
        self.ba = nn.Linear(hidden, 2 * value_heads, bias=False, dtype=torch.bfloat16)
        self.project = nn.Linear(values, hidden, bias=False, dtype=torch.bfloat16)
        self.conv_weight = (torch.randn(self.channels, TAPS) / 2).bfloat16()
        self.A_log = torch.empty(value_heads).uniform_(1, 16).log()
        self.dt_bias = torch.empty(value_heads).uniform_(-7, -2).bfloat16()
        self.norm_weight = (1 + torch.randn(HEAD_SIZE) / 10).bfloat16()
        self.conv_state = torch.zeros(SLOTS, TAPS - 1, self.channels, dtype=torch.bfloat16).mT
        self.state = torch.zeros(SLOTS, value_heads, HEAD_SIZE, HEAD_SIZE)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        normed = nn.functional.rms_norm(hidden, hidden.shape[1:])
        qkvz = self.qkvz(normed)
        b, a = self.ba(normed).chunk(2, dim=1)
        core = (self.decode if batch.cu_seqlens is None else self.prefill)(qkvz[:, : self.channels], a, b, batch)
        z = qkvz[:, self.channels :].reshape(-1, HEAD_SIZE)
        gated, _, _ = self.kernels.layer_norm_fwd(
            core.reshape(-1, HEAD_SIZE), self.norm_weight, None, 1e-6, z=z, is_rms_norm=True
        )
        update: Tensor = self.project(gated.view(len(hidden), -1))
        return hidden + update

    def prefill(self, x: Tensor, a: Tensor, b: Tensor, batch: Batch) -> Tensor:
        is_resumed = torch.zeros_like(batch.slots, dtype=torch.bool)
        mixed = self.kernels.causal_conv1d_fn(
            x.T, self.conv_weight, None, self.conv_state, batch.cu_seqlens, batch.slots, is_resumed, "silu"
        ).T
        parts = self.kernels.fused_post_conv_prep(
            mixed, a, b, self.A_log, self.dt_bias, self.key_heads, HEAD_SIZE, HEAD_SIZE
        )
        result: tuple[Tensor, Tensor] = self.kernels.chunk_gated_delta_rule(
            *(part[None] for part in parts),
            initial_state=torch.zeros_like(self.state[batch.slots]),
            output_final_state=True,
            cu_seqlens=batch.cu_seqlens,
        )
        out, self.state[batch.slots] = result
        return out

    def decode(self, x: Tensor, a: Tensor, b: Tensor, batch: Batch) -> Tensor:
        mixed = self.kernels.causal_conv1d_update(x, self.conv_state, self.conv_weight, None, "silu", batch.slots)
        out = x.new_empty(len(x), 1, self.value_heads, HEAD_SIZE)
        self.kernels.fused_recurrent_gated_delta_rule_packed_decode(
            mixed, a, b, self.A_log, self.dt_bias, HEAD_SIZE**-0.5, self.state, out, batch.slots, True
        )
        return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="plain torch kernels and fewer heads, in place of vLLM's")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6, help="the prefill and the decode steps")
    parser.add_argument("--fault", metavar="STEP:LAYER", help="plant a small fault in one call of the decode kernel")
    options = parser.parse_args()

    torch.set_default_device("cpu" if options.cpu else "cuda")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    kernels = __import__("torch_kernels") if options.cpu else vllm_kernels()
    fault = Fault(kernels, options.fault)
    # On a GPU, one rank of Qwen3.5-27B at TP2.
    hidden_size, key_heads, value_heads = (128, 2, 4) if options.cpu else (5120, 8, 24)
    layers = [DeltaNetLayer(kernels, index, hidden_size, key_heads, value_heads) for index in range(options.layers)]

    lengths = [70, 9, 33] if options.cpu else [200, 9, 131]
    ends = list(itertools.accumulate(lengths))
    batch = Batch(torch.tensor([11, 3, 7], dtype=torch.int32), torch.tensor([0, *ends], dtype=torch.int32))
    hidden = torch.randn(ends[-1], hidden_size).bfloat16()
    for step in range(options.steps):
        for layer in layers:
            fault.moment = f"{step}:{layer.layer_idx}"
            hidden = layer(hidden, batch)
        print(f"step {step}: {hashlib.sha256(repr(hidden[:, :64].tolist()).encode()).hexdigest()[:16]}")
        # Each request's last output is its next input. Decode batches are padded to four.
        last = hidden[[end - 1 for end in ends]] if step == 0 else hidden[: len(lengths)]
        hidden = torch.cat([last, torch.zeros_like(last[:1])])
        batch = Batch(torch.tensor([11, 3, 7, 0], dtype=torch.int32))


if __name__ == "__main__":
    main()
