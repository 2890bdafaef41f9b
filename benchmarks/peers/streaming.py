"""The memory-bound kernels, beside vLLM's Triton kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import torch

from radiance_oracle.adapters.upstream import Upstream
from radiance_oracle.capture.bindings import vllm

from .harness import Comparison, Launch, Peer, integers, random

HEAD_SIZE = 128
TAPS = 4


@dataclass(frozen=True)
class Layer:
    name: str
    key_heads: int
    value_heads: int
    pitch: int

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * HEAD_SIZE

    def conv_settings(self) -> str:
        return f"taps={TAPS} x.layout=pitch:{self.pitch} conv_state.layout=transposed"

    def head_settings(self) -> str:
        sizes = f"key_size={HEAD_SIZE} value_size={HEAD_SIZE} key_heads={self.key_heads}"
        gates = f"a.layout=pitch:{2 * self.value_heads},offset:{self.value_heads} b.layout=pitch:{2 * self.value_heads}"
        return f"{sizes} ratio={self.value_heads // self.key_heads} {gates}"


DENSE = Layer("27B TP2", 8, 24, 8192)
PADDED = Layer("27B TP2, pitch 8320", 8, 24, 8320)
MIXTURE = Layer("35B-A3B TP1", 16, 32, 12288)


class Operands:
    """Those of one layer and one batch, as the server lays them out."""

    def __init__(self, layer: Layer, lengths: list[int]) -> None:
        self.layer, self.lengths = layer, lengths
        rows, slots = sum(lengths), len(lengths) + 1
        self.x = random(rows, layer.pitch)[:, : layer.channels]
        self.weight = random(layer.channels, TAPS) / 4
        self.conv_state = random(slots, TAPS - 1, layer.channels).transpose(1, 2)
        self.slot = integers(list(range(1, slots)))
        b, a = random(rows, 2 * layer.value_heads).chunk(2, dim=1)
        self.gates = a, b, random(layer.value_heads, dtype=torch.float32), random(layer.value_heads)

    def conv_prefill(self) -> Callable[[], torch.Tensor]:
        # The server builds this list of 8-token tiles once per step, on the host.
        tiles = [(n, tile) for n, length in enumerate(self.lengths) for tile in range((length + 7) // 8)]
        work = {"batch_ptr": integers([n for n, _ in tiles]), "token_chunk_offset_ptr": integers([t for _, t in tiles])}
        counts = {"tot": len(tiles), "mlist": None, "mlist_len": len(tiles), "offsetlist": None}
        return partial(
            Upstream(*vllm.conv_prefill.places),
            *(self.x.T, self.weight, None, self.conv_state, integers([0, *accumulate(self.lengths)])),
            cache_indices=self.slot,
            has_initial_state=self.slot > 0,
            metadata=SimpleNamespace(nums_dict={8: work | counts}, **work),
        )

    def conv_prep(self) -> Launch:
        conv = self.conv_prefill()
        prep = Upstream(*vllm.post_conv.places)
        return lambda: prep(conv().T, *self.gates, self.layer.key_heads, HEAD_SIZE, HEAD_SIZE)

    def conv_update(self, overlaps: bool) -> Launch:
        operands = self.x, self.conv_state, self.weight, None, "silu", self.slot
        return partial(Upstream(*vllm.conv_update.places), *operands, enable_pdl=overlaps)

    def decode(self) -> Launch:
        count, heads = len(self.lengths), self.layer.value_heads
        state = random(count + 1, heads, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32)
        operands = self.x, *self.gates, HEAD_SIZE**-0.5, state, random(count, 1, heads, HEAD_SIZE), self.slot
        return partial(Upstream(*vllm.packed_decode.places), *operands, use_qk_l2norm_in_kernel=True)

    def decode_step(self, overlaps: bool) -> Launch:
        conv, decode = self.conv_update(overlaps), self.decode()
        return lambda: (conv(), decode())


def beside_vllm(
    kernel: str, settings: str, layer: Layer, lengths: list[int], tuned: bool, *launches: Callable[[Operands], Launch]
) -> Comparison:
    def peer(launch: Callable[[Operands], Launch]) -> Peer:
        return Peer("vLLM", lambda: launch(Operands(layer, lengths)))

    shape = f"{layer.name}, {len(lengths)} x {lengths[0]} tokens"
    case = f"{kernel} {settings} lengths={','.join(map(str, lengths))}"
    return Comparison(kernel, shape, case, tuple(map(peer, launches)), tuned)


def with_and_without_overlap(launch: Callable[..., Launch]) -> list[Callable[[Operands], Launch]]:
    return [partial(launch, overlaps=overlaps) for overlaps in (False, True)]


def gated_norm(rows: int, channels: int) -> Launch:
    x, z, out = (random(rows, channels) for _ in range(3))
    return partial(Upstream(*vllm.layer_norm.places), x, random(channels), None, 1e-6, z=z, out=out, is_rms_norm=True)


def comparisons() -> Iterator[Comparison]:
    prefills = [(DENSE, [3296], True), (PADDED, [3296], True), (MIXTURE, [333] * 5, False)]
    for layer, lengths, tuned in prefills:
        settings = f"channels={layer.channels} {layer.conv_settings()}"
        yield beside_vllm("causal_conv1d_prefill", settings, layer, lengths, tuned, Operands.conv_prefill)
    for layer, lengths, tuned in prefills[::2]:
        settings = f"{layer.head_settings()} {layer.conv_settings()}"
        yield beside_vllm("gdn_conv_prep", settings, layer, lengths, tuned, Operands.conv_prep)

    for layer, count, tuned in [(DENSE, 8, True), (DENSE, 32, True), (MIXTURE, 100, False)]:
        settings = f"channels={layer.channels} {layer.conv_settings()}"
        launches = with_and_without_overlap(Operands.conv_update)
        yield beside_vllm("causal_conv1d_update", settings, layer, [1] * count, tuned, *launches)

    decodes = [(DENSE, 1, True), (DENSE, 8, True), (DENSE, 32, True), (MIXTURE, 3, False)]
    for layer, count, tuned in decodes:
        settings = " ".join([layer.head_settings(), *(f"{name}.layout=pitch:{layer.pitch}" for name in "qkv")])
        yield beside_vllm("gdn_decode", settings, layer, [1] * count, tuned, Operands.decode)
    for layer, count, tuned in decodes:
        settings = f"{layer.head_settings()} {layer.conv_settings()}"
        launches = with_and_without_overlap(Operands.decode_step)
        yield beside_vllm("gdn_fused_update", settings, layer, [1] * count, tuned, *launches)

    for rows, channels, tuned in [(3296 * 24, 128, True), (8 * 24, 128, False), (20000, 256, False)]:
        case = f"gated_rmsnorm rows={rows} channels={channels}"
        peer = Peer("vLLM", partial(gated_norm, rows, channels))
        yield Comparison("gated_rmsnorm", f"{rows} x {channels}", case, (peer,), tuned)

    for m, k, batches, tuned in [
        (7168, 16384, 1, True),
        (4096, 7168, 8, True),
        (7168, 2048, 4, True),
        (5000, 5120, 3, False),
    ]:
        case = f"nvfp4_gemv m={m} k={k} batches={batches}"
        yield Comparison("nvfp4_gemv", f"M {m}, K {k}, L {batches}", case, (), tuned)
