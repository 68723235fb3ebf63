/* What the double's devices do when a stream's turn comes. The caller holds the double's lock. */
#pragma once

#include "common/optim/rules.h"
#include "tests/gpu/double/cuda_runtime.h"

struct work {
    enum { WORK_COPY, WORK_FILL, WORK_LAUNCH } kind;
    union {
        struct {
            void *to;
            const void *from;
            size_t bytes;
            cudaMemcpyKind direction;
        } copy;
        struct {
            void *to;
            int value;
            size_t bytes;
        } fill;
        struct {
            void (*kernel)(const struct update *table);
            const struct update *table;
            dim3 grid, threads;
            uint64_t number; /* among the launches */
        } launch;
    };
};

/* What can be told before the work runs. */
cudaError_t work_check(const struct work *work, int device);
cudaError_t work_run(const struct work *work, int device);
