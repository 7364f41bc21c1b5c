# What the job files share. They source this, with the arguments of a `nextstate` command: RECIPE... --out DIR.
set -euo pipefail

INTERRUPTED=75 # nextstate.errors.Interrupted.EXIT_CODE

source "$(dirname "${BASH_SOURCE[0]}")/servers.sh"

fail() {
    echo "error: $1" >&2
    exit 1
}

address() {
    scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

# train STAGE ARGUMENT...: the recipe's servers, and one rank for each other GPU of the job. If the ranks stop on a
# signal, the job is requeued.
#
# Slurm signals every process of a step, so the ranks hear it directly. All between them and Slurm must stay out of
# the way: torchrun would kill them 30 seconds after a signal, and it turns every exit code into 1.
train() {
    local layout status=0 signalled= server_settings=()
    trap 'signalled=yes' USR1 TERM
    # An exclusive job is given all of a node's GPUs, and its layout was planned for those that it asked for.
    local gpus=${SLURM_GPUS_ON_NODE:?this job has no GPU. Submit it with --gpus-per-node} asked=${SLURM_GPUS_PER_NODE-}
    [[ ! ${asked##*:} =~ ^[1-9][0-9]*$ ]] || gpus=$((${asked##*:} < gpus ? ${asked##*:} : gpus))
    layout=$(trap '' USR1 TERM && nextstate job --stage "$@" --nodes "$SLURM_JOB_NUM_NODES" --gpus-per-node "$gpus")
    eval "$layout"
    if ((nodes == 1 && planned_ranks > 8)) && [[ ! ${NEXTSTATE_SIZED-} ]]; then
        fail "the recipe plans $planned_ranks ranks, and this job has one node. Give sbatch --nodes, or submit it with chain.sh --only $1"
    fi
    mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    MASTER_ADDR=$(address "${hosts[0]}")
    MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    # The first node writes this file and, as it also runs this script, reads it.
    SAVED=$PWD/.nextstate-saved-$SLURM_JOB_ID
    export MASTER_ADDR MASTER_PORT SAVED INTERRUPTED training_nodes ranks_per_node
    export -f node rank server use_gpus
    rm -f "$SAVED"

    if ((${#servers[@]})); then
        mkdir -p "$logs"
        start_servers
        await_servers
        [[ ! $signalled ]] || requeue
    fi

    srun --job-name=trainers --overlap --nodes="$training_nodes" --ntasks="$training_nodes" --ntasks-per-node=1 \
        --nodelist="$(IFS=, && echo "${hosts[*]:0:training_nodes}")" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
        --export=ALL --kill-on-bad-exit=1 bash -c 'node "$@"' node train --stage "$@" "${server_settings[@]}" &
    local step=$! ticks=0
    while kill -0 "$step" 2>/dev/null; do
        if [[ ! $signalled ]]; then
            revive_servers
        elif ((ticks++ % 2 == 0)); then # ranks hear nothing until their model is loaded, so the signal is repeated
            warn_trainers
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

# The servers must not hear it: they have to go on until the step is over.
warn_trainers() {
    squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%j %i' | sed -n 's/^trainers //p' |
        xargs -r scancel --signal=USR1 2>/dev/null || true
}

# use_gpus FIRST COUNT: keep to these of the node's GPUs, and to their share of its CPUs.
use_gpus() {
    local all
    if (($2 < SLURM_GPUS_ON_NODE)); then
        IFS=, read -ra all <<<"${CUDA_VISIBLE_DEVICES-$(seq -s, 0 $((SLURM_GPUS_ON_NODE - 1)))}"
        CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${all[*]:$1:$2}")
        export CUDA_VISIBLE_DEVICES
    fi
    local share=$((SLURM_CPUS_ON_NODE / SLURM_GPUS_ON_NODE))
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((share ? share : 1))}
    # Processes that share a Triton cache on a network file system race over it.
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/nextstate-triton-$UID}
}

# Once on each training node. Ignored signals stay ignored in children, until the training loop sets its own handlers.
node() {
    trap '' USR1 TERM
    use_gpus 0 "$ranks_per_node"
    export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True} # against fragmentation
    exec torchrun --nnodes="$training_nodes" --node-rank="$SLURM_PROCID" --nproc-per-node="$ranks_per_node" \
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
    stop_servers
    state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
    if [[ $state == RUNNING ]]; then
        echo "Requeueing job $SLURM_JOB_ID."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Job $SLURM_JOB_ID is $state, so it does not requeue itself."
    fi
    exit "$INTERRUPTED" # never 0, which would start the jobs that depend on this one
}
