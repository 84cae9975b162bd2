#!/bin/bash
# Runs as it is under `sbatch` and `gpulease submit`. Each job writes its own output file.
#SBATCH --job-name=sweep
#SBATCH --array=0-3%2
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=1G
#SBATCH --time=10:00
#SBATCH --output=%x-%A_%a.out

rates=(0.1 0.03 0.01 0.003)
srun echo "job $SLURM_JOB_ID tries the rate ${rates[$SLURM_ARRAY_TASK_ID]} on GPU $CUDA_VISIBLE_DEVICES"
