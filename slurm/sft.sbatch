#!/bin/bash
# Supervised fine-tuning. The warning signal must leave time for one step and one checkpoint.
#     slurm/chain.sh --only sft RECIPE... --out DIR      asks for the GPUs that the recipe plans
#     sbatch --nodes=N slurm/sft.sbatch RECIPE... --out DIR [--set KEY=VALUE]...
#SBATCH --job-name=nextstate-sft
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

source "${NEXTSTATE_SLURM:-slurm}/common.sh" || exit
train sft "$@"
