#!/usr/bin/env bash
# Installs missing packages, builds, and runs every test. Arguments go to ctest.
set -euo pipefail
tools=$(dirname "$0")
source "$tools/packages.sh"
build
exec ctest --test-dir "$tools/../build" --parallel "$(nproc)" --output-on-failure "$@"
