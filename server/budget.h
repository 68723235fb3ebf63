/* The memory of requests in flight: a large request reserves its size before it is read, in order of
 * arrival, and gets a buffer whose pages are already there. */
#pragma once

#include <stdatomic.h>

#include "common/array.h"
#include "common/waiter.h"

struct buffer {
    void *memory;
    size_t bytes;
};

struct budget {
    uint64_t limit;
    atomic_uint waiting; /* while it is nonzero, a holder that stalls should give way */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t reserved, idle_bytes;
    /* A request larger than the limit is not counted against it, and runs with no other of its kind, so
     * that it does not hold up ordinary ones. */
    bool oversize_running;
    ARRAY(const void *) queue, oversize_queue;
    ARRAY(struct buffer) idle;
};

struct reservation {
    uint64_t bytes; /* 0 if it holds nothing */
    struct buffer buffer;
};

void budget_init(struct budget *budget, uint64_t limit);
/* Reserves `buffer_bytes` for a buffer and `pinned_bytes` for the reply. */
ps_status budget_reserve(struct budget *budget, uint64_t buffer_bytes, uint64_t pinned_bytes,
                         struct waiter *waiter, struct reservation *reservation, ps_error *err);
/* Accepts one that holds nothing, and leaves it so. */
void budget_release(struct budget *budget, struct reservation *reservation);
uint64_t budget_reserved(struct budget *budget);
/* Gives the idle buffers back to the system. */
void budget_trim(struct budget *budget);
void budget_free(struct budget *budget);
