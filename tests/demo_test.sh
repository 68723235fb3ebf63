#!/usr/bin/env bash
# Tests the demo's trainer against a real server. Needs `make all examples` in $BUILD.
set -euo pipefail

cd "$(dirname "$0")/.."
source tests/shell_support.sh
readonly BUILD=${BUILD:-build}
readonly DATASET=${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist}
readonly TRAINER=("$BUILD/examples/fashion_mnist" --dataset_dir "$DATASET")

serve() { start_server "$BUILD/bin/pserver" "$scratch/$1"; }
post() { curl --silent --show-error --fail --noproxy '*' --max-time 120 -d "$2" "$url/$1" >/dev/null; }
save_model() { post save_model '{"path": "final"}'; }

# Three passes of 600 batches, the last at the lower rate.
train() { env --default-signal=PIPE "${TRAINER[@]}" --pservers "$address" --num-passes=3 "$@"; }

# SIGPIPE kills the trainer soon after its Nth batch, however fast the machine is.
train_until_killed() {
    if train --log_period 1 | head -n "$1" >/dev/null; then fail "the trainer ran to its end"; fi
}

# TEXT FLAG...
expect_refusal() {
    local output
    if output=$("${TRAINER[@]}" --pservers "$address" "${@:2}" 2>&1); then fail "accepted: ${*:2}"; fi
    [[ $output == *"$1"* ]] || fail "got '$output', expected '$1' in it"
}

test_predictions_give_the_printed_accuracy() {
    serve unbroken
    local printed counted
    printed=$(train --predict_file "$scratch/predictions" | sed -n 's/.*test accuracy //p')
    save_model
    counted=$(gzip -dc "$DATASET/t10k-labels-idx1-ubyte.gz" | od -An -v -j8 -tu1 -w1 |
        paste - "$scratch/predictions" | LC_ALL=C awk '$1 == $2 { n++ } END { printf "%.2f%%", 100 * n / NR }')
    expect_equal "$printed" "$counted"
    ((${counted%.*} >= 80)) || fail "the accuracy is only $counted"
}

test_resumed_run_equals_the_unbroken_one() {
    serve broken
    train_until_killed 250
    post checkpoint '{}'
    train_until_killed 1000
    kill_server
    serve broken
    train >"$scratch/output"
    grep -q 'joined the model at step [1-9]' "$scratch/output" || fail "the trainer started over"
    save_model
    cmp "$scratch"/{unbroken,broken}/models/final/model.safetensors
}

test_another_number_of_trainers_is_refused() {
    serve unbroken
    expect_refusal "--num_gradient_servers 1, not 2" --num_gradient_servers 2
}

test_mistakes_are_named() {
    serve mistakes
    expect_refusal "--num_passes: got '3x'" --num_passes 3x
    expect_refusal "must be below --num_gradient_servers" --trainer_id 1
    expect_refusal "--help lists the flags" --epochs 3
    expect_refusal "cannot write $scratch/none/file" --predict_file "$scratch/none/file"
    expect_refusal "cannot open $scratch/train-images" --dataset_dir "$scratch"
    head -c 100000 "$DATASET/train-images-idx3-ubyte.gz" >"$scratch/train-images-idx3-ubyte.gz"
    expect_refusal "cut short" --dataset_dir "$scratch"
}

# The first leaves the unbroken run that the next two use.
run_test predictions_give_the_printed_accuracy
run_test resumed_run_equals_the_unbroken_one
run_test another_number_of_trainers_is_refused
run_test mistakes_are_named
report example
