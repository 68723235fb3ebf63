#include "common/arena.h"

#include <stdlib.h>
#include <string.h>

#include "common/base.h"

#define CHUNK_BYTES (32 * KIB)

struct arena_chunk {
    struct arena_chunk *older;
    size_t bytes;
    char data[];
};

void *arena_take(struct arena *arena, size_t bytes)
{
    if (bytes > arena->allowance || bytes > SIZE_MAX / 2) return NULL;
    arena->allowance -= bytes;
    bytes = round_up(MAX(bytes, 1), 8);
    if (bytes > arena->room) {
        size_t size = MAX(bytes, CHUNK_BYTES);
        struct arena_chunk *chunk = malloc(sizeof *chunk + size);
        if (!chunk) return NULL;
        *chunk = (struct arena_chunk){arena->chunks, size};
        arena->chunks = chunk;
        arena->next = chunk->data;
        arena->room = size;
    }
    void *memory = arena->next;
    arena->next += bytes;
    arena->room -= bytes;
    return memory;
}

void *arena_array(struct arena *arena, size_t count, size_t item_bytes)
{
    size_t bytes;
    void *memory = __builtin_mul_overflow(count, item_bytes, &bytes) ? NULL : arena_take(arena, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void *arena_copy(struct arena *arena, const void *data, size_t bytes)
{
    char *copy = arena_take(arena, bytes + 1);
    if (!copy) return NULL;
    if (bytes) memcpy(copy, data, bytes);
    copy[bytes] = '\0';
    return copy;
}

static void *allocate_for_protobuf(void *arena, size_t bytes)
{
    return arena_take(arena, bytes);
}

static void free_for_protobuf(void *arena, void *memory)
{
    (void)arena, (void)memory;
}

void *arena_unpack(struct arena *arena, const ProtobufCMessageDescriptor *type, const void *data,
                   size_t bytes)
{
    ProtobufCAllocator allocator = {allocate_for_protobuf, free_for_protobuf, arena};
    return protobuf_c_message_unpack(type, &allocator, bytes, data);
}

bool arena_pack(struct arena *arena, const void *message, ProtobufCBinaryData *out)
{
    out->data = arena_take(arena, protobuf_c_message_get_packed_size(message));
    if (out->data) out->len = protobuf_c_message_pack(message, out->data);
    return out->data != NULL;
}

void arena_reset(struct arena *arena, size_t allowance)
{
    struct arena_chunk *chunk = arena->chunks;
    while (chunk && (chunk->older || chunk->bytes > CHUNK_BYTES)) {
        struct arena_chunk *older = chunk->older;
        free(chunk);
        chunk = older;
    }
    *arena = (struct arena){chunk, chunk ? chunk->data : NULL, chunk ? chunk->bytes : 0, allowance};
}

void arena_free(struct arena *arena)
{
    arena_reset(arena, 0);
    free(arena->chunks);
    *arena = (struct arena){0};
}
