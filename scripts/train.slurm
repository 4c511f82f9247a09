#!/usr/bin/env bash
# Trains one recipe on several nodes, and goes on after pre-emption or the time limit.
#
#   sbatch --nodes=4 scripts/train.slurm recipe.yaml [key=value ...]
#
# Activate llmft's environment first. The recipe, the data and save_folder must be on storage that all nodes share.
#
#SBATCH --job-name=llmft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
set -uo pipefail

# torchrun gives its ranks 30 seconds after SIGTERM by default, too few to finish a step and save a large model.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
started=$SECONDS

srun --cpu-bind=none torchrun \
  --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 20000))" --rdzv-id "$SLURM_JOB_ID" \
  -m llmft train "$@" autoresume=true
status=$?

# Slurm requeues a pre-empted job by itself, but not one that stopped for its time limit.
if ((status != 0 && $(date +%s) + 720 > ${SLURM_JOB_END_TIME:-9999999999} && SECONDS - started > 720)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
