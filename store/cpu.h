/* The CPU back end: a pool of huge-page memory, and SIMD loops on several threads. */
#pragma once

#include "store/backend.h"
#include "store/workers.h"

/* An update of `parallel_elements` or more uses `workers`, which must outlive the back end; 0 is never. */
ps_status cpu_backend_open(struct workers *workers, uint64_t parallel_elements, struct backend **out,
                           ps_error *err);
