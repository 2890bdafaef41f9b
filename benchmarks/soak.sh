#!/usr/bin/env bash
# Runs the self-test's right kernels on more than 100,000 cases with fresh seeds, and counts false alarms.
#   benchmarks/soak.sh [SEED [PARTS]]
set -euo pipefail

program=${RADIANCE_DIFF:-$(dirname "$0")/../build/bin/radiance-diff}
seed=${1:-$(date +%s)}
parts=${2:-4}
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

# Each run of each kernel takes the next seed, and a part has fewer than 1,000 runs.
status=0
seq "$seed" 1000 $((seed + 1000 * (parts - 1))) |
  OMP_NUM_THREADS=1 xargs -P "$(nproc)" -I SEED sh -c \
    '"$0" selftest --kind legal --no-tolerance --jobs 1 --seed "$2" --json "$1/$2.json" >"$1/$2.txt"' \
    "$program" "$folder" SEED || status=1

sed -s -n '/FALSE ALARM\|NOTHING SHOWN/,$p' "$folder"/*.txt
python3 - "$folder"/*.json <<'PYTHON'
import json, sys

parts = [json.load(open(path)) for path in sys.argv[1:]]
cases, inconclusive, alarms = (sum(part[key] for part in parts) for key in ("control_cases", "inconclusive", "false_alarms"))
print(f"{cases} cases, {alarms} false alarms, {inconclusive} inconclusive ({inconclusive / cases:.2%})")
print(f"{sum(part['ops']['gdn_prefill']['control_cases'] for part in parts)} of the cases are of gdn_prefill")
PYTHON
echo "Seed $seed, $(nproc) cores, $SECONDS s"
exit $status
