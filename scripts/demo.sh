#!/usr/bin/env bash
# Two trainers learn Fashion-MNIST through a server that is killed and restarted on the way.
# `make demo` builds what this needs. Everything that it writes goes to $BUILD/demo.
set -euo pipefail

readonly BUILD=${BUILD:-build}
readonly FOLDER=$BUILD/demo
readonly SERVER_LOG=$FOLDER/server.log
readonly CHECKPOINT_STEP=1300 KILL_STEP=1900 # of 6,000
readonly MIN_ACCURACY_PERCENT=85
readonly PATIENCE_SECONDS=120

# The demo's server is its own: neither the user's token nor a proxy has any part in it.
unset PSERVER_TOKEN PSERVER_TIMEOUT
export no_proxy=127.0.0.1

server_pid='' trainer_pids=()

heading() { printf '\n== %s\n' "$*"; }
show() { printf '$ %s\n' "$*"; }

fail() {
    echo "The demo failed: $*" >&2
    if [[ -s $SERVER_LOG ]]; then tail --verbose "$SERVER_LOG" >&2; fi
    exit 1
}

end_all_jobs() {
    local pid
    for pid in $(jobs -p); do kill -KILL "$pid" || true; done
    wait
} 2>/dev/null

# Not --port 0: the restart needs the same ports, and in that range an outgoing connection may take them
# while the server is down.
choose_ports() {
    local attempt
    for ((attempt = 0; attempt < 100; attempt++)); do
        port=$((21000 + RANDOM % 9000)) http_port=$((port - 1))
        grep -qsE "$(printf ':(%04X|%04X) ' "$port" "$http_port")" /proc/net/tcp{,6} || return 0
    done
    fail "found no free port"
}

# wait_until WHAT TEST...
wait_until() {
    local what=$1 deadline=$((SECONDS + PATIENCE_SECONDS)) pid
    shift
    until "$@"; do
        for pid in "$server_pid" "${trainer_pids[@]}"; do
            kill -0 "$pid" 2>/dev/null || fail "a process ended while the demo waited for $what"
        done
        ((SECONDS < deadline)) || fail "waited $PATIENCE_SECONDS s for $what"
        sleep 0.05
    done
}

get() { curl --silent --fail --max-time "$PATIENCE_SECONDS" "$url/$1"; }
is_ready() { get readyz >/dev/null; }

has_reached_step() {
    local step
    # Only top-level keys have the indentation of the first one.
    step=$(get stats | awk -F '[":,]' 'NR == 2 { top = $1 } $1 == top && $2 == "step" { print $4 + 0 }')
    ((${step:-0} >= $1))
}

# admin ROUTE [BODY]: shows a request as a person would type it, and makes it.
admin() {
    local answer quoted_body="'${2:-}'"
    show "curl ${2:+-d $quoted_body }$url/$1"
    answer=$(curl --silent --show-error --fail --max-time "$PATIENCE_SECONDS" ${2:+-d "$2"} "$url/$1") ||
        fail "/$1 gave an error"
    echo "$answer"
}

start_server() {
    local command=("$BUILD/bin/pserver" serve --port "$port" --http_port "$http_port" --data_dir "$FOLDER/store")
    show "${command[*]} &"
    if [[ -e $SERVER_LOG ]]; then mv "$SERVER_LOG" "$FOLDER/killed-server.log"; fi
    "${command[@]}" 2>"$SERVER_LOG" &
    server_pid=$!
    wait_until "the server to be ready" is_ready
    head -n 1 "$SERVER_LOG"
}

kill_server() {
    show "kill -KILL $server_pid"
    kill -KILL "$server_pid"
    wait "$server_pid" || true
} 2>/dev/null

start_trainers() {
    local id
    for id in 0 1; do
        show "${trainer[*]} --trainer_id $id &"
        # Through a pipe, since two trainers cannot both rewrite the terminal's last line.
        "${trainer[@]}" --trainer_id "$id" | cat &
        trainer_pids+=($!)
    done
}

check_resumed() {
    [[ $(head -n 1 "$SERVER_LOG") =~ resumed\ at\ step\ ([0-9]+) ]] || fail "the server did not resume"
    ((BASH_REMATCH[1] >= CHECKPOINT_STEP)) || fail "the server resumed from before its checkpoint"
}

wait_for_trainers() {
    local pid
    for pid in "${trainer_pids[@]}"; do wait "$pid" || fail "a trainer failed"; done
}

# A trainer with no batch left only tests the model, which by now has the last steps of both.
check_accuracy() {
    local command=("${trainer[@]}" --predict_file "$FOLDER/predictions.txt") output
    show "${command[*]}"
    output=$("${command[@]}") || fail "the test of the model failed"
    echo "$output"
    [[ $output =~ test\ accuracy\ (([0-9]+)\.[0-9]+%) ]] || fail "the trainer printed no accuracy"
    accuracy=${BASH_REMATCH[1]}
    ((BASH_REMATCH[2] >= MIN_ACCURACY_PERCENT)) || fail "$accuracy is below $MIN_ACCURACY_PERCENT%"
}

stop_server() {
    kill -TERM "$server_pid"
    wait "$server_pid" || fail "the server did not stop cleanly"
}

trap end_all_jobs EXIT
rm -rf "$FOLDER"
mkdir -p "$FOLDER"
choose_ports
url=http://127.0.0.1:$http_port
trainer=("$BUILD/examples/fashion_mnist" --pservers "127.0.0.1:$port" --num_gradient_servers 2 --log_period 300)
if [[ ${FASHION_MNIST_DIR:-} ]]; then trainer+=(--dataset_dir "$FASHION_MNIST_DIR"); fi

heading "Start a server and two trainers"
start_server
start_trainers
wait_until "step $CHECKPOINT_STEP" has_reached_step "$CHECKPOINT_STEP"

heading "Take a checkpoint now, sooner than the schedule would"
admin checkpoint '{}'
wait_until "step $KILL_STEP" has_reached_step "$KILL_STEP"

heading "Kill the server, and start it again with the same command"
kill_server
for pid in "${trainer_pids[@]}"; do kill -0 "$pid" || fail "a trainer had finished before the kill"; done
start_server
check_resumed
wait_for_trainers

heading "Test the finished model"
check_accuracy

heading "Look at the layers"
admin layer_stats

heading "Save the model"
admin save_model '{"path": "fashion_mnist"}'
model=$FOLDER/store/models/fashion_mnist/model.safetensors
[[ -s $model ]] || fail "$model is missing"
stop_server

heading "Test accuracy $accuracy, through a SIGKILL. The model is $model"
