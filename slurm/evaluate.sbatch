#!/bin/bash
# Evaluation and the report, which are all that `nextstate run` has left to do once every stage has finished.
# Each GPU of the job loads the model, and answers its share of the test trajectories.
#     sbatch slurm/evaluate.sbatch RECIPE... --out DIR [--set KEY=VALUE]...
#SBATCH --job-name=nextstate-evaluate
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

ranks=${SLURM_GPUS_ON_NODE:-1}
((SLURM_JOB_NUM_NODES * ranks > 1)) || exec nextstate run "$@"

source "${NEXTSTATE_SLURM:-slurm}/common.sh" || exit
use_gpus 0 "$ranks"
export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}
first=$(address "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)")
exec srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --export=ALL \
    --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_PROCID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" --master-addr="$first" \
    --master-port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" --no-python nextstate run "$@"
