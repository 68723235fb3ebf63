#include "common/wire/frame.h"

#include <inttypes.h>
#include <string.h>

#include "common/wire/wire.pb-c.h"

const uint8_t frame_padding[FRAME_ALIGNMENT];

size_t frame_measure(struct frame *frame, const void *control)
{
    frame->magic = FRAME_MAGIC;
    frame->control_bytes = control ? protobuf_c_message_get_packed_size(control) : 0;
    return sizeof *frame + frame_padded(frame->control_bytes);
}

void frame_encode(const struct frame *frame, const void *control, uint8_t *out)
{
    memset(out + sizeof *frame + frame_padded(frame->control_bytes) - FRAME_ALIGNMENT, 0, FRAME_ALIGNMENT);
    memcpy(out, frame, sizeof *frame);
    if (control) protobuf_c_message_pack(control, out + sizeof *frame);
}

ps_status frame_check(const struct frame *frame, uint64_t control_limit, ps_error *err)
{
    if (frame->magic != FRAME_MAGIC)
        return ps_fail(err, PS_PROTOCOL, "got bytes that begin with %08x, expected a pserver frame (%08x)",
                       __builtin_bswap32(frame->magic), __builtin_bswap32(FRAME_MAGIC));
    if (frame->flags & ~KNOWN_FLAGS)
        return ps_fail(err, PS_PROTOCOL, "a frame has flags %#x, expected only %#x", frame->flags,
                       KNOWN_FLAGS);
    if (frame->control_bytes > control_limit)
        return ps_fail(err, PS_TOO_LARGE,
                       "a control message has %" PRIu64 " bytes, expected at most %" PRIu64,
                       frame->control_bytes, control_limit);
    if (frame->payload_bytes % FRAME_ALIGNMENT)
        return ps_fail(err, PS_PROTOCOL, "a payload has %" PRIu64 " bytes, expected a multiple of %d",
                       frame->payload_bytes, FRAME_ALIGNMENT);
    return PS_OK;
}

size_t frame_allowance(const struct frame *frame)
{
    return MIN(64 * KIB + 64 * frame->control_bytes, GIB);
}

ps_status frame_decode(const struct frame *frame, const void *control, const ProtobufCMessageDescriptor *type,
                       struct arena *arena, void *message, ps_error *err)
{
    void *decoded = arena_unpack(arena, type, control, frame->control_bytes);
    memcpy(message, &decoded, sizeof decoded);
    if (decoded) return PS_OK;
    return ps_fail(err, PS_PROTOCOL, "got %" PRIu64 " bytes of control data, expected a valid %s message",
                   frame->control_bytes, type->short_name);
}

ps_status frame_decode_error(const struct frame *frame, const void *control, struct arena *arena,
                             ps_error *err)
{
    Wire__Error *error;
    ps_status status = frame_decode(frame, control, &wire__error__descriptor, arena, &error, err);
    if (status) return status;
    status = error->status ? (ps_status)error->status : PS_PROTOCOL;
    return ps_fail(err, status, "%s", error->text);
}
