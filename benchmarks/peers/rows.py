"""The other memory-bound kernels, at Qwen3.5-27B's sizes. Their measure is the bandwidth of a copy."""

from collections.abc import Iterator

from .harness import Comparison

GATES = "channels=8704 gate.layout=pitch:17408 up.layout=pitch:17408"
ROPE = "query_heads=12 kv_heads=2 head_size=256 rotary=64 table_rows=32768 k=yes sections=11,11,10 section_order=cyclic"
SETTINGS = {
    "embedding": "channels=5120 vocabulary=20000",
    "rmsnorm": "channels=5120 weight_offset=1",
    "act_and_mul": GATES,
    "rope": ROPE,
    "qk_norm_rope": f"{ROPE} gate=yes weight_offset=1",
    "quantize": "channels=5120",
    "rmsnorm_quant": "channels=5120 weight_offset=1",
    "act_and_mul_quant": GATES,
    "kv_cache_write": "page_size=16 head_size=256 kv_heads=2",
    "merge_attention_states": "parts=2 query_heads=12 head_size=256",
}
# The bytes that are read and written for a token.
TOUCHED = {"embedding": 4 * 5120, "rope": 4 * 14 * 64 + 2 * 64, "kv_cache_write": 8 * 2 * 256}
TOKENS = 3296


def comparisons() -> Iterator[Comparison]:
    for op, settings in SETTINGS.items():
        moved = TOKENS * TOUCHED[op] if op in TOUCHED else None
        yield Comparison(op, f"27B TP2, {TOKENS} tokens", f"{op} tokens={TOKENS} {settings}", moved=moved)
