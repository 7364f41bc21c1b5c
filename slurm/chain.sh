#!/bin/bash
# Submit prepare, CPT, SFT, GSPO and evaluation. Each job starts when the one before it has succeeded.
set -euo pipefail

usage() {
    cat <<END
usage: $0 RECIPE... --out DIR [--set KEY=VALUE]... [--shards N] [--only JOB] [--JOBS 'SBATCH OPTIONS']... [--dry-run] [--no-plan]

  --shards N   array tasks that prepare the data (default 8)
  --only JOB   submit just prepare, cpt, sft, gspo or evaluate
  --JOBS       --all, --train (the three stages), --prepare, --cpt, --sft, --gspo or --evaluate.
               The more specific one wins, as in: --all '--account=lab' --train '--nodes=8' --gspo '--nodes=16'
  --dry-run    run the plan and print the sbatch commands, but submit nothing
  --no-plan    submit without the plan

A stage asks for the GPUs of its recipe's plan.ranks, rollout servers and judge, unless you give it --nodes.
First runs "nextstate plan --check" for those GPUs, and submits nothing if that fails.
Prints each job's name and id. Logs go to DIR/slurm. Run it again to resume.
END
}

fail() {
    echo "error: $1" >&2
    exit 1
}

declare -A options=([shards]=8)
arguments=() recipes=0 dry= planned=yes
while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    -h | --help) usage && exit ;;
    --dry-run) dry=yes ;;
    --no-plan) planned= ;;
    --out | --shards | --only | --set | --all | --train | --prepare | --cpt | --sft | --gspo | --evaluate)
        (($# > 1)) || fail "$1 needs a value"
        case $1 in
        --set) arguments+=("$1" "$2") ;;
        --out | --shards | --only) options[${1#--}]=$2 ;;
        *) options[${1#--}]+=" $2" ;;
        esac
        shift
        ;;
    -*) fail "$1 is not an option. Pass sbatch's options as --all '$1 ...', and see --help" ;;
    *) arguments+=("$1") && recipes=1 ;;
    esac
    shift
done
((recipes)) && [[ ${options[out]-} ]] || fail "give a recipe and --out DIR; see --help"
[[ ${options[shards]} =~ ^[1-9][0-9]*$ ]] || fail "--shards takes a positive whole number"
[[ ${options[only]-} =~ ^(|prepare|cpt|sft|gspo|evaluate)$ ]] || fail "--only takes prepare, cpt, sft, gspo or evaluate"
[[ $dry ]] || command -v sbatch >/dev/null || fail "sbatch is not on PATH. Run this on a login node of the cluster"
command -v nextstate >/dev/null || fail "nextstate is not on PATH. Activate its virtual environment; the jobs inherit it"

# sbatch runs a copy of a job file, which cannot tell where common.sh is.
NEXTSTATE_SLURM=$(cd "$(dirname "$0")" && pwd)
export NEXTSTATE_SLURM NEXTSTATE_SIZED=yes
logs=${options[out]}/slurm

# size STAGE: add the recipe's nodes and GPUs to the stage's options, as far as those leave them open, and note its ranks.
size() {
    local stage=$1 words asked= gpus= total= layout
    read -ra words <<<"${options[all]-} ${options[train]-} ${options[$stage]-}"
    set -- "${words[@]}"
    while (($#)); do
        [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
        [[ $1 != -[NG]?* ]] || set -- "${1:0:2}" "${1:2}" "${@:2}"
        case $1 in
        -N | --nodes) asked=${2-} ;;
        -G | --gpus) total=${2-} ;;
        --gpus-per-node) gpus=${2-} ;;
        --gres) [[ ${2-} != gpu:* ]] || gpus=$2 ;;
        esac
        shift
    done
    asked=${asked%%-*} gpus=${gpus##*:} total=${total##*:}
    # If nothing is to be checked, a faulty recipe is left for the jobs to report.
    layout=$(nextstate job "${arguments[@]}" --out "${options[out]}" --stage "$stage" \
        ${asked:+--training-nodes "$asked"} ${gpus:+--gpus-per-node "$gpus"}) || { [[ ! $planned ]] && return || exit; }
    eval "$layout"
    if [[ $total ]]; then
        ((${#servers[@]} == 0)) || fail "$stage starts servers, so give it --nodes and --gpus-per-node, not --gpus"
        hardware+=(--set "plan.stage_ranks.$stage=$total")
        return
    fi
    [[ $asked == "$nodes" ]] || options[$stage]+=" --nodes=$nodes"
    [[ $gpus ]] || options[$stage]+=" --gpus-per-node=$gpus_per_node"
    hardware+=(--set "plan.stage_ranks.$stage=$((training_nodes * ranks_per_node))")
}

hardware=()
for stage in cpt sft gspo; do
    size "$stage"
done
if ((${eval_ranks:-1} > 1)) && [[ ! " ${options[all]-} ${options[evaluate]-}" =~ \ (-[NG]|--nodes|--gpus|--gres) ]]; then
    each=$((eval_ranks < gpus_per_node ? eval_ranks : gpus_per_node))
    options[evaluate]+=" --nodes=$(((eval_ranks + each - 1) / each)) --gpus-per-node=$each"
fi
if [[ $planned ]]; then
    nextstate plan "${arguments[@]}" "${hardware[@]}" --out "${options[out]}" --check >&2 ||
        fail "the plan failed, so nothing was submitted. To submit all the same, add --no-plan"
fi
[[ $dry ]] || mkdir -p "$logs"

jobs=()
# submit NAME FILE GROUP [SBATCH OPTION]...
submit() {
    local name=$1 file=$2 group=$3 id given after=()
    [[ ${options[only]:-$file} == "$file" ]] || return 0
    read -ra given <<<"${options[all]-} ${options[$group]-} ${options[$file]-}"
    ((${#jobs[@]} == 0)) || after=(--dependency="afterok:${jobs[-1]}" --kill-on-invalid-dep=yes)
    local command=(sbatch --parsable --job-name="nextstate-$name" --output="$logs/$name-%j.log" "${given[@]}" "${after[@]}"
        "${@:4}" "$NEXTSTATE_SLURM/$file.sbatch" "${arguments[@]}" --out "${options[out]}")
    if [[ $dry ]]; then
        printf '%q ' "${command[@]}"
        echo
        jobs+=("${name^^}_JOB")
        return
    fi
    if ! id=$("${command[@]}"); then
        ((${#jobs[@]} == 0)) || scancel "${jobs[@]}"
        fail "Slurm refused the $name job, so the chain is cancelled. Change what it asks for with --$file '...'"
    fi
    jobs+=("${id%%;*}")
    echo "$name ${jobs[-1]}"
}

submit prepare prepare none --array="0-$((options[shards] - 1))" --output="$logs/prepare-%A_%a.log"
submit merge prepare none
for stage in cpt sft gspo; do
    submit "$stage" "$stage" train
done
submit evaluate evaluate none
