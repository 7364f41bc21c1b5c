# The rollout servers and the judge of a job, each as a step of its own. common.sh sources this, and has set what
# `nextstate job` prints, and `hosts`.

MOST_RESTARTS=3
urls=() steps=() restarts=()

# Start every server, and add their URLs to `server_settings`.
start_servers() {
    local index role node gpu key rollouts=
    command -v curl >/dev/null || fail "curl is not on PATH, and the job needs it to see that its servers are up"
    # Whoever can reach a rollout server can replace its weights, so one node's servers stay on its loopback.
    HOST=$( ((nodes > 1)) && echo 0.0.0.0 || echo 127.0.0.1)
    key=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    export HOST NEXTSTATE_SERVE_API_KEY=$key VLLM_API_KEY=$key
    trap stop_servers EXIT
    for index in "${!servers[@]}"; do
        read -r role node _ gpu _ <<<"${servers[index]}"
        local reached=$HOST
        ((nodes == 1)) || reached=$(address "${hosts[node]}")
        export no_proxy=${no_proxy-${NO_PROXY-}},$reached
        urls[index]=http://$reached:$((${SERVER_PORT:-$((30000 + SLURM_JOB_ID % 64 * 40))} + 2 * gpu))
        restarts[index]=0
        if [[ $role == judge ]]; then
            export NEXTSTATE_JUDGE_API_KEY=$key
            server_settings+=(--set "judge.url=${urls[index]}/v1")
        else
            export NEXTSTATE_ROLLOUT_API_KEY=$key
            rollouts+="\"${urls[index]}\","
        fi
        start_server "$index"
    done
    export NEXTSTATE_JOB_URLS="${urls[*]}" # they end with the job, so the run's recipe does not keep them
    [[ -z $rollouts ]] || server_settings+=(--set "gspo.server.urls=[$rollouts]")
}

start_server() {
    local role node count gpu gpus own
    read -r role node count gpu gpus <<<"${servers[$1]}"
    local model=${role}_model command=${role}_command
    own=$(IFS=, && echo "${hosts[*]:node:count}")
    echo "Starting the $role server ${urls[$1]} on $own."
    MODEL=${!model} PORT=${urls[$1]##*:} GPUS=$gpus NODES=$count HEAD=$(address "${hosts[node]}") \
        srun --job-name="$role" --overlap --nodes="$count" --nodelist="$own" --ntasks="$count" --ntasks-per-node=1 \
        --cpus-per-task="$SLURM_CPUS_ON_NODE" --export=ALL --kill-on-bad-exit=1 --input=none \
        --output="$(server_log "$1")" --open-mode=append \
        bash -c 'server "$@"' server "$gpu" $((gpus / count)) "${!command}" &
    steps[$1]=$!
}

server_log() {
    echo "$logs/${servers[$1]%% *}-$SLURM_JOB_ID-$1.log"
}

# server FIRST_GPU GPUS COMMAND: once on each of a server's nodes.
server() {
    trap '' USR1
    use_gpus "$1" "$2"
    NODE_RANK=$SLURM_PROCID exec bash -c "$3"
}

# Returns early on a signal. A server that stops or takes too long fails the job, before any trainer has started.
await_servers() {
    local index deadline=$((SECONDS + ${SERVER_START_SECONDS:-3600}))
    for index in "${!servers[@]}"; do
        until [[ $signalled ]] || curl --silent --fail --max-time 30 --output /dev/null "${urls[index]}/health"; do
            if ! kill -0 "${steps[index]}" 2>/dev/null && [[ ! $signalled ]]; then
                tail -n 20 "$(server_log "$index")" >&2 || true
                fail "the server ${urls[index]} stopped before it was ready. See $(server_log "$index")"
            fi
            ((SECONDS < deadline)) ||
                fail "the server ${urls[index]} is not ready. See $(server_log "$index"), or raise SERVER_START_SECONDS"
            sleep 1 || true
        done
    done
}

# The trainers go on without a rollout server that has stopped, and take it back once it answers.
revive_servers() {
    local index
    for index in "${!steps[@]}"; do
        if ! kill -0 "${steps[index]}" 2>/dev/null && ((restarts[index]++ < MOST_RESTARTS)); then
            start_server "$index"
        fi
    done
}

stop_servers() {
    if ((${#steps[@]})); then
        kill "${steps[@]}" 2>/dev/null || true
        wait "${steps[@]}" 2>/dev/null || true
    fi
    steps=()
}
