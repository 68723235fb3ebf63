/* A block of a back end's memory, which lives while anybody holds it. A reader pins a block by holding
 * it, and an update that meets a pinned block writes a fresh one instead. */
#pragma once

#include <stdatomic.h>

#include "store/backend.h"

/* Each kind is counted in its own bits of one word, so that letting go needs no lock. */
#define HOLD_MODEL ((uint64_t)1)
#define HOLD_REPLY ((uint64_t)1 << 1)     /* bounded by the budget for requests in flight */
#define HOLD_SNAPSHOT ((uint64_t)1 << 32) /* bounded by the pin budget */

struct block {
    _Atomic uint64_t holds;
    struct backend *backend;
    char *memory;
    /* Counts the bytes of blocks that snapshots hold and the model no longer does. */
    _Atomic int64_t *set_aside_bytes;
};

/* Held by the model; NULL if there is no room. */
struct block *block_create(struct backend *backend, _Atomic int64_t *set_aside_bytes);
/* Only under the store's lock, so that an update that finds no pin can rely on it. */
struct block *block_hold(struct block *block, uint64_t kind);
/* Accepts NULL. */
void block_release(struct block *block, uint64_t kind);

static inline bool block_is_pinned(const struct block *block)
{
    return block->holds != HOLD_MODEL;
}

static inline bool block_is_in_snapshot(const struct block *block)
{
    return block->holds >= HOLD_SNAPSHOT;
}

/* A run of bytes in a block that the reader holds. */
struct slice {
    struct block *block;
    uint32_t offset, bytes;
};

/* Points at the slice itself, or at a copy in *staging, which is allocated when first needed and which the
 * caller frees. */
ps_status slice_view(struct slice slice, void **staging, const void **data, ps_error *err);
