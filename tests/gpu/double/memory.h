/* The double's memory. A device address points at pages that nobody may touch; its contents lie elsewhere. */
#pragma once

#include <stddef.h>

enum { PINNED_HOST = -1 };

/* Where the contents of a range are. NULL unless it lies within one allocation of `owner`, which is a
 * device or PINNED_HOST. The caller holds the double's lock. */
void *memory_contents(int owner, const void *address, size_t bytes);
