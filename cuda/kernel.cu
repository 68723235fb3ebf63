#include "cuda/kernel.h"

enum { TILE_THREADS = 256, TILE_ELEMENTS = 16 * TILE_THREADS };

#define UPDATE_CASE(name, slots)                                                                \
    case KERNEL_##name:                                                                         \
        for (uint32_t i = first; i < end; i += TILE_THREADS) UPDATE_ELEMENT(name, slots, u, i); \
        break;

/* Block (x, y) takes tile y of update x, so its threads all follow the same rule. */
static __global__ void apply_updates(const struct update *table)
{
    uint32_t tile = blockIdx.y * TILE_ELEMENTS, first = tile + threadIdx.x, count = table[blockIdx.x].count;
    if (first >= count) return;
    uint32_t end = count - tile > TILE_ELEMENTS ? tile + TILE_ELEMENTS : count;
    const struct update u = table[blockIdx.x];
    switch (u.coefficients.kernel) {
        KERNELS(UPDATE_CASE)
    }
}

cudaError_t launch_updates(const struct update *table, size_t count, uint32_t longest, cudaStream_t stream)
{
    if (!longest) return cudaSuccess; /* CUDA refuses an empty grid. */
    dim3 grid = {(unsigned)count, (longest + TILE_ELEMENTS - 1) / TILE_ELEMENTS, 1};
    dim3 threads = {TILE_THREADS, 1, 1};
    void *arguments[] = {&table};
    /* Not <<< >>>, which only nvcc can compile. */
    return cudaLaunchKernel((const void *)apply_updates, grid, threads, arguments, 0, stream);
}
