#!/usr/bin/env bash
# Runs the self-test's right kernels on more than 100,000 cases with fresh seeds, and counts false alarms.
#   benchmarks/soak.sh [SEED [OPTIONS OF SELFTEST]]
set -euo pipefail

program=${RADIANCE_DIFF:-$(dirname "$0")/../build/bin/radiance-diff}
seed=${1:-$(date +%s)}
echo "Seed $seed, $(nproc) cores"
time "$program" selftest --kind legal --no-tolerance --rounds 3 --cases 500 --seed "$seed" "${@:2}"
