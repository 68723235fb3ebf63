#!/usr/bin/env bash
# Installs $BUILD into a temporary folder, and uses it from there as another project would.
set -euo pipefail

cd "$(dirname "$0")/.."
source tests/shell_support.sh
readonly CHECKOUT=$PWD BUILD=${BUILD:-build}
read -ra cc <<<"${CC:-cc}"
read -ra cxx <<<"${CXX:-g++}"
read -ra pkg_config <<<"${PKG_CONFIG:-pkg-config}"
readonly STRICT=(-Wall -Wextra -pedantic -Werror)

cd "$scratch"
cp "$CHECKOUT"/tests/install/*.c .
readonly prefix=$scratch/prefix
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}

# The caller's own install locations, from its environment or its make, must not receive the files.
run_make() {
    env -u MAKEFLAGS -u DESTDIR -u BINDIR -u INCLUDEDIR -u LIBDIR -u PKGCONFIGDIR \
        make --silent -C "$CHECKOUT" BUILD="$BUILD" LDCONFIG=true "$@" >/dev/null
}

# Sets `flags` to pkg-config's answer.
query() {
    local answer
    answer=$("${pkg_config[@]}" "$@")
    read -ra flags <<<"$answer"
}

files_under() { find "$1" ! -type d -printf '%P\n' | sort; }
needed_by() { objdump -p "$1" | awk '$1 == "NEEDED" { print $2 }'; }

test_destdir_stages_every_file() {
    local stage="$scratch/a stage" target=$scratch/target version
    local where=(DESTDIR="$stage" PREFIX="$target" LIBDIR="$target/lib64")
    version=$("${pkg_config[@]}" --modversion pserver)
    (umask 077 && run_make install "${where[@]}")
    [[ ! -e $target ]] || fail "files were written outside DESTDIR"
    diff <(files_under "$stage$target") <(printf '%s\n' bin/pserver include/{pserver,libpaddle_pserver_cclient}.h \
        lib64/lib{pserver,paddle_pserver_cclient}.{a,so,so."${version%%.*}",so."$version"} \
        lib64/pkgconfig/{pserver,paddle_pserver_cclient}.pc | sort)
    expect_equal "$(find "$stage" -xtype l -o ! -perm -o=r)" ""
    PKG_CONFIG_PATH=$stage$target/lib64/pkgconfig query --cflags --libs pserver
    expect_equal "${flags[*]}" "-I$target/include -L$target/lib64 -lpserver"
}

test_uninstall_removes_only_its_own() {
    run_make install PREFIX="$scratch/shared"
    touch "$scratch/shared/lib/libpserver_plugin.so"
    run_make uninstall PREFIX="$scratch/shared"
    expect_equal "$(files_under "$scratch/shared")" lib/libpserver_plugin.so
}

# LIBRARY HEADER
test_exports_match_header() {
    local declared
    declared=$(sed -nE 's/^[A-Z_]+_API [^(]*[ *]([a-z0-9_]+)\(.*/\1/p' "$prefix/include/$2" | sort)
    [[ $declared ]] || fail "found no function in $2"
    diff <(echo "$declared") <(nm -D --defined-only "$prefix/lib/lib$1.so" | awk '{ print $3 }' | sort)
    diff <(echo "$declared") <(nm -g --defined-only "$prefix/lib/lib$1.a" | awk 'NF == 3 { print $3 }' | sort)
}

# LIBRARY
test_needs_neither_lmdb_nor_cuda() {
    needed_by "$prefix/lib/lib$1.so" >uses
    nm "$prefix/lib/lib$1".{a,so} | awk 'NF > 1 { print $NF }' >>uses
    "${pkg_config[@]}" --static --libs-only-l "$1" >>uses
    if grep -E 'lmdb|^mdb_|^_*cuda|libcuda|-lcuda' uses; then fail "lib$1 uses the server's libraries"; fi
}

# LIBRARY HEADER
test_header_is_c99_and_cxx() {
    query --cflags "$1"
    printf '#include <%s>\n' "$2" "$2" >header.c
    "${cc[@]}" -std=c99 "${STRICT[@]}" "${flags[@]}" -fsyntax-only header.c
    "${cxx[@]}" -std=c++11 "${STRICT[@]}" "${flags[@]}" -fsyntax-only -x c++ header.c
}

# LIBRARY SOURCE WEIGHTS
test_shared_client() {
    query --cflags --libs "$1"
    "${cc[@]}" -std=c99 "${STRICT[@]}" -o client "$2" "${flags[@]}"
    needed_by client | grep -qE "^lib$1\.so\.[0-9]+$" || fail "the client does not name lib$1 by its soname"
    start_server "$prefix/bin/pserver" "shared-$1"
    expect_equal "$(LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} ./client "$address")" "$3"
}

# LIBRARY SOURCE WEIGHTS. Only our library is static: Debian has no static p11-kit, which GnuTLS needs.
test_static_client() {
    query --cflags --libs --static "$1"
    "${cc[@]}" -std=c99 "${STRICT[@]}" -o client "$2" "${flags[@]/#-l$1/-l:lib$1.a}"
    if needed_by client | grep pserver; then fail "the client is not static"; fi
    start_server "$prefix/bin/pserver" "static-$1"
    expect_equal "$(./client "$address")" "$3"
}

# LIBRARY HEADER SOURCE WEIGHTS
run_library_tests() {
    run_test exports_match_header "$1" "$2"
    run_test needs_neither_lmdb_nor_cuda "$1"
    run_test header_is_c99_and_cxx "$1" "$2"
    run_test shared_client "$1" "$3" "$4"
    run_test static_client "$1" "$3" "$4"
}

run_make install PREFIX="$prefix"
run_test destdir_stages_every_file
run_test uninstall_removes_only_its_own
# The weights are (1, 2) - 0.25 * (4, -8), and (1, 2) - 0.005 * (100, -200).
run_library_tests pserver pserver.h native_client.c "0.0000 4.0000"
run_library_tests paddle_pserver_cclient libpaddle_pserver_cclient.h paddle_client.c "0.5000 3.0000"
report install
