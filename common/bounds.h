/* The limits that client and server both enforce; docs/server.md lists them. */
#pragma once

#include "common/base.h"

enum {
    MAX_NAME_BYTES = 1024,
    MAX_RANK = 32,
    MAX_PARAMETERS = 1000000,
    MAX_TRAINERS = 65536,
    /* How far back a handle's retry record reaches, and so how many requests it may have in flight. */
    RETRY_WINDOW = 256,
};

/* Far above any machine's memory, and low enough that sums of sizes cannot overflow. */
#define MAX_TENSOR_ELEMENTS ((uint64_t)1 << 40)
#define MAX_CONTROL_BYTES (128 * MIB)
