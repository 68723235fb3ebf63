#!/bin/sh
# Starts the program of this name in ../libexec with the bundle's libraries.
# PSERVER_BUNDLE_GLIBC=host or =bundled overrides the choice of C library.
set -eu

bundle=$(cd "$(dirname "$(readlink -f "$0")")/.." && pwd)
program=$bundle/libexec/$(basename "$(readlink -f "$0")")
inherited=${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# The driver's libraries were installed for the host's glibc, so use that unless it is too old for ours.
choose_glibc() {
    host=$(getconf GNU_LIBC_VERSION 2>/dev/null) || host=none
    oldest=$(printf '%s\n' "$host" "$(cat "$bundle/glibc/version")" | sort -t. -k2,2n | head -n 1)
    if [ "$oldest" = "$(cat "$bundle/glibc/version")" ]; then echo host; else echo bundled; fi
}

if [ "${PSERVER_BUNDLE_GLIBC:-$(choose_glibc)}" = host ]; then
    LD_LIBRARY_PATH=$bundle/lib$inherited exec "$program" "$@"
fi
# Not through LD_LIBRARY_PATH, which would give this glibc to the host's programs too. The loader still
# reads the host's ld.so.cache, and finds libcuda.so.1 there; /usr/lib64 is for hosts that have no cache.
exec "$bundle/glibc/ld.so" --library-path "$bundle/lib:$bundle/glibc$inherited:/usr/lib64" "$program" "$@"
