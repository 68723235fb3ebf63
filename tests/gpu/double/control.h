/* A test double of the CUDA runtime, and what tests can set and see in it.
 *
 * It takes the worst case that CUDA allows: the host faults on a device address, fresh memory holds NaNs,
 * and a stream does nothing until it is waited for, and then only as much as was waited for. It also
 * refuses what CUDA would let by slowly or by luck: a transfer with pageable memory, another device's
 * memory, stream or event, and freeing memory that queued work uses. */
#pragma once

#include <stdint.h>

enum { DOUBLE_MAX_DEVICES = 8 };

/* X(field, environment variable, default). Calls and launches count from 1, so 0 is never. */
#define DOUBLE_SETTINGS(X)                                                                               \
    X(devices, "CUDA_DOUBLE_DEVICES", 1)                                                                 \
    X(driver, "CUDA_DOUBLE_DRIVER", 13000)         /* its CUDA version; 0 is no driver */                \
    X(memory_mib, "CUDA_DOUBLE_MEMORY_MIB", 4096)  /* of each device */                                  \
    X(wrong_launch, "CUDA_DOUBLE_WRONG_LAUNCH", 0) /* gets the last bit of one result wrong */           \
    X(fail_launch, "CUDA_DOUBLE_FAIL_LAUNCH", 0)   /* is accepted, then ruins the device when it runs */ \
    X(fail_call, "CUDA_DOUBLE_FAIL_CALL", 0)       /* fails alone; calls that free things do not count */

struct double_settings {
#define DOUBLE_FIELD(field, variable, fallback) uint64_t field;
    DOUBLE_SETTINGS(DOUBLE_FIELD)
#undef DOUBLE_FIELD
};

struct double_counts {
    uint64_t calls, launches;
    uint64_t misuses; /* Each is also described on stderr. */
    uint64_t live;    /* allocations, streams and events */
};

/* From the environment. The double starts with these. */
struct double_settings double_defaults(void);
/* Mends the devices and zeroes the counts, except `live`. No other thread may be using the double. */
void double_reset(struct double_settings settings);
struct double_counts double_counts(void);
