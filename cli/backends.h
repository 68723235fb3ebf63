/* Choosing the back ends that --use_gpu asks for. */
#pragma once

#include "store/backend.h"
#include "store/workers.h"

enum use_gpu { USE_GPU_FALSE, USE_GPU_TRUE, USE_GPU_AUTO };

struct backend_options {
    enum use_gpu use_gpu;
    int gpu_id;
    uint64_t parallel_elements;
};

/* A card is taken only if it passes the self-test. When USE_GPU_AUTO goes without one, the result is
 * PS_OK and *no_gpu says why; otherwise no_gpu->code is PS_OK. Logs nothing. */
ps_status backends_open(const struct backend_options *options, struct workers *workers, struct backends *out,
                        ps_error *no_gpu, ps_error *err);
/* Accepts a zeroed struct. */
void backends_close(struct backends *backends);
