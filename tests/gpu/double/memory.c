#include "tests/gpu/double/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base.h"
#include "tests/gpu/double/state.h"

struct allocation {
    struct allocation *next;
    int owner;
    char *address, *contents;
    size_t bytes;
};

static struct allocation *allocations;

void *memory_contents(int owner, const void *address, size_t bytes)
{
    for (const struct allocation *a = allocations; a; a = a->next) {
        uintptr_t at = (uintptr_t)address - (uintptr_t)a->address;
        if (a->owner == owner && at < a->bytes && bytes <= a->bytes - at) return a->contents + at;
    }
    return NULL;
}

static size_t room_on_device(void)
{
    size_t room = double_state.settings.memory_mib * MIB;
    for (const struct allocation *a = allocations; a; a = a->next)
        if (a->owner == current_device) room -= a->bytes;
    return room;
}

static void *add_allocation(int owner, size_t bytes)
{
    char *contents = allocate_or_abort(bytes), *address = contents;
    memset(contents, 0xff, bytes);
    /* A byte more, so that no allocation begins where another ends. */
    if (owner != PINNED_HOST) address = mmap(NULL, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) abort();
    struct allocation *allocation = allocate_or_abort(sizeof *allocation);
    *allocation = (struct allocation){allocations, owner, address, contents, bytes};
    allocations = allocation;
    double_state.counts.live++;
    return address;
}

static cudaError_t remove_allocation(int owner, void *address)
{
    if (!address) return cudaSuccess;
    for (struct allocation **link = &allocations; *link; link = &(*link)->next) {
        struct allocation *allocation = *link;
        if (allocation->owner != owner || allocation->address != address) continue;
        if (owner != PINNED_HOST) munmap(address, allocation->bytes + 1);
        *link = allocation->next;
        free(allocation->contents);
        free(allocation);
        double_state.counts.live--;
        return cudaSuccess;
    }
    return misuse(cudaErrorInvalidValue, "%p was not allocated the way that it is freed", address);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result) {
        *free_bytes = room_on_device();
        *total_bytes = double_state.settings.memory_mib * MIB;
    }
    return api_call_end(result);
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result && bytes > room_on_device()) result = cudaErrorMemoryAllocation;
    if (!result) *memory = add_allocation(current_device, bytes);
    return api_call_end(result);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result) *memory = add_allocation(PINNED_HOST, bytes);
    return api_call_end(result);
}

cudaError_t cudaFree(void *memory)
{
    api_call_begin(CALL_THAT_FREES);
    return api_call_end(remove_allocation(current_device, memory));
}

cudaError_t cudaFreeHost(void *memory)
{
    api_call_begin(CALL_THAT_FREES);
    return api_call_end(remove_allocation(PINNED_HOST, memory));
}
