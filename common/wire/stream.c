#include "common/wire/stream.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A peer that trickles counts as stalled until it has moved this much. */
#define FAIR_AMOUNT_BYTES (256 * KIB)
/* From this size on, copying through a buffer costs more than a system call saves. */
#define DIRECT_BYTES (16 * KIB)

ps_status stream_open(struct stream *stream, struct transport transport,
                      int64_t (*patience_ns)(struct stream *), ps_error *err)
{
    *stream = (struct stream){.transport = transport, .patience_ns = patience_ns};
    stream->in = aligned_alloc(64, 2 * (size_t)STREAM_BUFFER_BYTES);
    if (stream->in) {
        stream->out = stream->in + STREAM_BUFFER_BYTES;
        return PS_OK;
    }
    transport_close(&stream->transport);
    return ps_fail_memory(err, "a connection's buffers");
}

void stream_close(struct stream *stream)
{
    transport_close(&stream->transport);
    free(stream->in);
    stream->in = stream->out = NULL;
}

static ps_status sleep_patiently(struct stream *stream, short events, ps_error *err)
{
    int64_t patience = stream->patience_ns(stream), start = now_ns();
    if (patience <= 0)
        return ps_fail(err, PS_TIMEOUT, "it stalled for %.1f s", to_seconds(stream->stalled_ns));
    stream->transport.type->sleep(&stream->transport, events, -1, patience);
    stream->stalled_ns += now_ns() - start;
    return PS_OK;
}

/* Sends (POLLOUT) or receives (POLLIN) at least one byte. */
static ps_status move(struct stream *stream, short events, const struct iovec *parts, size_t count,
                      size_t *moved, ps_error *err)
{
    struct transport *transport = &stream->transport;
    struct lull lull = {0};
    ps_status status = stream->broken ? ps_fail(err, PS_UNAVAILABLE, "the connection broke") : PS_OK;
    while (!status) {
        ssize_t bytes =
            (events == POLLIN ? transport->type->receive : transport->type->send)(transport, parts, count);
        if (bytes > 0) {
            transport_end_lull(transport, &lull);
            *moved = (size_t)bytes;
            stream->moved_since_stall += *moved;
            if (stream->moved_since_stall >= FAIR_AMOUNT_BYTES)
                stream->moved_since_stall = stream->stalled_ns = 0;
            return PS_OK;
        }
        if (bytes < 0)
            status = ps_fail(err, PS_UNAVAILABLE, "%s", strerror(errno));
        else if (!transport_spin(transport, &lull))
            status = sleep_patiently(stream, events, err);
    }
    stream->broken = true;
    return status;
}

bool stream_send_ahead(struct stream *stream, const void *data, size_t bytes)
{
    assert(!stream->part_count);
    ssize_t sent = stream->transport.type->send(&stream->transport, &(struct iovec){(void *)data, bytes}, 1);
    if (sent > 0) stream->sent_ahead += (size_t)sent;
    return sent == (ssize_t)bytes;
}

bool stream_pass_over(struct stream *stream, size_t bytes)
{
    if (!stream->sent_ahead || stream_flush(stream, NULL) || stream->sent_ahead < bytes) return false;
    stream->sent_ahead -= bytes;
    return true;
}

ps_status stream_flush(struct stream *stream, ps_error *err)
{
    struct cursor unsent = {stream->parts, stream->parts + stream->part_count, 0};
    stream->part_count = stream->out_end = 0;
    if (stream->sent_ahead) stream->sent_ahead -= cursor_skip(&unsent, stream->sent_ahead);
    while (!cursor_is_done(&unsent)) {
        struct iovec parts[STREAM_PARTS];
        size_t sent;
        ps_status status =
            move(stream, POLLOUT, parts, cursor_gather(&unsent, parts, STREAM_PARTS), &sent, err);
        if (status) return status;
        cursor_skip(&unsent, sent);
    }
    return PS_OK;
}

static ps_status receive(struct stream *stream, void *data, size_t at_most, size_t *got, ps_error *err)
{
    ps_status status = stream_flush(stream, err);
    return status ? status : move(stream, POLLIN, &(struct iovec){data, at_most}, 1, got, err);
}

static void move_unread_to_front(struct stream *stream)
{
    memmove(stream->in, stream->in + stream->in_start, stream->in_end - stream->in_start);
    stream->in_end -= stream->in_start;
    stream->in_start = 0;
}

ps_status stream_peek(struct stream *stream, size_t bytes, const void **data, ps_error *err)
{
    assert(bytes <= STREAM_BUFFER_BYTES);
    /* A direct read that the peer cut at an odd byte leaves what follows misaligned. */
    if (stream->in_start % FRAME_ALIGNMENT || stream->in_end - stream->in_start < bytes)
        move_unread_to_front(stream);
    while (stream->in_end - stream->in_start < bytes) {
        size_t got, room = STREAM_BUFFER_BYTES - stream->in_end;
        ps_status status = receive(stream, stream->in + stream->in_end, room, &got, err);
        if (status) return status;
        stream->in_end += got;
    }
    *data = stream->in + stream->in_start;
    return PS_OK;
}

ps_status stream_take(struct stream *stream, size_t bytes, const void **data, ps_error *err)
{
    ps_status status = stream_peek(stream, bytes, data, err);
    if (!status) stream->in_start += bytes;
    return status;
}

ps_status stream_read(struct stream *stream, void *data, uint64_t bytes, ps_error *err)
{
    ps_status status = PS_OK;
    for (uint64_t at = 0; at < bytes && !status;) {
        size_t got = MIN(stream->in_end - stream->in_start, bytes - at);
        const void *ignored;
        if (got) {
            if (data) memcpy((char *)data + at, stream->in + stream->in_start, got);
            stream->in_start += got;
        } else if (data && bytes - at >= DIRECT_BYTES) {
            status = receive(stream, (char *)data + at, bytes - at, &got, err);
        } else {
            status = stream_peek(stream, 1, &ignored, err);
        }
        at += got;
    }
    return status;
}

ps_status stream_read_frame(struct stream *stream, uint64_t control_limit, struct arena *arena,
                            struct frame *frame, const void **control, ps_error *err)
{
    /* The magic first: a few bytes of something else must not be left waiting for a whole header. */
    const void *header;
    *frame = (struct frame){0};
    ps_status status = stream_peek(stream, sizeof frame->magic, &header, err);
    if (!status) memcpy(&frame->magic, header, sizeof frame->magic);
    if (!status && frame->magic == FRAME_MAGIC) {
        status = stream_take(stream, sizeof *frame, &header, err);
        if (!status) memcpy(frame, header, sizeof *frame);
    }
    if (!status) status = frame_check(frame, control_limit, err);
    if (status) return status;

    arena_reset(arena, frame_allowance(frame));
    size_t bytes = frame_padded(frame->control_bytes);
    if (bytes <= STREAM_BUFFER_BYTES) return stream_take(stream, bytes, control, err);
    void *copy = arena_take(arena, bytes);
    *control = copy;
    return copy ? stream_read(stream, copy, bytes, err) : ps_fail_memory(err, "a control message");
}

ps_status stream_make_room(struct stream *stream, size_t bytes, ps_error *err)
{
    bool fits = stream->part_count < STREAM_PARTS && stream->out_end + bytes <= STREAM_BUFFER_BYTES;
    return fits ? PS_OK : stream_flush(stream, err);
}

static void add_part(struct stream *stream, const void *data, size_t bytes)
{
    struct part *last = stream->part_count ? &stream->parts[stream->part_count - 1] : NULL;
    if (last && (char *)last->data + last->bytes == data)
        last->bytes += bytes;
    else if (bytes)
        stream->parts[stream->part_count++] = (struct part){(void *)data, bytes, 0};
}

ps_status stream_reserve(struct stream *stream, size_t bytes, void **room, ps_error *err)
{
    assert(bytes <= STREAM_BUFFER_BYTES);
    ps_status status = stream_make_room(stream, bytes, err);
    if (status) return status;
    *room = stream->out + stream->out_end;
    stream->out_end += bytes;
    add_part(stream, *room, bytes);
    return PS_OK;
}

ps_status stream_write(struct stream *stream, const void *data, size_t bytes, bool *lent, ps_error *err)
{
    void *room;
    ps_status status =
        bytes < DIRECT_BYTES ? stream_reserve(stream, bytes, &room, err) : stream_make_room(stream, 0, err);
    if (status) return status;
    if (bytes < DIRECT_BYTES) {
        memcpy(room, data, bytes);
    } else {
        add_part(stream, data, bytes);
        *lent = true;
    }
    return PS_OK;
}

ps_status stream_write_frame(struct stream *stream, struct frame frame, const void *control, ps_error *err)
{
    size_t bytes = frame_measure(&frame, control);
    void *room;
    if (bytes <= STREAM_BUFFER_BYTES) {
        ps_status status = stream_reserve(stream, bytes, &room, err);
        if (!status) frame_encode(&frame, control, room);
        return status;
    }
    room = malloc(bytes);
    if (!room) return ps_fail_memory(err, "a control message");
    frame_encode(&frame, control, room);
    ps_status status = stream_write(stream, room, bytes, &(bool){false}, err);
    if (!status) status = stream_flush(stream, err);
    free(room);
    return status;
}
