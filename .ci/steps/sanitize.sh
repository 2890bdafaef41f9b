#!/usr/bin/env bash
# Runs the emulator's tests, and every built-in kernel, under AddressSanitizer and UBSan.
set -euo pipefail

export RC_PARAMS=seed=1
cmake --preset sanitize
cmake --build --preset sanitize --parallel "$(nproc)" --target fixtures_tests device_tests check_tests reference_tests
# Those that are left out draw whole series for many seeds or ops, which is very slow under the sanitizers.
build-sanitize/bin/fixtures_tests --gtest_brief=1 --gtest_filter='-Series.*Meet*:Cases.EveryDefaultSeries*'
build-sanitize/bin/device_tests --gtest_brief=1 --gtest_filter='*Emulator.*'
build-sanitize/bin/check_tests --gtest_brief=1 --gtest_filter='*Hunting.*:*Laws.*:*RunCommand.*:*SameBits.*:*SameBitsCommand.*:*Workers.*'
build-sanitize/bin/reference_tests --gtest_brief=1 --gtest_filter='Graph*:Blocks.*'
build-sanitize/bin/radiance-diff run --backend emulator --cases 32 --timeout 60
