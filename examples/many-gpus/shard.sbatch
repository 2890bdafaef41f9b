#!/bin/sh
# One shard of the job array that submit.sh starts. Slurm makes only this task's GPU visible.
#SBATCH --job-name=radiance-diff
#SBATCH --time=30
folder=$1
shift
exec radiance-diff run "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" \
  --json "$folder/shard-$SLURM_ARRAY_TASK_ID.json"
