#!/usr/bin/env bash
# Runs the emulator's tests, and every built-in kernel, under AddressSanitizer and UBSan.
set -euo pipefail

cmake --preset sanitize
cmake --build --preset sanitize --parallel "$(nproc)" --target harness_tests
build-sanitize/bin/harness_tests --gtest_brief=1
build-sanitize/bin/radiance-diff run --backend emulator --cases 32 --timeout 60
