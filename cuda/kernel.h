/* The kernel that applies a table of updates, whatever their rules and lengths. */
#pragma once

#include <cuda_runtime.h>

#include "common/optim/rules.h"

/* `table` and all that it points to are in device memory; no update has over `longest` elements. */
cudaError_t launch_updates(const struct update *table, size_t count, uint32_t longest, cudaStream_t stream);
