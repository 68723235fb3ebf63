#!/usr/bin/env bash
# Packs programs and every library that they load into FOLDER and FOLDER.tar.gz, for `make gpu-bundle`.
set -euo pipefail

readonly LIMIT_BYTES=40000000
# The driver's libraries load the last four of these, which must match the libc that they run with.
readonly GLIBC_LIBRARIES=(libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1)
TEMPLATES=$(dirname "$0")/../tests/gpu/bundle
readonly TEMPLATES

fail() {
    echo "$0: $*" >&2
    exit 1
}

add_program() {
    local program=$1 name=${1##*/} listing library arrow path
    install "$program" "$bundle/libexec/$name"
    install "$TEMPLATES/launch.sh" "$bundle/bin/$name"
    listing=$(ldd "$program")
    while read -r library arrow path _; do
        if [[ $library == /* ]]; then
            install "$library" "$bundle/glibc/ld.so"
        elif [[ $arrow == '=>' ]]; then
            [[ $path == /* ]] || fail "$program needs $library, which was not found"
            install -m 644 "$path" "$bundle/lib/$library"
            if [[ $library == libc.so.6 ]]; then glibc_folder=${path%/*}; fi
        fi
    done <<<"$listing"
}

# Apart from the other libraries, so that a host with a newer glibc can use its own.
add_glibc() {
    local library
    for library in "${GLIBC_LIBRARIES[@]}"; do
        rm -f "$bundle/lib/$library"
        install -m 644 "$glibc_folder/$library" "$bundle/glibc/$library"
    done
    getconf GNU_LIBC_VERSION >"$bundle/glibc/version"
}

(($# >= 2)) || fail "usage: $0 FOLDER PROGRAM..."
bundle=${1%/}
archive=$bundle.tar.gz
shift
[[ ! -e $bundle || -d $bundle/libexec ]] || fail "$bundle exists and is not a bundle; name another folder"

rm -rf "$bundle" "$archive"
mkdir -p "$bundle"/{libexec,bin,lib,glibc}
for program in "$@"; do add_program "$program"; done
add_glibc
install "$TEMPLATES/run.sh" "$bundle/run"

tar -czf "$archive" --owner=0 --group=0 -C "$(dirname "$bundle")" "${bundle##*/}"
bytes=$(stat -c %s "$archive")
if ((bytes >= LIMIT_BYTES)); then
    rm "$archive"
    fail "the archive came to $bytes bytes, and must stay under $LIMIT_BYTES"
fi
echo "Packed $archive ($((bytes / 1000)) kB). On the GPU host: tar xzf ${archive##*/} && ${bundle##*/}/run"
