#!/usr/bin/env bash
# Captures server.py twice, once with a planted fault, and checks that the oracle finds that call and no other.
#     examples/server/walkthrough.sh FOLDER [--cpu]
set -euo pipefail
here=$(dirname "$0")
folder=${1:?give a new folder for the captures}
shift
python=${PYTHON:-python3}
diff=${RADIANCE_DIFF:-$here/../../build/bin/radiance-diff}
culprit="step 3, layer 5, rank 0, gdn_decode"

record() {
  "$python" "$here/../../python/radiance_oracle/capture" -o "$folder/$1" --module torch_kernels \
    -- "$python" "$here/server.py" "${@:2}"
}

# expect STATUS FIRST_LINE ARGUMENTS...
expect() {
  local status=0 output
  output=$("$diff" "${@:3}") || status=$?
  printf '\n$ radiance-diff %s\n%s\n' "${*:3}" "$output"
  [[ $status == "$1" && $output == "$2"* ]] || { echo "expected exit $1 and '$2', but got exit $status"; exit 1; }
}

plain=$("$python" "$here/server.py" "$@")
recorded=$(record good "$@")
[[ $plain == "$recorded" ]] || { echo "the capture changed the server's results"; exit 1; }
record bad "$@" --fault 3:5 >/dev/null

expect 0 pass check "$folder/good"
expect 1 "First bad call: $culprit" check "$folder/bad" --html "$folder/check.html"
expect 1 "First divergence: $culprit" compare "$folder/good" "$folder/bad" --html "$folder/compare.html"
expect 0 "" golden add "$folder"/bad/step00003-*-layer05-rank0-gdn_decode.safetensors \
  --shrink --known-bad --name gdn_decode.state_through_bf16 --dir "$folder/fixtures" \
  --note "The fault planted by examples/server: one head's state passed through bf16"
expect 0 "" golden verify --dir "$folder/fixtures"
bytes=$(wc -c <"$folder/fixtures/gdn_decode.state_through_bf16.h5")
echo "the fixture has $bytes bytes"
((bytes < 200000))
