#!/usr/bin/env bash
# The one place that knows which packages the project needs. It judges by what works, not by the package
# database, so that a check also holds on other distributions and for libraries built by hand.
set -euo pipefail

readonly BUILD=${BUILD:-build}
# What pip installs into each $BUILD/NAME-venv. MXNet's last release needs an old numpy.
declare -rA REQUIREMENTS=(
    [lint]="ruff==0.17.8 mypy==2.5.0"
    [bench]="torch==2.16.0 safetensors==0.8.0 numpy==2.4.6 matplotlib==3.11.2"
    [mxnet]="mxnet==1.9.1 numpy==1.23.5"
)
readonly DATASET=${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist}
read -ra cc <<<"${CC:-cc}"
read -ra cxx <<<"${CXX:-g++}"
read -ra pkg_config <<<"${PKG_CONFIG:-pkg-config}"

usage() {
    cat <<USAGE
Usage: $0 check|install GROUP...

  check     names what is missing, and installs nothing
  install   installs what is missing, on Debian or Ubuntu

Groups: build, examples, demo, test, lint, bench (several GB, for torch).
Honours CC, CXX, PKG_CONFIG, BUILD, FASHION_MNIST_DIR, BENCH_PYTHON and BENCH_MXNET_PYTHON.
USAGE
}

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# need PACKAGE WHAT PROBE...: notes Debian's PACKAGE as missing unless the probe succeeds.
need() {
    local package=$1 what=$2
    shift 2
    if "$@" &>/dev/null || [[ " ${packages[*]} " == *" $package "* ]]; then return; fi
    packages+=("$package")
    missing+="${missing:+, }$what"
}

need_command() { need "$1" "$2" command -v "$2"; }
need_library() { need "$1" "$2" "${pkg_config[@]}" --exists "$2"; }

need_venv() {
    if [[ $(cat "$BUILD/$1-venv/installed" 2>/dev/null) == "${REQUIREMENTS[$1]}" ]]; then return; fi
    need python3-venv "Python's venv" python3 -c 'import ensurepip, venv'
    venvs+=("$1")
}

group_build() {
    need gcc "a C compiler (${cc[0]})" command -v "${cc[0]}"
    need libc6-dev "the C library's headers" "${cc[@]}" -E -include stdio.h -x c /dev/null
    need_command binutils "${OBJCOPY:-objcopy}"
    need_command pkg-config "${pkg_config[0]}"
    need_command protobuf-c-compiler protoc-c
    need_library libprotobuf-c-dev libprotobuf-c
    need_library libjansson-dev jansson
    need_library libgnutls28-dev gnutls
    need_library liblmdb-dev lmdb
    need_library libmicrohttpd-dev libmicrohttpd
    need_library libxxhash-dev libxxhash
}

group_examples() {
    group_build
    need_library zlib1g-dev zlib
}

group_demo() {
    group_examples
    need_command curl curl
    need dataset-fashion-mnist "Fashion-MNIST in $DATASET (FASHION_MNIST_DIR names another folder)" \
        test -r "$DATASET/train-images-idx3-ubyte.gz"
}

group_test() {
    group_demo
    need_library libcmocka-dev cmocka
    need_command g++ "${cxx[0]}"
}

group_lint() {
    # clang-tidy reads the headers that the examples and the tests include.
    group_examples
    need_library libcmocka-dev cmocka
    need_command clang-format clang-format
    need_command clang-tidy clang-tidy
    need_command shellcheck shellcheck
    need_venv lint
}

group_bench() {
    group_build
    [[ ${BENCH_PYTHON:-} ]] || need_venv bench
    [[ ${BENCH_MXNET_PYTHON:-} ]] || need_venv mxnet
}

find_missing() {
    packages=() missing='' venvs=()
    local group
    for group in "$@"; do
        declare -F "group_$group" >/dev/null || fail "There is no group '$group'." "$(usage)"
        "group_$group"
    done
}

check() {
    find_missing "$@"
    local name
    for name in "${venvs[@]}"; do missing+="${missing:+, }${REQUIREMENTS[$name]} in $BUILD/$name-venv"; done
    if ((${#venvs[@]})); then
        fail "Missing: $missing." "To install: $0 install $*"
    elif [[ $missing ]]; then
        fail "Missing: $missing." "On Debian or Ubuntu, run: $0 install $*" \
            "or: sudo apt-get install ${packages[*]}"
    fi
}

install_packages() {
    command -v apt-get >/dev/null ||
        fail "Missing: $missing." "This script can install them only on Debian or Ubuntu." \
            "Install your system's equivalents of these packages, then try again: ${packages[*]}"
    local apt_get=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
    if ((EUID != 0)); then
        command -v sudo >/dev/null ||
            fail "Missing: $missing." "There is no sudo. As root, run: apt-get install ${packages[*]}"
        apt_get=(sudo "${apt_get[@]}")
    fi
    echo "Installing with apt-get: ${packages[*]}"
    # One broken source fails the update, though the packages may well come from the others.
    "${apt_get[@]}" update || echo "apt-get update failed; trying the package lists as they are." >&2
    "${apt_get[@]}" install -y --no-install-recommends "${packages[@]}"
}

install_venv() {
    local venv=$BUILD/$1-venv requirements
    read -ra requirements <<<"${REQUIREMENTS[$1]}"
    echo "Installing with pip, into $venv: ${requirements[*]}"
    python3 -m venv --clear "$venv" &&
        "$venv/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: "${requirements[@]}" &&
        echo "${requirements[*]}" >"$venv/installed"
}

install() {
    find_missing "$@"
    if [[ $missing ]]; then install_packages; fi
    local name
    for name in "${venvs[@]}"; do
        # MXNet is retired and does not install on newer Pythons; the benchmark's table then says so.
        install_venv "$name" || [[ $name == mxnet ]] || fail "Could not install ${REQUIREMENTS[$name]}."
    done
    find_missing "$@"
    [[ ! $missing ]] || fail "Still missing after the installation: $missing."
}

case ${1:-}:$# in
-h:* | --help:*) usage ;;
check:1 | install:1) fail "Name at least one group." "$(usage)" ;;
check:* | install:*) "$@" ;;
*) fail "$(usage)" ;;
esac
