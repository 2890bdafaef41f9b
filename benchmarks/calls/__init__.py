"""Calls to judge, each with the PyTorch check that a user would write for it."""

from .delta import chunk_o, chunk_scan, kkt_solve, prefill
from .layers import (
    act_and_mul,
    argmax,
    conv,
    embedding,
    fp8_groups,
    gated_norm,
    gemm,
    moe_route,
    nvfp4,
    qk_norm_rope,
    quantized,
    rmsnorm,
    rope,
    top_k_top_p,
)

# Qwen3.5-27B at TP2, and the largest GEMV of the GPU MODE task.
SERVING = [
    conv(3296, 5120),
    gemm(12, 5120, 5120),
    gated_norm(3296 * 24, 128),
    rmsnorm(3296, 5120),
    act_and_mul(3296, 8704),
    rope(3296, 32),
    qk_norm_rope(3296, 32),
    embedding(3296, 32000, 5120),
    quantized("quantize", None, 3296, 5120),
    fp8_groups(3296, 5120),
    quantized("rmsnorm_quant", rmsnorm(3296, 5120), 3296, 5120),
    quantized("act_and_mul_quant", act_and_mul(3296, 8704), 3296, 8704),
    moe_route(3296, 256),
    argmax(32, 248320),
    top_k_top_p(32, 248320),
    chunk_o(3296, 8, 24),
    kkt_solve(3296, 8, 24),
    chunk_scan(3296, 8, 24),
    prefill(3000, 8, 24),
    nvfp4(7168, 16384),
]
SMALLER = [
    conv(777, 8192),
    gemm(40, 3000, 7168),
    gated_norm(9000, 1000),
    chunk_o(1500, 16, 32),
    prefill(1100, 16, 16),
    nvfp4(4096, 7168),
]
# Nothing was tuned to these.
UNTUNED = [
    conv(6000, 3072),
    gemm(3, 9216, 2560),
    gated_norm(30000, 256),
    chunk_o(5200, 4, 16),
    prefill(700, 16, 48),
    nvfp4(14336, 4096),
]
