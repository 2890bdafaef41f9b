#!/usr/bin/env bash
# Captures an unmodified `vllm serve` on the CPU: one healthy request, then one for each fault of vllm_faults.py.
# It needs vLLM's CPU build and this package in the environment, and curl.
#     examples/server/vllm_cpu.sh FOLDER MODEL [ARGUMENTS OF vllm serve]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=${1:?give a new folder for the captures}
model=${2:?give a model with at least four layers}
port=${PORT:-8731}
diff=${RADIANCE_DIFF:-radiance-diff}
faults=(attention:paged_attention norm:rmsnorm rope:rope activation:act_and_mul linear:skinny_gemm)

mkdir -p "$folder"
export VLLM_NO_USAGE_STATS=1 VLLM_CPU_KVCACHE_SPACE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export FAULT_FILE=$folder/fault PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}
: >"$FAULT_FILE" >"$folder/server.log"
python -m radiance_oracle capture -o "$folder/calls" -- vllm serve "$model" --host 127.0.0.1 --port "$port" \
  --enforce-eager --dtype bfloat16 --max-model-len 256 --no-enable-prefix-caching \
  --worker-extension-cls vllm_faults.Extension "${@:3}" >"$folder/server.log" 2>&1 &
server=$!
trap 'kill $server 2>/dev/null || true' EXIT
until grep -q "Application startup complete" "$folder/server.log"; do
  kill -0 $server || { tail -n 40 "$folder/server.log"; exit 1; }
  sleep 1
done

request() {
  curl --silent --show-error --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/v1/completions" \
    --json "{\"prompt\": [$(seq -s, 100 19 480)], \"max_tokens\": $1, \"temperature\": 0, \"ignore_eos\": true}"
}
request 3
for fault in "${faults[@]}"; do
  echo "${fault%:*}" >"$FAULT_FILE"
  request 1
done
kill $server
wait $server || true
grep "radiance capture" "$folder/server.log"

"$diff" check "$folder"/calls/step0000[012]-* || true
"$diff" check --accept coarse "$folder"/calls/step0000[012]-* >/dev/null
step=3
for fault in "${faults[@]}"; do
  line=$("$diff" check --accept coarse "$folder"/calls/step0000$step-* | sed -n 1p) || true
  echo "${fault%:*}: $line"
  [[ $line == "First bad call: step $step, layer 3, rank 0, ${fault#*:}" ]]
  step=$((step + 1))
done
