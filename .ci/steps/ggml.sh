#!/usr/bin/env bash
# Builds the ggml example against conda-forge's llama.cpp, and checks what its page says.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --yes --quiet --prefix "$work/ggml" --channel conda-forge --no-deps 'llama.cpp=9222=cpu*'
cc -O2 -Wall -Wextra -Werror -shared -fPIC -Itools/plugin/include -I"$work/ggml/include" examples/ggml/ggml_plugin.c \
  -o "$work/ggml.so" -L"$work/ggml/lib" -Wl,-rpath,"$work/ggml/lib" -lggml-cpu -lggml-base
with_ggml() { build/bin/radiance-diff "$@" --plugin "$work/ggml.so"; }

for kernel in ggml_rms_norm ggml_swiglu ggml_mul_mat ggml_flash_attn_bf16; do
  with_ggml run --kernel $kernel --cases 10 | tail -n 1
done
with_ggml scenario --kernel ggml_flash_attn_bf16 --cases 3 | tail -n 1

differs() {
  local status=0 output
  output=$(with_ggml run --kernel "$1" --case "$3" --no-shrink) || status=$?
  ((status == 1)) && grep "^$2 $1 (" <<<"$output" || { echo "$output"; echo "$1 should give $2"; exit 1; }
}
differs ggml_l2_norm FAIL 'l2norm dtype=f32 eps=1e-05 rows=8'
differs ggml_geglu COARSE 'act_and_mul channels=256 activation=gelu_tanh dtype=f32'
differs ggml_flash_attn_f16 FAIL 'paged_attention lengths=1c300 dtype=f16 scores=flat values=hostile seed=1'
