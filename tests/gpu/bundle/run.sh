#!/bin/sh
# Tests pserver on this host's first GPU; CUDA_VISIBLE_DEVICES picks another. Needs only the NVIDIA driver.
set -eu

bin=$(cd "$(dirname "$0")/bin" && pwd)
export PSERVER_TEST_REQUIRE_GPU=1
export PSERVER_TEST_GPU_SERVER="$bin/pserver"

# step TITLE COMMAND...
step() {
    title=$1
    shift
    printf '\n== %s\n' "$title"
    "$@" || {
        printf '\nFAILED: %s\n' "$title" >&2
        exit 1
    }
}

echo "== The host's cards"
nvidia-smi --query-gpu=index,name,driver_version,memory.total --format=csv 2>/dev/null ||
    echo "nvidia-smi is missing, or found none."

step "The back end against the CPU's" "$bin/test_contract_real"
step "A server on the GPU against one on the CPU" "$bin/test_backends"

if sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    step "The back end under compute-sanitizer" \
        "$sanitizer" --tool memcheck --error-exitcode 1 --target-processes all "$bin/test_contract_real"
    printf '\nPASSED\n'
else
    printf '\nPASSED, without compute-sanitizer, which this host lacks\n'
fi
