#include "server/requests.h"

#include "common/log.h"
#include "common/wire/specs.h"
#include "server/exchange.h"
#include "server/payload.h"

static struct tensor tensor_of(const struct spec *spec)
{
    return (struct tensor){.name = spec->name, .count = spec->count, .dtype = spec->dtype};
}

static ps_status receive_first_values(struct connection *connection, struct declaration *declaration,
                                      ps_error *err)
{
    struct tensors values = {arena_array(&connection->arena, declaration->count, sizeof(struct tensor)),
                             declaration->count};
    if (!values.items) return ps_fail_memory(err, "a list of tensors");
    for (size_t i = 0; i < values.count; i++) values.items[i] = tensor_of(&declaration->specs[i]);
    declaration->values = values.items;
    ps_status status = connection_expect_payload(connection, tensors_carried_bytes(values), err);
    return status ? status : payload_receive(connection, values, 0, err);
}

static void log_declaration(const struct connection *connection, size_t count, const struct declared *result)
{
    if (result->created)
        log_line("%s initialised a %smodel of %zu parameters", connection->peer,
                 connection->scratch ? "scratch " : "", count);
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
    status = declaration_check(&declaration,
                               connection->scratch ? &connection->scratch->source : &server->source, err);
    if (!status)
        status = message->with_values ? receive_first_values(connection, &declaration, err)
                                      : connection_expect_payload(connection, 0, err);
    if (!status) status = store_declare(connection->store, &declaration, &connection->waiter, &result, err);
    if (status) return status;
    budget_release(&server->budget, &connection->reservation);
    log_declaration(connection, declaration.count, &result);
    status = connection_await_durable(connection, result.change, err);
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
    store_receipt(connection->store, &connection->origin.handle, &receipt);
    return connection_send_receipt(connection, &receipt, 0, err);
}

static ps_status serve_checkpoint(struct connection *connection, ps_error *err)
{
    struct store_info info;
    store_info(connection->store, &info);
    ps_status status = connection_await_durable(connection, info.change, err);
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
    if (!status) status = connection_reply(connection, store_epoch(connection->store), &reply, bytes, err);
    arena_free(&arena);
    for (size_t i = 0; i < catalog->count && !status; i++) {
        struct tensor tensor = tensor_of(&catalog->entries[i].spec);
        status = payload_send(connection, &tensor, err);
    }
    return status;
}

static ps_status serve_fetch_model(struct connection *connection, ps_error *err)
{
    struct store *store = connection->store;
    struct store_info info;
    struct catalog *catalog = NULL;
    uint64_t step;
    ps_status status = connection_await_model(connection, err);
    store_info(store, &info);
    if (!status)
        status =
            payload_receive(connection, (struct tensors){0}, round_up(info.weight_bytes, BLOCK_BYTES), err);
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
    store_read_blob(connection->store, &blob, &reply.step);
    reply.data = (ProtobufCBinaryData){blob.bytes, data};
    return connection_reply(connection, store_epoch(connection->store), &reply, 0, err);
}

/* A run must not end on a checkpoint or save that lacks its last steps, with nothing left to tell it so. */
static ps_status check_epoch(const struct connection *connection, ps_error *err)
{
    struct store_info info;
    store_info(connection->store, &info);
    uint64_t epoch = connection->request.epoch;
    return epoch >= info.epochs.oldest ? PS_OK
                                       : epochs_refuse(info.epochs, epoch, "nothing was written", err);
}

static ps_status dispatch(struct connection *connection, ps_error *err)
{
    enum frame_kind kind = connection->request.kind;
    if (kind == FRAME_EXCHANGE) return exchange_serve(connection, err);
    if (kind == FRAME_DECLARE) return serve_declare(connection, err);
    ps_status status = connection_expect_payload(connection, 0, err);
    if (status) return status;
    if (kind == FRAME_PING) return serve_ping(connection, err);
    if (kind == FRAME_FETCH_BLOB) return serve_fetch_blob(connection, err);
    if (connection->rewinds && (status = check_epoch(connection, err))) return status;
    if (kind == FRAME_CHECKPOINT) return serve_checkpoint(connection, err);
    if (kind == FRAME_FETCH_MODEL) return serve_fetch_model(connection, err);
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
