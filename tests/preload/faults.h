/* What a test shares, through a mapped file, with the library that it preloads into a server. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define FAULTS_VARIABLE "PSERVER_TEST_FAULTS"

enum fault {
    FAULT_NONE,
    FAULT_KILL,       /* SIGKILL instead of the call */
    FAULT_FAIL_ONCE,  /* the call takes effect and yet fails, as when the page cache cannot be written out */
    FAULT_FAIL_HARD,  /* the same, and then as below */
    FAULT_FAIL_LATER, /* this call and all later ones do nothing, as on a full disk */
};

/* The calls that count are writes, syncs and renames of files and folders. */
struct faults {
    _Atomic enum fault fault;
    atomic_int calls_left;       /* the fault strikes the call that brings this to 0 */
    _Atomic uint64_t unsynced;   /* a bit for each descriptor with changes that a power cut would lose */
    atomic_int commits_too_soon; /* renames and synchronous writes made while there were such changes */
};
