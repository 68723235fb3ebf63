#include "server/greeting.h"

#include "common/log.h"
#include "common/wire/wire.pb-c.h"

#define LONGEST_TICK_NS (250 * NS_PER_MS)

static ps_status expect(struct connection *connection, enum frame_kind kind,
                        const ProtobufCMessageDescriptor *type, void *message, ps_error *err)
{
    ps_status status = connection_read_request(connection, err);
    if (status) return status;
    if (connection->request.kind != kind || connection->request.payload_bytes)
        return ps_fail(err, PS_PROTOCOL, "got a frame of kind %u, expected %s and no payload",
                       connection->request.kind, type->short_name);
    return connection_decode(connection, type, message, err);
}

static ps_status challenge(struct connection *connection, struct nonces *nonces, ps_error *err)
{
    Wire__Hello *hello;
    ps_status status = expect(connection, FRAME_HELLO, &wire__hello__descriptor, &hello, err);
    if (status) return status;
    if (hello->version != PROTOCOL_VERSION)
        return ps_fail(err, PS_PROTOCOL,
                       "the client needs protocol version %u, and pserver " PS_VERSION " speaks %d",
                       hello->version, PROTOCOL_VERSION);
    if (!id_from_field(hello->nonce, &nonces->client))
        return ps_fail(err, PS_PROTOCOL, "a nonce has %zu bytes, expected %zu", hello->nonce.len,
                       sizeof(struct id));
    status = id_random(&nonces->server, err);
    Wire__Challenge reply = WIRE__CHALLENGE__INIT;
    reply.nonce = id_to_field(&nonces->server);
    reply.needs_token = connection->server->options.token.length != 0;
    return status ? status : connection_reply(connection, 0, &reply, 0, err);
}

static ps_status move_to_scratch(struct connection *connection, ProtobufCBinaryData field, ps_error *err)
{
    struct id name;
    if (!id_from_field(field, &name))
        return ps_fail(err, PS_PROTOCOL, "a scratch model's name has %zu bytes, expected %zu", field.len,
                       sizeof name);
    ps_status status = scratch_join(connection->server, &name, &connection->scratch, err);
    if (status) return status;
    connection->store = connection->scratch->store;
    connection->traffic = &connection->scratch->traffic;
    connection->checkpointer = NULL;
    return PS_OK;
}

static ps_status check_login(struct connection *connection, const struct nonces *nonces, ps_error *err)
{
    const struct token *token = &connection->server->options.token;
    Wire__Login *login;
    ps_status status = expect(connection, FRAME_LOGIN, &wire__login__descriptor, &login, err);
    if (status) return status;
    if (token->length && !token_proof_holds(token, PROVER_CLIENT, nonces, login->proof))
        return ps_fail(err, PS_DENIED,
                       "the token is wrong: expected the one that the server was started with");
    if (!id_from_field(login->handle, &connection->origin.handle) || login->trainer_id >= MAX_TRAINERS)
        return ps_fail(err, PS_PROTOCOL,
                       "a login has trainer_id %u and a handle of %zu bytes, expected below %d and %zu",
                       login->trainer_id, login->handle.len, MAX_TRAINERS, sizeof(struct id));
    connection->rewinds = login->rewinds;
    connection->origin.trainer_id = login->trainer_id;
    connection->origin.resent_since_step = login->resending_since_step;
    connection->wait_timeout_ns = login->wait_timeout_ms * NS_PER_MS;
    int64_t shorter_ns = MIN(login->timeout_ms, login->wait_timeout_ms) * NS_PER_MS;
    connection->waiter.tick_ns = MIN(MAX(shorter_ns / 4, NS_PER_MS), LONGEST_TICK_NS);
    return login->has_scratch ? move_to_scratch(connection, login->scratch, err) : PS_OK;
}

static ps_status welcome(struct connection *connection, const struct nonces *nonces, ps_error *err)
{
    struct server *server = connection->server;
    struct receipt receipt;
    store_receipt(connection->store, &connection->origin.handle, &receipt);
    uint8_t proof[PROOF_BYTES];
    Wire__Welcome reply = WIRE__WELCOME__INIT;
    if (server->options.token.length) {
        ps_status status = token_prove(&server->options.token, PROVER_SERVER, nonces, proof, err);
        if (status) return status;
        reply.proof = (ProtobufCBinaryData){sizeof proof, proof};
    }
    reply.store_id = id_to_field(&server->archive->folder.id);
    reply.has_local_socket = true;
    reply.local_socket = id_to_field(&server->local_socket);
    reply.oldest_epoch = receipt.epochs.oldest;
    reply.step = receipt.step;
    reply.pushes_applied = receipt.pushes_applied;
    reply.forgotten_step = receipt.forgotten_step;
    return connection_reply(connection, receipt.epochs.current, &reply, 0, err);
}

/* The two ports are one apart, so curl often lands on this one. */
static void answer_http(struct connection *connection)
{
    static const char answer[] =
        "HTTP/1.0 400 Bad Request\r\nContent-Type: application/json\r\n\r\n"
        "{\"error\": {\"code\": \"protocol\", \"message\": \"this is pserver's port for trainers; HTTP is on "
        "--http_port, by default the port below this one\"}}\n";
    static const char *const methods[] = {"GET ", "POST", "HEAD", "PUT "};
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (memcmp(&connection->request.magic, methods[i], sizeof connection->request.magic) != 0) continue;
        stream_write(&connection->stream, answer, sizeof answer - 1, &(bool){false}, NULL);
        stream_flush(&connection->stream, NULL);
        connection->stream.broken = true;
    }
}

bool greeting_run(struct connection *connection)
{
    struct nonces nonces;
    ps_error err;
    ps_status status = challenge(connection, &nonces, &err);
    if (!status) status = check_login(connection, &nonces, &err);
    if (!status) status = welcome(connection, &nonces, &err);
    if (status && status != PS_UNAVAILABLE) { /* Port probes come and go unremarked. */
        connection->server->refused_connections++;
        log_limited("refused a connection from %s: %s", connection->peer, err.text);
        answer_http(connection);
    }
    if (!status) connection->state = CONNECTION_IN_REQUEST;
    return connection_end_request(connection, status, &err);
}
