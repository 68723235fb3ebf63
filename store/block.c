#include "store/block.h"

#include <stdlib.h>

struct block *block_create(struct backend *backend, _Atomic int64_t *set_aside_bytes)
{
    struct block *block = malloc(sizeof *block);
    char *memory = block ? backend->allocate(backend) : NULL;
    if (!memory) {
        free(block);
        return NULL;
    }
    *block = (struct block){HOLD_MODEL, backend, memory, set_aside_bytes};
    return block;
}

struct block *block_hold(struct block *block, uint64_t kind)
{
    atomic_fetch_add_explicit(&block->holds, kind, memory_order_relaxed);
    return block;
}

static bool is_set_aside(uint64_t holds)
{
    return holds >= HOLD_SNAPSHOT && !(holds & HOLD_MODEL);
}

void block_release(struct block *block, uint64_t kind)
{
    if (!block) return;
    _Atomic int64_t *set_aside_bytes = block->set_aside_bytes;
    uint64_t before = atomic_fetch_sub(&block->holds, kind), after = before - kind;
    int change = is_set_aside(after) - is_set_aside(before);
    if (change) *set_aside_bytes += change * (int64_t)BLOCK_BYTES;
    if (after) return;
    block->backend->release(block->backend, block->memory);
    free(block);
}

ps_status slice_view(struct slice slice, void **staging, const void **data, ps_error *err)
{
    struct backend *backend = slice.block->backend;
    *data = slice.block->memory + slice.offset;
    if (backend->host_memory) return PS_OK;
    if (!*staging) *staging = malloc(BLOCK_BYTES);
    if (!*staging) return ps_fail_memory(err, "reading from the GPU");
    ps_status status = backend->read(backend, *staging, *data, slice.bytes, err);
    *data = *staging;
    return status;
}
