#!/usr/bin/env bash
# submit.sh SHARDS FOLDER [ARGUMENT...]: spreads `radiance-diff run ARGUMENT...` over a Slurm job array, one GPU to a
# shard. Waits for it, joins the reports in FOLDER, which the nodes must share, and exits as the whole run would have.
# sbatch's own variables choose the rest: SBATCH_PARTITION, SBATCH_TIMELIMIT, SBATCH_GRES and so on.
set -euo pipefail
if (($# < 2)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: submit.sh SHARDS FOLDER [ARGUMENT...]" >&2
  exit 2
fi
shards=$1 folder=$2
shift 2

# A folder of its own, so that no report of an earlier run can stand in for a shard that died.
mkdir -p -- "$folder"
folder=$(mktemp -d -- "$(realpath -- "$folder")/run-XXXXXX")
echo "Logs and reports go to $folder" >&2

# A shard with a wrong result makes sbatch fail too. The verdict is merge's, and it also notices a missing shard.
SBATCH_GRES=${SBATCH_GRES:-gpu:1} sbatch --wait --array="1-$shards" --output="${folder//%/%%}/shard-%a.log" \
  "$(dirname -- "$0")/shard.sbatch" "$folder" "$@" >&2 || true

shopt -s nullglob
reports=("$folder"/shard-*.json)
if ((${#reports[@]} == 0)); then
  echo "No shard wrote a report; see the logs in $folder" >&2
  exit 2
fi
exec radiance-diff merge "${reports[@]}" --json "$folder/report.json" --html "$folder/report.html"
