# What the job files share. They source this, with the arguments of a `nextstate` command: RECIPE... --out DIR.
set -euo pipefail

INTERRUPTED=75 # nextstate.errors.Interrupted.EXIT_CODE

# train STAGE ARGUMENT...: one rank for each GPU of the job. If the ranks stop on a signal, the job is requeued.
#
# Slurm signals every process of a step, so the ranks hear it directly. All between them and Slurm must stay out of
# the way: torchrun would kill them 30 seconds after a signal, and it turns every exit code into 1.
train() {
    local first status=0 signalled=
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    # The first node writes this file and, as it also runs this script, reads it.
    SAVED=$PWD/.nextstate-saved-$SLURM_JOB_ID
    export MASTER_ADDR MASTER_PORT SAVED INTERRUPTED
    export -f node rank
    rm -f "$SAVED"

    trap 'signalled=yes' USR1 TERM
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --export=ALL \
        --kill-on-bad-exit=1 bash -c 'node "$@"' node train --stage "$@" &
    local step=$! ticks=0
    while kill -0 "$step" 2>/dev/null; do
        # Ranks hear nothing until their model is loaded, so the signal is repeated.
        if [[ $signalled ]] && ((ticks++ % 2 == 0)); then
            scancel --signal=USR1 "$SLURM_JOB_ID" 2>/dev/null || true
        fi
        sleep 1 || true
    done
    wait "$step" || status=$?

    if [[ -e $SAVED ]]; then
        rm "$SAVED"
        requeue
    fi
    return "$status"
}

# Once on each node. Ignored signals stay ignored in children, until the training loop sets its own handlers.
node() {
    trap '' USR1 TERM
    local ranks=${SLURM_GPUS_ON_NODE:?this job has no GPU. Submit it with --gpus-per-node}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((SLURM_CPUS_ON_NODE > ranks ? SLURM_CPUS_ON_NODE / ranks : 1))}
    # Ranks that share a Triton cache on a network file system race over it. Expandable segments avoid fragmentation.
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/nextstate-triton-$UID}
    export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}
    exec torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_PROCID" --nproc-per-node="$ranks" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" --signals-to-handle=SIGINT \
        --no-python bash -c 'rank "$@"' rank "$@"
}

# Once for each GPU. To torchrun, a rank that has saved and stopped is a success, so it leaves the others in peace.
rank() {
    local status=0
    nextstate "$@" || status=$?
    if ((status != INTERRUPTED)); then
        return "$status"
    elif ((RANK == 0)); then
        touch "$SAVED"
    fi
}

# A job that is no longer RUNNING was cancelled or timed out, or Slurm is already requeueing it.
requeue() {
    local state
    state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
    if [[ $state == RUNNING ]]; then
        echo "Requeueing job $SLURM_JOB_ID."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Job $SLURM_JOB_ID is $state, so it does not requeue itself."
    fi
    exit "$INTERRUPTED" # never 0, which would start the jobs that depend on this one
}
