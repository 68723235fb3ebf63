#include "tests/gpu/double/work.h"

#include <stdlib.h>
#include <string.h>

#include "tests/gpu/double/memory.h"
#include "tests/gpu/double/state.h"

dim3 blockIdx, threadIdx;

static void *reach(int owner, const void *address, size_t bytes)
{
    void *contents = memory_contents(owner, address, bytes);
    if (!contents)
        misuse(cudaErrorInvalidValue, "the %zu bytes at %p are not in %s memory", bytes, address,
               owner == PINNED_HOST ? "pinned" : "this device's");
    return contents;
}

static bool reach_copy(const struct work *work, int device, char **to, const char **from)
{
    cudaMemcpyKind direction = work->copy.direction;
    size_t bytes = work->copy.bytes;
    *to = reach(direction == cudaMemcpyDeviceToHost ? PINNED_HOST : device, work->copy.to, bytes);
    *from = reach(direction == cudaMemcpyHostToDevice ? PINNED_HOST : device, work->copy.from, bytes);
    if (!*to || !*from) return false;
    if ((uintptr_t)*to - (uintptr_t)*from >= bytes && (uintptr_t)*from - (uintptr_t)*to >= bytes) return true;
    misuse(cudaErrorInvalidValue, "the two ends of a copy overlap");
    return false;
}

static cudaError_t check_shape(dim3 grid, dim3 threads)
{
    if (grid.x && grid.x <= INT32_MAX && grid.y && grid.y <= UINT16_MAX && threads.x && threads.x <= 1024 &&
        grid.z == 1 && threads.y == 1 && threads.z == 1)
        return cudaSuccess;
    return misuse(cudaErrorInvalidConfiguration, "cannot launch %u x %u x %u blocks of %u x %u x %u threads",
                  grid.x, grid.y, grid.z, threads.x, threads.y, threads.z);
}

cudaError_t work_check(const struct work *work, int device)
{
    if (work->kind == WORK_LAUNCH) return check_shape(work->launch.grid, work->launch.threads);
    char *to;
    const char *from;
    bool valid = work->kind == WORK_COPY ? reach_copy(work, device, &to, &from)
                                         : reach(device, work->fill.to, work->fill.bytes) != NULL;
    return valid ? cudaSuccess : cudaErrorInvalidValue;
}

static float *reach_floats(int device, const float *address, size_t count)
{
    if ((uintptr_t)address % sizeof(float) == 0) return reach(device, address, count * sizeof(float));
    misuse(cudaErrorInvalidValue, "%p is not aligned for a float", (const void *)address);
    return NULL;
}

/* Swaps device addresses for their contents. Planes that the rule lacks become NULL. */
static bool reach_update(int device, const struct update *given, struct update *reached)
{
#define KERNEL_PLANES(name, slots) 1 + (slots),
    static const unsigned planes[] = {KERNELS(KERNEL_PLANES)};
    uint32_t kernel = given->coefficients.kernel, count = given->count;
    if (kernel >= KERNEL_COUNT) {
        misuse(cudaErrorInvalidValue, "a table names kernel %u", kernel);
        return false;
    }
    *reached = (struct update){.coefficients = given->coefficients, .count = count};
    if (!count) return true;
    reached->gradient = reach_floats(device, given->gradient, count);
    for (unsigned plane = 0; plane < planes[kernel]; plane++) {
        reached->from[plane] = reach_floats(device, given->from[plane], count);
        reached->to[plane] = reach_floats(device, given->to[plane], count);
        if (!reached->from[plane] || !reached->to[plane]) return false;
    }
    return reached->gradient != NULL;
}

static void run_grid(const struct work *work, const struct update *table)
{
    for (blockIdx.x = 0; blockIdx.x < work->launch.grid.x; blockIdx.x++)
        for (blockIdx.y = 0; blockIdx.y < work->launch.grid.y; blockIdx.y++)
            for (threadIdx.x = 0; threadIdx.x < work->launch.threads.x; threadIdx.x++)
                work->launch.kernel(table);
}

static void spoil_last_weight(const struct update *update)
{
    if (!update->to[0]) return; /* It is empty. */
    uint32_t bits;
    memcpy(&bits, &update->to[0][update->count - 1], sizeof bits);
    bits ^= 1;
    memcpy(&update->to[0][update->count - 1], &bits, sizeof bits);
}

static cudaError_t run_launch(const struct work *work, int device)
{
    if (work->launch.number == double_state.settings.fail_launch) return cudaErrorLaunchFailure;
    size_t count = work->launch.grid.x;
    const struct update *given = reach(device, work->launch.table, count * sizeof *given);
    if (!given) return cudaErrorIllegalAddress;
    struct update *table = allocate_or_abort(count * sizeof *table);
    bool reached = true;
    for (size_t i = 0; i < count && reached; i++) reached = reach_update(device, &given[i], &table[i]);
    if (reached) run_grid(work, table);
    if (reached && work->launch.number == double_state.settings.wrong_launch)
        spoil_last_weight(&table[count - 1]);
    free(table);
    return reached ? cudaSuccess : cudaErrorIllegalAddress;
}

/* Addresses are looked up again: their memory may have been freed since the work was queued. */
cudaError_t work_run(const struct work *work, int device)
{
    if (work->kind == WORK_LAUNCH) return run_launch(work, device);
    char *to;
    const char *from;
    if (work->kind == WORK_COPY) {
        if (!reach_copy(work, device, &to, &from)) return cudaErrorIllegalAddress;
        memcpy(to, from, work->copy.bytes);
    } else {
        to = reach(device, work->fill.to, work->fill.bytes);
        if (!to) return cudaErrorIllegalAddress;
        memset(to, work->fill.value, work->fill.bytes);
    }
    return cudaSuccess;
}
