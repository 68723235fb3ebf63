#include "server/connection.h"

#include <stddef.h>

#include "common/optim/dtype.h"
#include "common/optim/loops.h"
#include "common/wire/wire.pb-c.h"

#define GREETING_NS (5 * NS_PER_S)
#define STALL_NS (60 * NS_PER_S)
/* For a peer that holds memory that other requests are waiting for. */
#define CONTENDED_STALL_NS (2 * NS_PER_S)
/* Values are checked in runs of this size as they arrive, while they are in the cache. */
#define RECEIVE_RUN_BYTES (256 * KIB)
/* Pins are let go after each run of this size is sent. */
#define SEND_RUN_BYTES MIB

static int64_t patience_ns(struct stream *stream)
{
    const struct connection *connection = (const struct connection *)stream;
    if (connection->state == CONNECTION_GREETING) return connection->opened_ns + GREETING_NS - now_ns();
    if (connection->state == CONNECTION_IDLE) return 86400 * NS_PER_S;
    if (!connection->reservation.bytes) return STALL_NS - stream->stalled_ns;
    int64_t limit = connection->server->budget.waiting ? CONTENDED_STALL_NS : STALL_NS;
    return MIN(limit - stream->stalled_ns, CONTENDED_STALL_NS / 8);
}

static ps_status send_frame(struct connection *connection, enum frame_kind kind, uint64_t epoch,
                            const void *control, uint64_t payload_bytes, ps_error *err)
{
    struct frame frame = {.kind = kind,
                          .sequence = connection->request.sequence,
                          .epoch = epoch,
                          .payload_bytes = payload_bytes};
    return stream_write_frame(&connection->stream, frame, control, err);
}

/* Tells the client that its request is alive, which keeps its deadline from passing. */
static ps_status tick(struct waiter *waiter, const char *what, bool moving, ps_error *err)
{
    struct connection *connection =
        (struct connection *)((char *)waiter - offsetof(struct connection, waiter));
    if (transport_peer_is_gone(&connection->stream.transport)) {
        connection->stream.broken = true;
        return ps_fail(err, PS_UNAVAILABLE, "the client left while waiting for %s", what);
    }
    if (connection->give_up_ns && now_ns() >= connection->give_up_ns)
        return ps_fail(err, PS_TIMEOUT, "waited %.1f s for %s", to_seconds(connection->wait_timeout_ns),
                       what);
    if (!moving) return PS_OK;
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.waiting_for = (char *)what;
    ps_status status =
        send_frame(connection, FRAME_PROGRESS, store_epoch(connection->server->store), &progress, 0, err);
    return status ? status : stream_flush(&connection->stream, err);
}

ps_status connection_open(struct connection *connection, struct server *server, int fd,
                          const struct address *peer, ps_error *err)
{
    *connection = (struct connection){.waiter = {.tick = tick}, .server = server, .opened_ns = now_ns()};
    address_text(peer, connection->peer);
    return stream_open(&connection->stream, fd, patience_ns, err);
}

void connection_close(struct connection *connection)
{
    stream_close(&connection->stream);
    arena_free(&connection->arena);
    array_free(&connection->pulled);
    free(connection->staging);
}

ps_status connection_read_request(struct connection *connection, ps_error *err)
{
    struct stream *stream = &connection->stream;
    bool greeting = connection->state == CONNECTION_GREETING;
    connection->request = (struct frame){0};
    connection->reply_begun = false;
    connection->unread_payload = 0;
    ps_status status = stream->in_start == stream->in_end ? stream_flush(stream, err) : PS_OK;
    if (!greeting) connection->state = CONNECTION_IDLE;
    if (!status) status = stream_peek(stream, 1, &connection->control, err);
    if (status) return status;
    if (!greeting) connection->state = CONNECTION_IN_REQUEST;
    stream->stalled_ns = 0;
    status = stream_read_frame(stream, greeting ? MAX_HANDSHAKE_BYTES : MAX_CONTROL_BYTES, &connection->arena,
                               &connection->request, &connection->control, err);
    if (status == PS_TOO_LARGE || status == PS_NO_MEMORY)
        status = err->code = PS_PROTOCOL; /* We have lost our place. */
    if (!status) connection->unread_payload = connection->request.payload_bytes;
    return status;
}

ps_status connection_decode(struct connection *connection, const ProtobufCMessageDescriptor *type,
                            void *message, ps_error *err)
{
    return frame_decode(&connection->request, connection->control, type, &connection->arena, message, err);
}

ps_status connection_skip_payload(struct connection *connection, ps_error *err)
{
    uint64_t bytes = connection->unread_payload;
    connection->unread_payload = 0;
    return stream_read(&connection->stream, NULL, bytes, err);
}

bool connection_is_small(const struct connection *connection, uint64_t reply_bytes)
{
    return connection->unread_payload <= STREAM_BUFFER_BYTES && reply_bytes <= STREAM_BUFFER_BYTES;
}

/* Finds the tensors in the payload, which it reads into `payload` unless it has `arrived`. */
static ps_status scan_payload(struct connection *connection, struct tensors tensors, char *payload,
                              bool arrived, ps_error *err)
{
    const struct loops *loops = loops_best();
    uint64_t total = connection->request.payload_bytes, received = arrived ? total : 0, at = 0;
    for (struct tensor *tensor = tensors.items; tensor != tensors.items + tensors.count; tensor++) {
        uint64_t end = at + tensor->count * dtype_bytes(tensor->dtype);
        tensor->values = payload + at;
        tensor->peak = 0;
        while (at < end) {
            if (received == at) { /* Runs end on the alignment, so padding comes with its tensor. */
                size_t run = MIN(total - received, RECEIVE_RUN_BYTES);
                ps_status status = stream_read(&connection->stream, payload + received, run, err);
                if (status) return status;
                received += run;
            }
            uint64_t bytes = MIN(end, received) - at;
            if (tensor->dtype == PS_FLOAT32)
                tensor->peak =
                    loops->peak((const float *)(payload + at), bytes / sizeof(float), tensor->peak);
            at += bytes;
        }
        at = frame_padded(end);
    }
    return PS_OK;
}

ps_status connection_receive(struct connection *connection, struct tensors tensors, uint64_t reply_bytes,
                             ps_error *err)
{
    uint64_t bytes = connection->unread_payload;
    bool buffered = bytes <= STREAM_BUFFER_BYTES;
    const void *payload = NULL;
    ps_status status = PS_OK;
    if (!connection_is_small(connection, reply_bytes))
        status = budget_reserve(&connection->server->budget, buffered ? 0 : bytes, reply_bytes,
                                &connection->waiter, &connection->reservation, err);
    if (!status && buffered) status = stream_take(&connection->stream, bytes, &payload, err);
    if (status) return status;
    connection->unread_payload = 0;
    connection->server->counters.bytes_in += bytes;
    return scan_payload(connection, tensors,
                        buffered ? (char *)payload : connection->reservation.buffer.memory, buffered, err);
}

ps_status connection_reply(struct connection *connection, uint64_t epoch, const void *control,
                           uint64_t payload_bytes, ps_error *err)
{
    if (payload_bytes) connection->server->counters.bytes_out += payload_bytes;
    connection->stream.stalled_ns = 0;
    connection->slices_sent = connection->unflushed_bytes = 0;
    ps_status status = send_frame(connection, FRAME_REPLY, epoch, control, payload_bytes, err);
    connection->reply_begun = !status;
    return status;
}

static void release_slices(struct connection *connection, size_t end)
{
    for (; connection->slices_released < end; connection->slices_released++)
        block_release(connection->pulled.items[connection->slices_released].block, HOLD_REPLY);
}

static ps_status flush_slices(struct connection *connection, ps_error *err)
{
    connection->unflushed_bytes = 0;
    ps_status status = stream_flush(&connection->stream, err);
    release_slices(connection, connection->slices_sent);
    return status;
}

ps_status connection_send_tensor(struct connection *connection, uint64_t bytes, ps_error *err)
{
    ps_status status = PS_OK;
    for (uint64_t sent = 0; sent < bytes && !status;) {
        struct slice slice = connection->pulled.items[connection->slices_sent++];
        const void *data;
        bool lent = false;
        status = slice_view(slice, &connection->staging, &data, err);
        if (status == PS_DEVICE) store_fail(connection->server->store, err);
        if (!status) status = stream_write(&connection->stream, data, slice.bytes, &lent, err);
        if (lent) connection->unflushed_bytes += slice.bytes;
        if (!status && lent && (data == connection->staging || connection->unflushed_bytes >= SEND_RUN_BYTES))
            status = flush_slices(connection, err);
        sent += slice.bytes;
    }
    size_t padding = frame_padded(bytes) - bytes;
    return status || !padding
               ? status
               : stream_write(&connection->stream, frame_padding, padding, &(bool){false}, err);
}

static void report_failure(struct connection *connection, const ps_error *failure)
{
    Wire__Error error = WIRE__ERROR__INIT;
    error.status = failure->code;
    error.text = (char *)failure->text;
    uint64_t epoch = connection->state == CONNECTION_GREETING ? 0 : store_epoch(connection->server->store);
    if (send_frame(connection, FRAME_ERROR, epoch, &error, 0, NULL) == PS_OK)
        stream_flush(&connection->stream, NULL);
}

bool connection_end_request(struct connection *connection, ps_status status, const ps_error *failure)
{
    struct stream *stream = &connection->stream;
    if (!status && connection->unflushed_bytes) flush_slices(connection, NULL);
    if (status && connection->reply_begun) stream->broken = true; /* The client will ask again. */
    release_slices(connection, connection->pulled.count);
    connection->pulled.count = connection->slices_released = connection->unflushed_bytes = 0;
    budget_release(&connection->server->budget, &connection->reservation);
    if (!status || stream->broken) return !stream->broken;

    bool lasts = connection->state != CONNECTION_GREETING && status != PS_PROTOCOL;
    report_failure(connection, failure);
    if (lasts) connection_skip_payload(connection, NULL);
    return lasts && !stream->broken;
}
