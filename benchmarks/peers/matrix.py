"""The matrix-unit kernels, beside cuBLAS, vLLM's Triton kernels and flash-linear-attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate

import torch

from radiance_oracle.adapters.upstream import Upstream
from radiance_oracle.capture.bindings import fla, vllm

from .harness import Comparison, Launch, Peer, integers, random
from .streaming import DENSE, HEAD_SIZE, MIXTURE, Layer

CHUNK_TOKENS = 64
SERVED_WEIGHTS = [(48, 5120), (96, 5120), (256, 2048), (1280, 5120)]
TUNED_GEMMS = [(m, *weights) for weights in SERVED_WEIGHTS for m in (6, 16)]
TUNED_GEMMS += [(32, 1280, 5120), (64, 1280, 5120), (12, 512, 4096), (12, 4096, 4096), (64, 4096, 4096)]
OTHER_GEMMS = [(12, 32, 1024), (12, 64, 2048), (64, 256, 2048), (8, 3584, 3584), (24, 7168, 2048), (48, 1024, 3072)]
STAGES = {
    "gdn_kkt": "chunk_scaled_dot_kkt:chunk_scaled_dot_kkt_fwd",
    "gdn_solve_tril": "solve_tril:solve_tril",
    "gdn_wu": "wy_fast:recompute_w_u_fwd",
    "gdn_chunk_h": "chunk_delta_h:chunk_gated_delta_rule_fwd_h",
}


def linear(m: int, n: int, k: int) -> Launch:
    return partial(torch.nn.functional.linear, random(m, k), random(n, k))


@dataclass(frozen=True)
class Prefill:
    layer: Layer
    lengths: tuple[int, ...]

    def comparison(self, kernel: str, peer: Peer, tuned: list["Prefill"], settings: str = "") -> Comparison:
        layer, lengths = self.layer, ",".join(map(str, self.lengths))
        keys = f"key_size={HEAD_SIZE} key_heads={layer.key_heads} ratio={layer.value_heads // layer.key_heads}"
        partial_sizes = {"gdn_kkt": keys, "gdn_solve_tril": f"value_heads={layer.value_heads}"}
        sizes = partial_sizes.get(kernel, f"{keys} value_size={HEAD_SIZE}")
        case = f"{kernel} {sizes} lengths={lengths} {settings}"
        shape = f"{layer.name}, {len(self.lengths)} x {self.lengths[0]} tokens"
        return Comparison(kernel, shape, case, (peer,), self in tuned)

    def operands(self) -> dict[str, torch.Tensor]:
        tokens, heads = sum(self.lengths), self.layer.value_heads
        q, k = torch.nn.functional.normalize(random(2, 1, tokens, self.layer.key_heads, HEAD_SIZE), dim=-1)
        g = -random(1, tokens, heads, dtype=torch.float32).abs() / 16
        cu_seqlens = integers([0, *accumulate(self.lengths)])
        return {"q": q, "k": k, "v": random(1, tokens, heads, HEAD_SIZE), "g": g, "cu_seqlens": cu_seqlens}

    def chunk_indices(self) -> torch.Tensor:
        """The server builds this list once per step, on the host."""
        pairs = [
            (n, start // CHUNK_TOKENS) for n, size in enumerate(self.lengths) for start in range(0, size, CHUNK_TOKENS)
        ]
        return integers([number for pair in pairs for number in pair]).view(-1, 2)

    def chunk_o(self) -> Launch:
        chunks = self.chunk_indices()
        h = random(1, len(chunks), self.layer.value_heads, HEAD_SIZE, HEAD_SIZE)
        return partial(Upstream(*vllm.chunk_output.places), **self.operands(), h=h, chunk_indices=chunks)

    def stage(self, op: str) -> Launch:
        """One of the stages that come before chunk_o."""
        given = self.operands()
        k, v, g = given["k"], given["v"], given["g"]
        beta = torch.rand_like(g)
        triangles = random(*g.shape, CHUNK_TOKENS, dtype=torch.float32) / 64
        state = random(len(self.lengths), self.layer.value_heads, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32)
        offsets = integers([0, *accumulate(-(-size // CHUNK_TOKENS) for size in self.lengths)])
        carried = {"initial_state": state, "output_final_state": True, "chunk_offsets": offsets}
        arguments: dict[str, dict[str, object]] = {
            "gdn_kkt": {"k": k, "g": g, "beta": beta},
            "gdn_solve_tril": {"A": triangles, "output_dtype": k.dtype},
            "gdn_wu": {"k": k, "v": v, "beta": beta, "g_cumsum": g, "A": triangles.to(k.dtype)},
            "gdn_chunk_h": {"k": k, "w": v / 64, "u": v, "g": g, **carried},
        }
        function = Upstream(*vllm.delta_rule_op(STAGES[op]))
        return partial(function, **arguments[op], cu_seqlens=given["cu_seqlens"], chunk_indices=self.chunk_indices())

    def whole(self) -> Launch:
        operands = self.operands()
        # flash-linear-attention copies its chunk lists from the host unless it saw these very tensors last.
        operands["cu_seqlens"] = shared_bounds(self.lengths)
        state = random(len(self.lengths), self.layer.value_heads, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32)
        beta = torch.rand_like(operands["g"])
        return partial(
            Upstream(*fla.chunked.places), **operands, beta=beta, initial_state=state, output_final_state=True
        )


@cache
def shared_bounds(lengths: tuple[int, ...]) -> torch.Tensor:
    return integers([0, *accumulate(lengths)]).long()


PREFILLS = [Prefill(DENSE, (3296,)), Prefill(DENSE, (500,)), Prefill(DENSE, (300,) * 8), Prefill(MIXTURE, (4000,))]


def comparisons() -> Iterator[Comparison]:
    for m, n, k in TUNED_GEMMS + OTHER_GEMMS:
        peers = (Peer("cuBLAS", partial(linear, m, n, k)),)
        case = f"skinny_gemm m={m} n={n} k={k} bias=no"
        yield Comparison("skinny_gemm", f"M {m}, ({n}, {k})", case, peers, (m, n, k) in TUNED_GEMMS)
    for op in STAGES:
        for prefill in (PREFILLS[0], PREFILLS[2], PREFILLS[3]):
            settings = "initial_state=yes" if op == "gdn_chunk_h" else ""
            yield prefill.comparison(op, Peer("vLLM", partial(prefill.stage, op)), PREFILLS[:1], settings)
    for prefill in [*PREFILLS, Prefill(MIXTURE, (333,) * 5)]:
        yield prefill.comparison("gdn_chunk_o", Peer("vLLM", prefill.chunk_o), PREFILLS)
    for prefill in PREFILLS:
        peer = Peer("flash-linear-attention", prefill.whole)
        yield prefill.comparison("gdn_prefill", peer, PREFILLS[:1], "initial_state=yes")
