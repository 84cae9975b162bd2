#!/bin/bash
# Two nodes with a task for each GPU. A minute before its time is up, the job saves and goes back into the queue.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append

trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# These lines run once, on the first node.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((15000 + SLURM_JOB_ID % 10000))

# Put your trainer here. When the job is requeued, each task gets TERM and has the job's grace to save.
# shellcheck disable=SC2016
srun bash -c 'echo "rank $SLURM_PROCID of $SLURM_NTASKS meets the others at $MASTER_ADDR:$MASTER_PORT"' &
step=$!
# The trap interrupts a wait.
while kill -0 "$step" 2> /dev/null; do wait "$step"; done
