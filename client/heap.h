/* The memory behind ps_allocate: one sparse shared file, mapped once, so that an address gives an offset. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/array.h"
#include "common/error.h"

struct extent {
    size_t offset, bytes;
};

struct heap {
    pthread_mutex_t lock;
    _Atomic(char *) start; /* NULL until the first allocation */
    size_t bytes;
    atomic_int fd;                /* -1 if its memory is not shared, or no longer */
    ARRAY(struct extent) extents; /* in use, by offset */
};

void heap_init(struct heap *heap);
void heap_close(struct heap *heap);
/* Zeroed, and aligned to a page. */
ps_status heap_allocate(struct heap *heap, size_t bytes, void **out, ps_error *err);
/* False if it is not something that heap_allocate gave. */
bool heap_release(struct heap *heap, void *memory);

/* Whether all of the range is in shared memory, and where. */
bool heap_locate(const struct heap *heap, const void *memory, size_t bytes, uint64_t *offset);
/* Keeps every address and value, and cuts them off from whoever else has the file, for good. */
void heap_make_private(struct heap *heap);
