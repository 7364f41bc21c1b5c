#!/bin/bash
# GSPO, with the recipe's rollout servers and judge. The warning signal comes earlier than in the other stages: long
# rollouts are given up, but a step's updates and a validation are finished first.
#     slurm/chain.sh --only gspo RECIPE... --out DIR      asks for the GPUs that the recipe plans
#     sbatch --nodes=N slurm/gspo.sbatch RECIPE... --out DIR [--set KEY=VALUE]...
#SBATCH --job-name=nextstate-gspo
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@2700
#SBATCH --requeue
#SBATCH --open-mode=append

source "${NEXTSTATE_SLURM:-slurm}/common.sh" || exit
train gspo "$@"
