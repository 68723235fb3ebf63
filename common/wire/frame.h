/* A frame is this header, a protobuf control message, then raw tensors; see docs/protocol.md. */
#pragma once

#include "common/arena.h"
#include "common/base.h"
#include "common/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames, stores and model files are little-endian");

enum {
    PROTOCOL_VERSION = 1,
    DEFAULT_PORT = 20134,
    /* "PS \n": the space and line end make an HTTP server that was dialled by mistake answer at once. */
    FRAME_MAGIC = 0x0a205350,
    /* The control message and each tensor are padded to a multiple of this. */
    FRAME_ALIGNMENT = 8,
    MAX_HANDSHAKE_BYTES = 1024,
};

enum frame_kind {
    FRAME_REPLY = 1,
    FRAME_ERROR,
    FRAME_PROGRESS,
    FRAME_HELLO = 16,
    FRAME_LOGIN,
    FRAME_PING,
    FRAME_DECLARE,
    FRAME_EXCHANGE,
    FRAME_CHECKPOINT,
    FRAME_FETCH_MODEL,
    FRAME_FETCH_BLOB,
};

enum frame_flag {
    FLAG_RESENT = 1,  /* an earlier connection may have delivered this push */
    FLAG_APPLIED = 2, /* this push was acknowledged: only its pull is wanted again */
    FLAG_SHARED = 4,  /* the payload begins with each tensor's place in shared memory, or NOT_SHARED */
    KNOWN_FLAGS = FLAG_RESENT | FLAG_APPLIED | FLAG_SHARED,
};

/* Older than any, so a push that carries it is refused and its sender is told the current one. */
#define NO_EPOCH 0
#define NOT_SHARED UINT64_MAX

struct frame {
    uint32_t magic;
    uint16_t kind, flags;
    uint64_t sequence; /* a reply has its request's */
    uint64_t epoch;
    uint64_t control_bytes; /* without padding */
    uint64_t payload_bytes; /* with it */
};

extern const uint8_t frame_padding[FRAME_ALIGNMENT];

static inline uint64_t frame_padded(uint64_t bytes)
{
    return round_up(bytes, FRAME_ALIGNMENT);
}

/* Fills in the magic and control_bytes, and returns the size of the header and padded control message.
 * `control` may be NULL. */
size_t frame_measure(struct frame *frame, const void *control);
/* Writes that many bytes. */
void frame_encode(const struct frame *frame, const void *control, uint8_t *out);
ps_status frame_check(const struct frame *frame, uint64_t control_limit, ps_error *err);
/* How much memory decoding and acting on the frame's control message may take. */
size_t frame_allowance(const struct frame *frame);
/* Sets *message, a pointer to the type that `type` describes. */
ps_status frame_decode(const struct frame *frame, const void *control, const ProtobufCMessageDescriptor *type,
                       struct arena *arena, void *message, ps_error *err);
/* Turns a FRAME_ERROR into *err, and returns its status. */
ps_status frame_decode_error(const struct frame *frame, const void *control, struct arena *arena,
                             ps_error *err);
