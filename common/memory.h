/* Large allocations, and how many of them this process may afford. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* Zeroed memory on huge pages where the system offers them; NULL on failure. `bytes` is a multiple of
 * the page size. */
void *memory_map(size_t bytes);
void memory_unmap(void *memory, size_t bytes);
/* memcpy, without first reading what it overwrites, and without leaving it in the cache. */
void memory_copy_past_cache(void *to, const void *from, size_t bytes);
/* The machine's memory, or the limit of this process's cgroup if that is less. */
uint64_t memory_limit(void);
