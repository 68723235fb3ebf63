/* Where parameters live and are updated: the CPU's memory or a GPU's. */
#pragma once

#include "common/error.h"
#include "common/optim/rules.h"

/* The unit of allocation, pinning, threading, dirtiness, checksum and LMDB value. */
#define BLOCK_BYTES ((size_t)256 << 10)

/* Any thread may call any function, but only one at a time calls `update`.
 *
 * Work takes effect in the order of the calls, and may complete after a call returns; host memory that a
 * call reads is free again when it does. `read` waits for whatever came before it. Once any work has
 * failed, every later write, copy, update and read fails with PS_DEVICE, so nothing wrong gets out.
 *
 * "Memory" is an address within an allocated block, and a range never leaves its block. */
struct backend {
    char name[96];           /* for the log: "cpu (avx512, 2 threads)" */
    bool host_memory;        /* the host may use its addresses directly */
    uint64_t capacity_bytes; /* about how much it can allocate; 0 if it is the host's memory */

    /* BLOCK_BYTES of unspecified contents, aligned to 256 bytes or more; NULL if there is no room. */
    void *(*allocate)(struct backend *backend);
    /* Work that was asked for earlier may still be using the block. */
    void (*release)(struct backend *backend, void *block);
    /* A `host` of NULL writes zeros. */
    ps_status (*write)(struct backend *backend, void *memory, const void *host, size_t bytes, ps_error *err);
    ps_status (*read)(struct backend *backend, void *host, const void *memory, size_t bytes, ps_error *err);
    ps_status (*copy)(struct backend *backend, void *to, const void *from, size_t bytes, ps_error *err);
    /* Gradients are in host memory, aligned to their type. No update writes what another reads or writes. */
    ps_status (*update)(struct backend *backend, const struct update *updates, size_t count, ps_error *err);
    /* Every block has been released. */
    void (*close)(struct backend *backend);
};

/* The back ends that a store may put parameters on. */
struct backends {
    struct backend *cpu;
    struct backend *gpu; /* or NULL */
    bool all_on_gpu;     /* otherwise only the parameters that are large enough to gain */
};
