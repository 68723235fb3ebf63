/* What the parts of the double share. One lock guards all of it, and the devices' memory too. */
#pragma once

#include "common/error.h"
#include "tests/gpu/double/control.h"
#include "tests/gpu/double/cuda_runtime.h"

struct state {
    struct double_settings settings;
    struct double_counts counts;
    cudaError_t ruin[DOUBLE_MAX_DEVICES]; /* Once a kernel has failed, so does every call on its device. */
};

extern struct state double_state;
extern _Thread_local int current_device;

enum call { CALL_ON_DRIVER, CALL_ON_DEVICE, CALL_THAT_FREES };

/* Takes the lock, and returns the error that the call must fail with, if any. */
cudaError_t api_call_begin(enum call call);
/* Drops the lock, and returns `result`. */
cudaError_t api_call_end(cudaError_t result);
/* Reports a bug in the caller, and returns `result`. */
cudaError_t misuse(cudaError_t result, const char *format, ...) PRINTF_LIKE(2);
/* Zeroed. The double has no use for going on without memory. */
void *allocate_or_abort(size_t bytes);
