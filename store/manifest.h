/* A checkpoint's manifest: everything in it but the blocks, and the segment that holds each of those. */
#pragma once

#include "store/disk.h"
#include "store/model.h"
#include "store/stored.pb-c.h"

struct manifest {
    struct model_facts facts; /* its catalog is NULL if there is no model */
    struct segment *cells;    /* [row * MAX_PLANES + plane]; no segment means all zeros */
    size_t cell_count;
};

/* The result lives in the arena. */
ps_status manifest_encode(const struct manifest *manifest, struct arena *arena, ProtobufCBinaryData *out,
                          ps_error *err);
/* The manifest is freed by the caller whatever the result. */
ps_status manifest_decode(ProtobufCBinaryData data, struct manifest *manifest, ps_error *err);
void manifest_free(struct manifest *manifest);

Stored__Segment segment_to_message(const struct segment *segment);
struct segment segment_from_message(const Stored__Segment *message);

/* Gives a repeated field `count` messages, and returns their array; NULL if memory ran out. */
#define repeated_messages(arena, parent, field, count)                                              \
    ({                                                                                              \
        size_t length = (count);                                                                    \
        typeof(**(parent)->field) *items = arena_array(arena, length, sizeof *items);               \
        (parent)->field = items ? arena_array(arena, length, sizeof(void *)) : NULL;                \
        (parent)->n_##field = length;                                                               \
        for (size_t at = 0; (parent)->field && at < length; at++) (parent)->field[at] = &items[at]; \
        (parent)->field ? items : NULL;                                                             \
    })
