#!/usr/bin/env bash
# Compiles Paddle's own test program, unchanged, and runs it. It is not in the checkout: PADDLE_PROGRAM says
# where it is. It always dials localhost:3000 and saves into /tmp.
set -euo pipefail

cd "$(dirname "$0")/.."
readonly BUILD=${BUILD:-build} PADDLE_PROGRAM=${PADDLE_PROGRAM:-../shared/seeds/paddle_client.c}
readonly PORT=3000 SAVED=/tmp/model.safetensors

skip() {
    echo "paddle_program: skipped: $*"
    exit 0
}

[[ -f $PADDLE_PROGRAM ]] || skip "there is no $PADDLE_PROGRAM"
# Any address counts, since localhost may mean ::1 to the program while the server has 127.0.0.1.
if grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X $PORT) [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6; then
    skip "another program is listening on port $PORT"
fi

source tests/shell_support.sh
read -ra cc <<<"${CC:-cc}"
libraries=$(realpath "$BUILD/lib")
"${cc[@]}" -Iinclude "$PADDLE_PROGRAM" -L"$libraries" -Wl,-rpath,"$libraries" -lpaddle_pserver_cclient \
    -o "$scratch/program"

# A file that the program would replace is put back afterwards.
clean_up() {
    rm -f "$SAVED"
    if [[ -e $aside/saved || -L $aside/saved ]]; then mv "$aside/saved" "$SAVED"; fi
    rmdir "$aside"
    rm -rf "$scratch"
}
aside=$(mktemp -d /tmp/pserver-aside-XXXXXX)
if [[ -e $SAVED || -L $SAVED ]]; then mv "$SAVED" "$aside/saved"; fi
trap clean_up EXIT

# The later flag wins.
pserver_on_port() { exec "$BUILD/bin/pserver" "$@" --port $PORT; }

# STEP. The store's own step shows that the program trained on this server and no other.
run_program_to() {
    rm -f "$SAVED"
    "$scratch/program"
    curl --disable --silent --fail --noproxy '*' "$url/stats" >"$scratch/stats"
    grep -q "^  \"step\": $1," "$scratch/stats" || fail "the server is not at step $1"
    grep -qaF "\"step\":\"$1\"" "$SAVED" || fail "$SAVED is not from step $1"
}

test_runs_twice_and_after_a_restart() {
    start_server pserver_on_port "$scratch/store"
    run_program_to 100
    run_program_to 200
    kill -TERM "$server_pid"
    wait "$server_pid"
    start_server pserver_on_port "$scratch/store"
    run_program_to 300
}

run_test runs_twice_and_after_a_restart
report paddle_program
