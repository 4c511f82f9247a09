#!/usr/bin/env bash
# Trains one recipe on several nodes, and goes on after pre-emption or the time limit.
#
#   sbatch --nodes=4 --time=4:00:00 train.slurm recipe.yaml [key=value ...]
#
# Activate llmft's environment first. The recipe, the data and save_folder must be on storage that all nodes share.
# Ten minutes before the time limit, the run saves and is requeued. For a short limit, add such as --signal=TERM@120.
#
#SBATCH --job-name=llmft
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
set -uo pipefail

# Slurm starts the ranks itself, so that its SIGTERM reaches them. torchrun would answer it with a traceback.
export LOCAL_WORLD_SIZE=${SLURM_GPUS_ON_NODE:-1}
export WORLD_SIZE=$((SLURM_NNODES * LOCAL_WORLD_SIZE))
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
output=$(mktemp)
trap 'rm -f "$output"' EXIT

srun --ntasks="$WORLD_SIZE" --ntasks-per-node="$LOCAL_WORLD_SIZE" --cpu-bind=none --wait=0 \
  bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec llmft train "$@"' llmft "$@" autoresume=true 2>&1 |
  tee --output-error=warn "$output"
status=${PIPESTATUS[0]}

# Slurm requeues a pre-empted job by itself, but not one that stopped for its time limit. scancel ends this script
# before it gets here. A job that never reached a step is not requeued, since it would only do the same again.
if grep -q 'SIGTERM stopped the run after step' "$output"; then
  scontrol requeue "$SLURM_JOB_ID"
elif ((status == 143)); then
  echo "Not requeued: the signal came before the first step. Raise --time, or lower --signal=TERM@SECONDS." >&2
fi
exit "$status"
