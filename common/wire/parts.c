#include "common/wire/parts.h"

#include <string.h>

#include "common/base.h"
#include "common/optim/loops.h"

size_t cursor_gather(const struct cursor *cursor, struct iovec *out, size_t room)
{
    size_t count = MIN(room, (size_t)(cursor->end - cursor->part));
    for (size_t i = 0; i < count; i++) {
        size_t offset = i ? 0 : cursor->offset;
        out[i] = (struct iovec){(char *)cursor->part[i].data + offset, cursor->part[i].bytes - offset};
    }
    return count;
}

static inline size_t advance(struct cursor *cursor, const char *from, char *to, size_t bytes)
{
    size_t done = 0;
    while (!cursor_is_done(cursor)) {
        const struct part *part = cursor->part;
        size_t run = MIN(bytes - done, part->bytes - cursor->offset);
        if (part->narrowed_to) {
            float *floats = (float *)part->data + cursor->offset / 2;
            run -= run % 2;
            if (from) loops_best()->widen(floats, from + done, part->narrowed_to, run / 2);
            if (to) loops_best()->narrow(to + done, floats, part->narrowed_to, run / 2);
        } else {
            if (from) memcpy((char *)part->data + cursor->offset, from + done, run);
            if (to) memcpy(to + done, (char *)part->data + cursor->offset, run);
        }
        done += run;
        cursor->offset += run;
        if (cursor->offset < part->bytes) break;
        cursor->part++;
        cursor->offset = 0;
    }
    return done;
}

size_t cursor_skip(struct cursor *cursor, size_t bytes)
{
    return advance(cursor, NULL, NULL, bytes);
}

size_t cursor_fill(struct cursor *cursor, const void *from, size_t bytes)
{
    return advance(cursor, from, NULL, bytes);
}

size_t cursor_drain(struct cursor *cursor, void *to, size_t bytes)
{
    return advance(cursor, NULL, to, bytes);
}
