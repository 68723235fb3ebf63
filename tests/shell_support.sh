# shellcheck shell=bash
# What the shell tests share. Each test is a function named test_*, and runs in a subshell of its own.

unset PSERVER_TOKEN PSERVER_TIMEOUT
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
passed=0 failed=0

fail() {
    echo "$*" >&2
    exit 1
}

expect_equal() { [[ $1 == "$2" ]] || fail "got '$1', expected '$2'"; }

# PSERVER DATA_DIR. Sets `address` and `url`. The server ends with the test that started it.
start_server() {
    local log=$2.log attempt
    : >"$log"
    "$1" serve --port 0 --data_dir "$2" 2>"$log" &
    server_pid=$!
    trap kill_server EXIT
    for ((attempt = 0; attempt < 1200; attempt++)); do
        # shellcheck disable=SC2034 # The tests read these.
        if read -r address url < <(sed -n 's/.*listening on \(.*\), admin at /\1 /p' "$log"); then return; fi
        kill -0 "$server_pid" || break
        sleep 0.05
    done
    fail "the server did not start: $(cat "$log")"
}

kill_server() {
    trap - EXIT
    kill -KILL "$server_pid" || true
    wait "$server_pid" || true
} 2>/dev/null

# NAME [ARGUMENT...]
run_test() {
    # Not as a condition, which would switch off errexit inside the test.
    set +e
    (
        set -e
        "test_$1" "${@:2}"
    )
    local status=$?
    set -e
    if ((status == 0)); then
        echo "ok     $1${2:+ $2}"
        passed=$((passed + 1))
    else
        echo "FAILED $1${2:+ $2}"
        failed=$((failed + 1))
    fi
}

# SUITE
report() {
    echo "$1: $passed passed, $failed failed"
    ((failed == 0))
}
