/* What the machine allows at best: bare loops with no protocol, locks or checks, one thread a side. Each
 * gives the median of its runs in seconds, or 0 if it could not run. */
#pragma once

#include <stddef.h>

enum ceiling {
    CEILING_TCP,           /* the whole gradient arrives; then SGD, and the weights go back */
    CEILING_TCP_PIPELINED, /* the same in pieces, both ways at once */
    CEILING_SHM,           /* pieces through a shared ring, answered in place */
    CEILING_COPY,          /* memcpy */
};

/* Runs steps of `bytes` for about `seconds`. */
double ceiling_measure(enum ceiling ceiling, size_t bytes, double seconds);
/* Writes a new file of `bytes` in the folder, and syncs it: the best of three. */
double ceiling_write(const char *folder, size_t bytes);
