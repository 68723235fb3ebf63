/* Lists of memory that are sent or filled as one run of bytes. */
#pragma once

#include <sys/uio.h>

#include "pserver.h"

struct part {
    void *data;
    size_t bytes; /* on the wire; never 0 */
    /* Unless it is PS_FLOAT32, `data` holds floats that travel as this 16-bit type. */
    ps_dtype narrowed_to;
};

/* A position in a list of parts, which it does not change. */
struct cursor {
    const struct part *part, *end;
    size_t offset;
};

static inline bool cursor_is_done(const struct cursor *cursor)
{
    return cursor->part == cursor->end;
}

/* Describes up to `room` of the remaining parts, none of them narrowed, and returns how many. */
size_t cursor_gather(const struct cursor *cursor, struct iovec *out, size_t room);
/* Each of these moves on by up to `bytes`, in whole narrowed elements, and returns by how many. */
size_t cursor_skip(struct cursor *cursor, size_t bytes);
size_t cursor_fill(struct cursor *cursor, const void *from, size_t bytes);
size_t cursor_drain(struct cursor *cursor, void *to, size_t bytes);
