#include "server/requests.h"

#include <float.h>
#include <inttypes.h>

#include "common/log.h"
#include "common/optim/dtype.h"
#include "common/wire/specs.h"
#include "server/operations.h"

static ps_status check_payload(const struct connection *connection, uint64_t expected, ps_error *err)
{
    if (connection->request.payload_bytes == expected) return PS_OK;
    return ps_fail(err, PS_PROTOCOL, "a request has a payload of %" PRIu64 " bytes, expected %" PRIu64,
                   connection->request.payload_bytes, expected);
}

static uint64_t wire_bytes(const struct tensor *tensor)
{
    return tensor->count * dtype_bytes(tensor->dtype);
}

/* `list` may be NULL. Adds their padded sizes to *bytes. */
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
        *bytes += frame_padded(wire_bytes(&tensors->items[i]));
    }
    return PS_OK;
}

static ps_status await_model(struct connection *connection, ps_error *err)
{
    connection->give_up_ns = now_ns() + connection->wait_timeout_ns;
    ps_status status = store_await_model(connection->server->store, &connection->waiter, err);
    connection->give_up_ns = 0;
    return status;
}

static ps_status read_exchange(struct connection *connection, const Wire__Exchange *message,
                               struct exchange *exchange, struct blob *blob, uint64_t *reply_bytes,
                               ps_error *err)
{
    const struct frame *request = &connection->request;
    *exchange = (struct exchange){.origin = connection->origin,
                                  .scale = message->scale,
                                  .samples = message->samples,
                                  .blob = message->has_blob ? blob : NULL};
    exchange->origin.sequence = request->sequence;
    exchange->origin.epoch = request->epoch;
    exchange->origin.resent = request->flags & FLAG_RESENT;
    *blob = (struct blob){connection->origin.trainer_id, (uint32_t)message->blob.len, message->blob.data};
    uint64_t push_bytes = 0;
    ps_status status = PS_OK;
    if (!(request->flags & FLAG_APPLIED))
        status = read_tensors(message->push, &connection->arena, &exchange->push, &push_bytes, err);
    if (!status) status = read_tensors(message->pull, &connection->arena, &exchange->pull, reply_bytes, err);
    if (!status) status = check_payload(connection, push_bytes, err);
    if (status) return status;
    if (!(message->scale > 0 && message->scale <= FLT_MAX))
        return ps_fail(err, PS_INVALID, "a push's scale is %g, expected a positive, finite float",
                       message->scale);
    if (message->blob.len > PS_MAX_BLOB_BYTES)
        return ps_fail(err, PS_TOO_LARGE, "a push's blob has %zu bytes, expected at most %d",
                       message->blob.len, PS_MAX_BLOB_BYTES);
    return PS_OK;
}

/* A pull waits for a model to come, and a push does not. Nothing is reserved while it waits. */
static ps_status run_exchange(struct connection *connection, struct exchange *exchange, uint64_t reply_bytes,
                              struct receipt *receipt, ps_error *err)
{
    struct store *store = connection->server->store;
    for (;;) {
        bool is_new = exchange->push.count;
        ps_status status = connection_is_small(connection, reply_bytes)
                               ? PS_OK
                               : store_preview(store, exchange, &is_new, err);
        if (!status && !is_new && exchange->push.count) {
            exchange->push.count = 0; /* Applied already: its names were not checked, so it gets no memory. */
            status = connection_skip_payload(connection, err);
        }
        if (!status) status = connection_receive(connection, exchange->push, reply_bytes, err);
        if (!status)
            status = store_exchange(store, exchange, &connection->waiter, &connection->pulled, receipt, err);
        if (status != PS_UNINITIALIZED || exchange->push.count) return status;
        budget_release(&connection->server->budget, &connection->reservation);
        status = await_model(connection, err);
        if (status) return status;
    }
}

static ps_status send_receipt(struct connection *connection, const struct receipt *receipt,
                              uint64_t payload_bytes, ps_error *err)
{
    Wire__Receipt reply = WIRE__RECEIPT__INIT;
    reply.step = receipt->step;
    reply.pushes_applied = receipt->pushes_applied;
    return connection_reply(connection, receipt->epochs.current, &reply, payload_bytes, err);
}

static ps_status serve_exchange(struct connection *connection, ps_error *err)
{
    struct server *server = connection->server;
    Wire__Exchange *message;
    struct exchange exchange;
    struct blob blob;
    struct receipt receipt;
    uint64_t reply_bytes = 0;
    ps_status status = connection_decode(connection, &wire__exchange__descriptor, &message, err);
    if (status) return status;
    status = read_exchange(connection, message, &exchange, &blob, &reply_bytes, err);
    if (!status) status = run_exchange(connection, &exchange, reply_bytes, &receipt, err);
    if (status) {
        server->counters.refused_pushes += message->push != NULL;
        return status;
    }
    if (receipt.applied_now) {
        server->counters.pushes++;
        checkpointer_note_change(server->checkpointer);
    }
    if (message->durable)
        status = checkpointer_await(server->checkpointer, receipt.change, &connection->waiter, err);
    if (status) return ps_fail(err, status, "the push was applied, but is not durable: %s", err->text);

    if (exchange.pull.count) server->counters.pulls++;
    status = send_receipt(connection, &receipt, reply_bytes, err);
    for (size_t i = 0; i < exchange.pull.count && !status; i++)
        status = connection_send_tensor(connection, wire_bytes(&exchange.pull.items[i]), err);
    return status;
}

static ps_status receive_first_values(struct connection *connection, struct declaration *declaration,
                                      ps_error *err)
{
    struct tensors values = {arena_array(&connection->arena, declaration->count, sizeof(struct tensor)),
                             declaration->count};
    if (!values.items) return ps_fail_memory(err, "a list of tensors");
    uint64_t bytes = 0;
    for (size_t i = 0; i < values.count; i++) {
        const struct spec *spec = &declaration->specs[i];
        values.items[i] = (struct tensor){.name = spec->name, .count = spec->count, .dtype = spec->dtype};
        bytes += frame_padded(spec_bytes(spec));
    }
    declaration->values = values.items;
    ps_status status = check_payload(connection, bytes, err);
    return status ? status : connection_receive(connection, values, 0, err);
}

static void log_declaration(const struct connection *connection, size_t count, const struct declared *result)
{
    if (result->created) log_line("%s initialised a model of %zu parameters", connection->peer, count);
    if (result->revision.parameters)
        log_line("%s declared new settings for %zu parameters, such as %s", connection->peer,
                 result->revision.parameters, result->revision.example);
}

static ps_status serve_declare(struct connection *connection, ps_error *err)
{
    struct server *server = connection->server;
    Wire__Model *message;
    struct spec *specs;
    ps_status status = connection_decode(connection, &wire__model__descriptor, &message, err);
    if (!status) status = specs_from_wire(message, &connection->arena, &specs, err);
    if (status) return status;
    struct declaration declaration = {specs, message->n_parameters, NULL, connection->origin.handle};
    struct declared result;
    status = declaration_check(&declaration, &server->source, err);
    if (!status)
        status = message->with_values ? receive_first_values(connection, &declaration, err)
                                      : check_payload(connection, 0, err);
    if (!status) status = store_declare(server->store, &declaration, &connection->waiter, &result, err);
    if (status) return status;
    budget_release(&server->budget, &connection->reservation);
    log_declaration(connection, declaration.count, &result);
    status = checkpointer_await(server->checkpointer, result.change, &connection->waiter, err);
    if (status) return ps_fail(err, status, "the declaration took effect, but is not durable: %s", err->text);

    Wire__Declared reply = WIRE__DECLARED__INIT;
    reply.needs_values = result.needs_values;
    reply.created_by_handle = result.created_by_handle;
    reply.step = result.step;
    return connection_reply(connection, result.epoch, &reply, 0, err);
}

static ps_status serve_ping(struct connection *connection, ps_error *err)
{
    struct receipt receipt;
    store_receipt(connection->server->store, &connection->origin.handle, &receipt);
    return send_receipt(connection, &receipt, 0, err);
}

static ps_status serve_checkpoint(struct connection *connection, ps_error *err)
{
    struct checkpoint_report report;
    ps_status status = operation_checkpoint(connection->server, &connection->waiter, &report, err);
    return status ? status : serve_ping(connection, err);
}

static ps_status send_model(struct connection *connection, const struct catalog *catalog, uint64_t step,
                            ps_error *err)
{
    struct arena arena = ARENA_UNLIMITED;
    Wire__Model reply = WIRE__MODEL__INIT;
    reply.with_values = reply.has_step = true;
    reply.step = step;
    uint64_t bytes = 0;
    for (size_t i = 0; i < catalog->count; i++) bytes += frame_padded(spec_bytes(&catalog->entries[i].spec));
    ps_status status =
        specs_to_wire(&catalog->entries->spec, catalog->count, sizeof(struct entry), &arena, &reply, err);
    if (!status)
        status = connection_reply(connection, store_epoch(connection->server->store), &reply, bytes, err);
    arena_free(&arena);
    for (size_t i = 0; i < catalog->count && !status; i++)
        status = connection_send_tensor(connection, spec_bytes(&catalog->entries[i].spec), err);
    return status;
}

static ps_status serve_fetch_model(struct connection *connection, ps_error *err)
{
    struct store *store = connection->server->store;
    struct store_info info;
    struct catalog *catalog = NULL;
    uint64_t step;
    ps_status status = await_model(connection, err);
    store_info(store, &info);
    if (!status) status = connection_receive(connection, (struct tensors){0}, info.weight_bytes, err);
    if (!status) status = store_pull_all(store, &connection->pulled, &catalog, &step, err);
    if (!status) status = send_model(connection, catalog, step, err);
    catalog_release(catalog);
    return status;
}

static ps_status serve_fetch_blob(struct connection *connection, ps_error *err)
{
    uint8_t data[PS_MAX_BLOB_BYTES];
    struct blob blob = {.trainer_id = connection->origin.trainer_id, .data = data};
    Wire__Blob reply = WIRE__BLOB__INIT;
    store_read_blob(connection->server->store, &blob, &reply.step);
    reply.data = (ProtobufCBinaryData){blob.bytes, data};
    return connection_reply(connection, store_epoch(connection->server->store), &reply, 0, err);
}

static ps_status dispatch(struct connection *connection, ps_error *err)
{
    enum frame_kind kind = connection->request.kind;
    if (kind == FRAME_EXCHANGE) return serve_exchange(connection, err);
    if (kind == FRAME_DECLARE) return serve_declare(connection, err);
    ps_status status = check_payload(connection, 0, err);
    if (status) return status;
    if (kind == FRAME_PING) return serve_ping(connection, err);
    if (kind == FRAME_CHECKPOINT) return serve_checkpoint(connection, err);
    if (kind == FRAME_FETCH_MODEL) return serve_fetch_model(connection, err);
    if (kind == FRAME_FETCH_BLOB) return serve_fetch_blob(connection, err);
    return ps_fail(err, PS_PROTOCOL,
                   "got a frame of kind %u, expected a request that pserver " PS_VERSION " knows", kind);
}

bool requests_serve_one(struct connection *connection)
{
    ps_error err;
    ps_status status = connection_read_request(connection, &err);
    if (!status) status = dispatch(connection, &err);
    bool hung_up = status == PS_UNAVAILABLE && !connection->request.kind;
    if (status && !hung_up && connection->server->phase == SERVER_RUNNING)
        log_limited("%s %s (trainer %u): %s", connection->stream.broken ? "lost" : "refused a request from",
                    connection->peer, connection->origin.trainer_id, err.text);
    return connection_end_request(connection, status, &err);
}
