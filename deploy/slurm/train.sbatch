#!/usr/bin/env bash
# sbatch [--nodes=N] deploy/slurm/train.sbatch train.py [ARGS]
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# Without this, a requeue erases the output, and the last attempt's verdict with it.
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?give the training script after train.sbatch}"

# Prometheus scrapes the hub from another machine, and learns where it is from a file in this folder.
export RANKWATCH_LISTEN=${RANKWATCH_LISTEN:-0.0.0.0:29590}
export RANKWATCH_DISCOVERY_DIR=${RANKWATCH_DISCOVERY_DIR:-$HOME/rankwatch-targets}
export RANKWATCH_RUN=${RANKWATCH_RUN:-$SLURM_JOB_NAME-$SLURM_JOB_ID}

# Test the GPUs and the network first, unless CHECK_NODES=0. A bad node ends the job here, and is printed as --exclude.
# The two srun options end the torchrun of a node that hangs. The time limit is in minutes.
if [[ ${CHECK_NODES:-1} != 0 ]]; then
  srun --kill-on-bad-exit=1 --time=3 \
    torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID-check" \
    --rdzv-endpoint="$(hostname):$((11000 + SLURM_JOB_ID % 9000))" \
    -m rankwatch.check >&2
fi

# When a task exits, Slurm kills its remaining processes. So the task is `rankwatch exec`, which waits for the summary
# and the last scrape. The two srun options stop Slurm from ending that wait when another node's task exits.
# This script runs on the job's first node, so `hostname` names the rendezvous host.
srun --kill-on-bad-exit=0 --wait=0 \
  rankwatch exec -- torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend=c10d \
  --rdzv-id="$SLURM_JOB_ID" \
  --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 9000))" \
  -m rankwatch.run "$@"
