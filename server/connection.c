#include "server/connection.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

#include "common/message.h"
#include "common/wire/wire.pb-c.h"

#define GREETING_NS (5 * NS_PER_S)
#define STALL_NS (60 * NS_PER_S)
/* For a peer that holds memory that other requests are waiting for. */
#define CONTENDED_STALL_NS (2 * NS_PER_S)
#define SLOW_LINK_BYTES_PER_S 32000000

/* One that keeps moving gets as long as a slow link needs to carry all that can be in flight, since it may be
 * sharing one with the other holders. */
static int64_t patience_while_others_wait(struct connection *connection)
{
    int64_t now = now_ns();
    if (!connection->awaited_since_ns) connection->awaited_since_ns = now;
    uint64_t in_flight = MAX(connection->server->budget.limit, connection->reservation.bytes);
    int64_t allowed_ns =
        CONTENDED_STALL_NS + (int64_t)MIN(in_flight / SLOW_LINK_BYTES_PER_S, INT32_MAX) * NS_PER_S;
    return MIN(CONTENDED_STALL_NS - connection->stream.stalled_ns,
               connection->awaited_since_ns + allowed_ns - now);
}

static int64_t patience_ns(struct stream *stream)
{
    struct connection *connection = (struct connection *)stream;
    if (connection->state == CONNECTION_GREETING) return connection->opened_ns + GREETING_NS - now_ns();
    if (connection->state == CONNECTION_IDLE) return 86400 * NS_PER_S;
    if (connection->state == CONNECTION_WAITING) return CONTENDED_STALL_NS - stream->stalled_ns;
    if (!connection->reservation.bytes) return STALL_NS - stream->stalled_ns;
    int64_t left = connection->server->budget.waiting ? patience_while_others_wait(connection)
                                                      : STALL_NS - stream->stalled_ns;
    return MIN(left, CONTENDED_STALL_NS / 8);
}

static struct frame answer(const struct connection *connection, enum frame_kind kind, uint64_t epoch,
                           uint64_t payload_bytes)
{
    return (struct frame){.kind = kind,
                          .sequence = connection->request.sequence,
                          .epoch = epoch,
                          .payload_bytes = payload_bytes};
}

static ps_status send_frame(struct connection *connection, enum frame_kind kind, uint64_t epoch,
                            const void *control, uint64_t payload_bytes, ps_error *err)
{
    return stream_write_frame(&connection->stream, answer(connection, kind, epoch, payload_bytes), control,
                              err);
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
    connection->state = CONNECTION_WAITING;
    ps_status status =
        send_frame(connection, FRAME_PROGRESS, store_epoch(connection->store), &progress, 0, err);
    if (!status) status = stream_flush(&connection->stream, err);
    connection->state = CONNECTION_IN_REQUEST;
    return status;
}

ps_status connection_open(struct connection *connection, struct server *server, struct transport transport,
                          const char *peer, ps_error *err)
{
    *connection = (struct connection){.waiter = {.tick = tick},
                                      .server = server,
                                      .opened_ns = now_ns(),
                                      .store = server->store,
                                      .traffic = &server->traffic,
                                      .checkpointer = server->checkpointer};
    snprintf(connection->peer, sizeof connection->peer, "%s", peer);
    return stream_open(&connection->stream, transport, patience_ns, err);
}

void connection_close(struct connection *connection)
{
    stream_close(&connection->stream);
    arena_free(&connection->arena);
    array_free(&connection->pulled);
    free(connection->staging);
    scratch_leave(connection->server, connection->scratch);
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
    stream->stalled_ns = connection->awaited_since_ns = 0;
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
    ps_status status =
        frame_decode(&connection->request, connection->control, type, &connection->arena, message, err);
    if (status || connection->state == CONNECTION_GREETING || message_is_all_known(*(const void **)message))
        return status;
    return ps_fail(err, PS_INVALID,
                   "a request has a field that pserver " PS_VERSION " does not know: use a newer server");
}

ps_status connection_skip_payload(struct connection *connection, ps_error *err)
{
    uint64_t bytes = connection->unread_payload;
    connection->unread_payload = 0;
    return stream_read(&connection->stream, NULL, bytes, err);
}

ps_status connection_expect_payload(const struct connection *connection, uint64_t bytes, ps_error *err)
{
    if (connection->unread_payload == bytes) return PS_OK;
    return ps_fail(err, PS_PROTOCOL, "a request has a payload of %" PRIu64 " bytes, expected %" PRIu64,
                   connection->unread_payload, bytes);
}

ps_status connection_await_model(struct connection *connection, ps_error *err)
{
    connection->give_up_ns = now_ns() + connection->wait_timeout_ns;
    ps_status status = stream_flush(&connection->stream, err);
    if (!status) status = store_await_model(connection->store, &connection->waiter, err);
    connection->give_up_ns = 0;
    return status;
}

ps_status connection_await_durable(struct connection *connection, uint64_t change, ps_error *err)
{
    if (!connection->checkpointer) return PS_OK;
    return checkpointer_await(connection->checkpointer, change, &connection->waiter, err);
}

ps_status connection_reply(struct connection *connection, uint64_t epoch, const void *control,
                           uint64_t payload_bytes, ps_error *err)
{
    connection->stream.stalled_ns = 0;
    ps_status status = send_frame(connection, FRAME_REPLY, epoch, control, payload_bytes, err);
    connection->reply_begun = !status;
    return status;
}

static Wire__Receipt receipt_message(const struct receipt *receipt)
{
    Wire__Receipt message = WIRE__RECEIPT__INIT;
    message.step = receipt->step;
    message.pushes_applied = receipt->pushes_applied;
    return message;
}

ps_status connection_send_receipt(struct connection *connection, const struct receipt *receipt,
                                  uint64_t payload_bytes, ps_error *err)
{
    Wire__Receipt message = receipt_message(receipt);
    return connection_reply(connection, receipt->epochs.current, &message, payload_bytes, err);
}

bool connection_send_receipt_ahead(struct connection *connection, const struct receipt *receipt,
                                   uint64_t payload_bytes)
{
    Wire__Receipt message = receipt_message(receipt);
    struct frame frame = answer(connection, FRAME_REPLY, receipt->epochs.current, payload_bytes);
    size_t bytes = frame_measure(&frame, &message);
    frame_encode(&frame, &message, connection->stream.out);
    return stream_send_ahead(&connection->stream, connection->stream.out, bytes);
}

void connection_release_sent(struct connection *connection)
{
    for (; connection->slices_released < connection->slices_sent; connection->slices_released++)
        block_release(connection->pulled.items[connection->slices_released].block, HOLD_REPLY);
}

ps_status connection_flush(struct connection *connection, ps_error *err)
{
    ps_status status = stream_flush(&connection->stream, err);
    connection->lent_bytes = 0;
    connection_release_sent(connection);
    return status;
}

static void report_failure(struct connection *connection, const ps_error *failure)
{
    Wire__Error error = WIRE__ERROR__INIT;
    error.status = failure->code;
    error.text = (char *)failure->text;
    uint64_t epoch = connection->state == CONNECTION_GREETING ? 0 : store_epoch(connection->store);
    if (send_frame(connection, FRAME_ERROR, epoch, &error, 0, NULL) == PS_OK)
        stream_flush(&connection->stream, NULL);
}

bool connection_end_request(struct connection *connection, ps_status status, const ps_error *failure)
{
    struct stream *stream = &connection->stream;
    /* Only the replies to small requests wait for company. */
    if (!status && (connection->lent_bytes || connection->reservation.bytes))
        connection_flush(connection, NULL);
    if (status && connection->reply_begun) stream->broken = true; /* The client will ask again. */
    connection->slices_sent = connection->pulled.count;
    connection_release_sent(connection);
    connection->pulled.count = connection->slices_sent = connection->slices_released =
        connection->lent_bytes = 0;
    budget_release(&connection->server->budget, &connection->reservation);
    arena_reset(&connection->arena, 0);
    if (!status || stream->broken) return !stream->broken;

    bool lasts = connection->state != CONNECTION_GREETING && status != PS_PROTOCOL;
    report_failure(connection, failure);
    if (lasts) connection_skip_payload(connection, NULL);
    return lasts && !stream->broken;
}
