/* Memory that is freed all at once, with a limit, since a peer's message decides how much is asked for. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>

struct arena {
    struct arena_chunk *chunks;
    char *next;
    size_t room;      /* at `next` */
    size_t allowance; /* what it may still hand out */
};

#define ARENA_UNLIMITED ((struct arena){.allowance = SIZE_MAX})

/* Aligned to 8 bytes; NULL past the allowance or when memory runs out. */
void *arena_take(struct arena *arena, size_t bytes);
/* As above, and zeroed. */
void *arena_array(struct arena *arena, size_t count, size_t item_bytes);
/* A copy followed by a zero byte. */
void *arena_copy(struct arena *arena, const void *data, size_t bytes);
/* A protobuf message that lives in the arena; NULL if it is malformed or too large. */
void *arena_unpack(struct arena *arena, const ProtobufCMessageDescriptor *type, const void *data,
                   size_t bytes);
/* The reverse; false if memory ran out. */
bool arena_pack(struct arena *arena, const void *message, ProtobufCBinaryData *out);
/* Frees everything, but keeps a small chunk so that small uses call no malloc. */
void arena_reset(struct arena *arena, size_t allowance);
void arena_free(struct arena *arena);
