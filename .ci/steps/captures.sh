#!/usr/bin/env bash
# Judges the recorded calls that lie beside the checkout: every right one must pass and every wrong one must fail, with
# no flags, on each level of vector unit. The outside cases are converted on the fly and never enter the project.
set -euo pipefail
shared=${RADIANCE_SHARED:-../shared}

expect() {
  local wanted=$1 file status
  shift
  for file in "$@"; do
    status=0
    output=$(build/bin/radiance-diff check "$file" 2>&1) || status=$?
    ((status == wanted)) || { echo "$output"; echo "$file: exit $status, not $wanted"; exit 1; }
  done
  echo "$# files exit $wanted (${GLIBC_TUNABLES:-every vector unit})"
}

outside=$(mktemp -d)
trap 'rm -r "$outside"' EXIT
"$RADIANCE_VENV/bin/python" .ci/convert_vllm_cpp.py "$shared/outside/vllm.cpp" "$outside"

for without in "" -AVX512F -AVX512F,-AVX2; do
  export GLIBC_TUNABLES=${without:+glibc.cpu.hwcaps=$without}
  expect 0 "$shared"/{,model-}captures/right/*.h5
  expect 1 "$shared"/{,model-}captures/wrong/*.h5
  expect 0 "$outside"/*.h5
done
