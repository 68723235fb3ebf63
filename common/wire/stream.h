/* Buffered, blocking reads and writes on a transport. Failure is PS_UNAVAILABLE if the connection broke
 * and PS_TIMEOUT if patience ran out; either way the stream is broken from then on. */
#pragma once

#include "common/wire/frame.h"
#include "common/wire/parts.h"
#include "common/wire/transport.h"

enum { STREAM_BUFFER_BYTES = 256 << 10, STREAM_PARTS = 64 };

struct stream {
    struct transport transport;
    /* Asked before each sleep how long that may last; 0 or less gives up. */
    int64_t (*patience_ns)(struct stream *stream);
    /* The time slept since the peer last moved a fair amount of data. Its owner may zero it. */
    int64_t stalled_ns;
    uint64_t moved_since_stall;
    bool broken;

    uint8_t *in, *out; /* STREAM_BUFFER_BYTES each */
    size_t in_start, in_end, out_end;
    struct part parts[STREAM_PARTS];
    size_t part_count;
    uint64_t sent_ahead; /* of the bytes that will be written next */
};

/* Takes the transport, also on failure. */
ps_status stream_open(struct stream *stream, struct transport transport,
                      int64_t (*patience_ns)(struct stream *), ps_error *err);
void stream_close(struct stream *stream);

/* Reads flush what was written before they wait, so replies to a run of requests leave together. */

/* Points at the next `bytes`, at most STREAM_BUFFER_BYTES, until the next read, and leaves them unread. */
ps_status stream_peek(struct stream *stream, size_t bytes, const void **data, ps_error *err);
/* As above, and moves past them. */
ps_status stream_take(struct stream *stream, size_t bytes, const void **data, ps_error *err);
/* A `data` of NULL discards them. */
ps_status stream_read(struct stream *stream, void *data, uint64_t bytes, ps_error *err);
/* Reads and checks a header, and reads its control message, which lasts until the next read or until the
 * arena, which is reset for this frame, is reset again. */
ps_status stream_read_frame(struct stream *stream, uint64_t control_limit, struct arena *arena,
                            struct frame *frame, const void **control, ps_error *err);

/* Flushes unless `bytes` more can be copied in without a flush. */
ps_status stream_make_room(struct stream *stream, size_t bytes, ps_error *err);
/* Points at room for `bytes`, at most STREAM_BUFFER_BYTES, which the caller fills before its next call. */
ps_status stream_reserve(struct stream *stream, size_t bytes, void **room, ps_error *err);
/* Small writes are copied. Large ones are not: *lent is set, and `data` must last until a flush. */
ps_status stream_write(struct stream *stream, const void *data, size_t bytes, bool *lent, ps_error *err);
/* Writes a header and its control message, which may be NULL. */
ps_status stream_write_frame(struct stream *stream, struct frame frame, const void *control, ps_error *err);
/* With nothing unflushed: sends what it can of bytes that will be written later, without waiting, and those
 * are then passed over. False if that was not all of them. */
bool stream_send_ahead(struct stream *stream, const void *data, size_t bytes);
/* If the next `bytes` have all been sent ahead, passes over them, and the caller does not write them. */
bool stream_pass_over(struct stream *stream, size_t bytes);
ps_status stream_flush(struct stream *stream, ps_error *err);
