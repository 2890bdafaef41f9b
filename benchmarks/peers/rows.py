"""The other memory-bound kernels. Their measure is the bandwidth of a copy."""

from collections.abc import Iterator

from .harness import Comparison

GATES = "channels=8704 gate.layout=pitch:17408 up.layout=pitch:17408"
ROPE = "query_heads=12 kv_heads=2 head_size=256 rotary=64 table_rows=32768 k=yes sections=11,11,10 section_order=cyclic"
WHOLE_HEADS = "query_heads=32 kv_heads=8 head_size=128 rotary=128 table_rows=8192 k=yes"
FP4 = "codes_dtype=e2m1x2 channels=5120"
QWEN = "27B TP2"
# The op, what the table calls the case, its settings, and the bytes touched for a token if it leaves some out.
CASES = [
    ("embedding", QWEN, "channels=5120 vocabulary=20000", 4 * 5120),
    ("rmsnorm", QWEN, "channels=5120 weight_offset=1", 0),
    ("rmsnorm_quant", QWEN, "channels=5120 weight_offset=1", 0),
    ("act_and_mul", QWEN, GATES, 0),
    ("act_and_mul_quant", QWEN, GATES, 0),
    ("rope", QWEN, ROPE, 4 * 14 * 64 + 2 * 64),
    ("rope", "Llama 3 8B", WHOLE_HEADS, 4 * 40 * 128 + 2 * 128),
    ("qk_norm_rope", QWEN, f"{ROPE} gate=yes weight_offset=1", 4 * 26 * 256 + 2 * 64),
    ("quantize", f"{QWEN}, FP8", "channels=5120", 0),
    ("quantize", f"{QWEN}, FP8 by 128", "channels=5120 group=128", 0),
    ("quantize", f"{QWEN}, MXFP4", f"{FP4} group=32 scale_dtype=e8m0 scale_rule=even", 0),
    ("quantize", f"{QWEN}, NVFP4", f"{FP4} group=16 scale_dtype=e4m3fn scale_rule=nvfp4 scale_layout=blocked", 0),
    ("kv_cache_write", QWEN, "page_size=16 head_size=256 kv_heads=2", 8 * 2 * 256),
    ("merge_attention_states", QWEN, "parts=2 query_heads=12 head_size=256", 0),
]
TOKENS = (3296, 12_000)


def comparisons() -> Iterator[Comparison]:
    for op, name, settings, touched in CASES:
        for tokens in TOKENS:
            case = f"{op} tokens={tokens} {settings}"
            yield Comparison(op, f"{name}, {tokens} tokens", case, tuned=tokens == TOKENS[0], moved=tokens * touched)
