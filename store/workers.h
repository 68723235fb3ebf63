/* A pool of threads that share the items of one job with its caller. */
#pragma once

#include "common/error.h"

struct workers;

/* `threads` counts the caller, so 1 starts none. */
ps_status workers_start(unsigned threads, struct workers **out, ps_error *err);
void workers_stop(struct workers *workers);
unsigned workers_threads(const struct workers *workers);
/* Calls work(context, i) for each i below `count`, and returns when all have. */
void workers_run(struct workers *workers, size_t count, void (*work)(void *context, size_t item),
                 void *context);
/* As above if `size` reaches a `threshold` that is not 0; otherwise on the caller's thread alone. */
void workers_run_if_large(struct workers *workers, uint64_t threshold, uint64_t size, size_t count,
                          void (*work)(void *context, size_t item), void *context);
