#!/usr/bin/env bash
# Trains under Slurm. Ten minutes before the time limit the ranks save, and the job goes back into the queue.
# Usage, with dstrainer's environment active, and one task for each GPU:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 12 --mem 0 --time 4:00:00 \
#       launch/slurm.sh [options of dstrainer train]
# The optimizer runs on each task's CPUs and in the node's memory, and Slurm gives little of either unless asked.
#SBATCH --job-name=dstrainer
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A requeued job may get other nodes, and two jobs may share one.
export MASTER_ADDR=${nodes%%$'\n'*} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# --wait ends a frozen rank once the others have left. The wait for a mirror must leave time to requeue.
srun --export=ALL --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    python -u -m dstrainer train --checkpoint.mirror_wait_minutes 5 "$@" &
step=$!

# srun passes USR1 on to the ranks, whereas TERM would make it kill them.
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step" || true' USR1
trap 'kill -USR1 "$step" || true' TERM INT

while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?
if $out_of_time && ((status == 75)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
