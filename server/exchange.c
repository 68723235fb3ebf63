#include "server/exchange.h"

#include <float.h>

#include "common/optim/dtype.h"
#include "common/optim/loops.h"
#include "common/wire/rings.h"
#include "common/wire/specs.h"
#include "server/payload.h"

enum { EARLY_REPLY_MAX_THREADS = 2, SMALL_REPLY_BYTES = STREAM_BUFFER_BYTES / 2, ROOM_FOR_RECEIPT = 128 };

/* `list` may be NULL. Adds their sizes to *bytes. */
static ps_status read_tensors(const Wire__Tensors *list, struct arena *arena, struct tensors *tensors,
                              uint64_t *bytes, ps_error *err)
{
    if (!list) return PS_OK;
    if (list->n_counts > MAX_PARAMETERS || list->n_dtypes != list->n_counts)
        return ps_fail(err, PS_PROTOCOL,
                       "a list has %zu counts and %zu types, expected as many, and at most %d",
                       list->n_counts, list->n_dtypes, MAX_PARAMETERS);
    *tensors = (struct tensors){arena_take(arena, list->n_counts * sizeof(struct tensor)), list->n_counts};
    if (!tensors->items) return ps_fail_memory(err, "a list of tensors");
    size_t at = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = at < list->names.len ? (const char *)list->names.data + at : NULL;
        const char *end = name ? memchr(name, '\0', list->names.len - at) : NULL;
        if (!end) return ps_fail(err, PS_PROTOCOL, "a list has %zu names, expected %zu", i, tensors->count);
        ps_status status = tensor_check(name, list->dtypes[i], list->counts[i], err);
        if (status) return status;
        tensors->items[i] = (struct tensor){.name = name,
                                            .name_length = (size_t)(end - name),
                                            .count = list->counts[i],
                                            .dtype = list->dtypes[i]};
        at += tensors->items[i].name_length + 1;
        *bytes += tensor_bytes(&tensors->items[i]);
    }
    return PS_OK;
}

struct request {
    struct onlooker onlooker;
    struct connection *connection;
    struct receipt receipt;
    struct exchange exchange;
    struct blob blob;
    uint64_t push_bytes, pull_bytes; /* wherever the tensors are */
};

static bool send_ahead(struct onlooker *onlooker, const float *weights, size_t count, ps_dtype dtype)
{
    struct request *request = (struct request *)onlooker;
    struct stream *stream = &request->connection->stream;
    if (!stream->sent_ahead && !connection_send_receipt_ahead(request->connection, &request->receipt,
                                                              tensors_carried_bytes(request->exchange.pull)))
        return false;
    size_t bytes = count * dtype_bytes(dtype);
    size_t padding = frame_padded(bytes) - bytes; /* Only a tensor's last slice can need any. */
    if (dtype != PS_FLOAT32) loops_best()->narrow(stream->out, weights, dtype, count);
    return stream_send_ahead(stream, dtype == PS_FLOAT32 ? (const void *)weights : stream->out, bytes) &&
           (!padding || stream_send_ahead(stream, frame_padding, padding));
}

static ps_status read_request(struct connection *connection, const Wire__Exchange *message,
                              struct request *request, ps_error *err)
{
    const struct frame *frame = &connection->request;
    *request = (struct request){
        .onlooker = {send_ahead},
        .connection = connection,
        .exchange = {.origin = connection->origin,
                     .scale = message->scale,
                     .samples = message->samples,
                     .blob = message->has_blob ? &request->blob : NULL},
        .blob = {connection->origin.trainer_id, (uint32_t)message->blob.len, message->blob.data},
    };
    struct exchange *exchange = &request->exchange;
    exchange->origin.sequence = frame->sequence;
    exchange->origin.epoch = frame->epoch;
    exchange->origin.resent = frame->flags & FLAG_RESENT;
    ps_status status = read_tensors(frame->flags & FLAG_APPLIED ? NULL : message->push, &connection->arena,
                                    &exchange->push, &request->push_bytes, err);
    if (!status)
        status = read_tensors(message->pull, &connection->arena, &exchange->pull, &request->pull_bytes, err);
    if (!status && frame->flags & FLAG_SHARED)
        status = payload_read_places(connection, exchange->push, exchange->pull, err);
    if (!status) status = connection_expect_payload(connection, tensors_carried_bytes(exchange->push), err);
    if (status) return status;
    if (!(message->scale > 0 && message->scale <= FLT_MAX))
        return ps_fail(err, PS_INVALID, "a push's scale is %g, expected a positive, finite float",
                       message->scale);
    if (message->blob.len > PS_MAX_BLOB_BYTES)
        return ps_fail(err, PS_TOO_LARGE, "a push's blob has %zu bytes, expected at most %d",
                       message->blob.len, PS_MAX_BLOB_BYTES);
    return PS_OK;
}

/* A small reply is copied into the stream's buffer, so that its pins are gone before anything waits. For a
 * large request, no memory is reserved or touched until its names and sizes are known to be right. */
static ps_status screen(struct connection *connection, struct request *request, uint64_t *pinned_bytes,
                        ps_error *err)
{
    struct exchange *exchange = &request->exchange;
    uint64_t reply_bytes = request->pull_bytes + FRAME_ALIGNMENT * exchange->pull.count;
    bool pull_is_small = reply_bytes <= SMALL_REPLY_BYTES;
    struct preview preview = {.push_is_new = true};
    ps_status status = PS_OK;
    if (!pull_is_small || request->push_bytes > STREAM_BUFFER_BYTES)
        status = store_preview(connection->store, exchange, &preview, err);
    *pinned_bytes = pull_is_small ? 0 : preview.pinned_bytes;
    if (!status && pull_is_small)
        status = stream_make_room(&connection->stream, reply_bytes + ROOM_FOR_RECEIPT, err);
    if (status || preview.push_is_new) return status;
    exchange->push.count = 0;
    return connection_skip_payload(connection, err);
}

/* A large reply can leave while the rest of its update is still to do, slice by slice on this thread. That
 * keeps the store's lock for longer, so it is only for a request that has the server to itself, and only
 * where the update would otherwise take about as long as sending does. */
static bool can_reply_early(const struct request *request, const Wire__Exchange *message)
{
    const struct connection *connection = request->connection;
    struct server *server = connection->server;
    bool has_large_slices = request->pull_bytes >= request->exchange.pull.count * BLOCK_BYTES;
    return has_large_slices && exchange_is_mirrored(message) && !message->durable &&
           !connection->stream.part_count && !rings_carry(&connection->stream.transport) &&
           workers_threads(server->workers) <= EARLY_REPLY_MAX_THREADS &&
           budget_reserved(&server->budget) <= connection->reservation.bytes;
}

/* A pull waits for a model to come, and a push does not. Nothing is reserved while it waits. */
static ps_status run(struct request *request, const Wire__Exchange *message, ps_error *err)
{
    struct connection *connection = request->connection;
    struct exchange *exchange = &request->exchange;
    for (;;) {
        uint64_t pinned_bytes;
        ps_status status = screen(connection, request, &pinned_bytes, err);
        if (!status) status = payload_receive(connection, exchange->push, pinned_bytes, err);
        if (!status && can_reply_early(request, message)) exchange->onlooker = &request->onlooker;
        if (!status)
            status = store_exchange(connection->store, exchange, &connection->waiter, &connection->pulled,
                                    &request->receipt, err);
        if (status != PS_UNINITIALIZED || exchange->push.count) return status;
        budget_release(&connection->server->budget, &connection->reservation);
        status = connection_await_model(connection, err);
        if (status) return status;
    }
}

static void count_traffic(struct connection *connection, const struct request *request, bool applied)
{
    struct traffic *traffic = connection->traffic;
    if (applied) {
        traffic->pushes++;
        traffic->bytes_in += request->push_bytes;
    }
    if (request->exchange.pull.count) {
        traffic->pulls++;
        traffic->bytes_out += request->pull_bytes;
    }
}

ps_status exchange_serve(struct connection *connection, ps_error *err)
{
    Wire__Exchange *message;
    struct request request;
    const struct receipt *receipt = &request.receipt;
    ps_status status = connection_decode(connection, &wire__exchange__descriptor, &message, err);
    if (status) return status;
    status = read_request(connection, message, &request, err);
    if (!status) status = run(&request, message, err);
    if (status) {
        connection->traffic->refused_pushes += message->push != NULL;
        return status;
    }
    connection->stream.transport.peer_is_working = connection->request.flags & FLAG_SHARED;
    struct tensors pull = request.exchange.pull;
    count_traffic(connection, &request, receipt->applied_now);
    if (receipt->applied_now && connection->checkpointer) checkpointer_note_change(connection->checkpointer);
    if (connection->request.flags & FLAG_SHARED) status = payload_write_shared(connection, pull, err);
    if (status && message->push)
        return ps_fail(err, status, "the push was applied, but its pull failed: %s", err->text);
    if (message->durable && !pull.count)
        budget_release(&connection->server->budget, &connection->reservation);
    if (!status && message->durable && (status = connection_await_durable(connection, receipt->change, err)))
        return ps_fail(err, status, "the push was applied, but is not durable: %s", err->text);
    if (!status) status = connection_send_receipt(connection, receipt, tensors_carried_bytes(pull), err);
    for (size_t i = 0; i < pull.count && !status; i++) status = payload_send(connection, &pull.items[i], err);
    return status;
}
