#include "client/session.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "client/options.h"
#include "common/log.h"
#include "common/wire/rings.h"
#include "common/wire/shared_file.h"
#include "common/wire/socket.h"
#include "common/wire/wire.pb-c.h"

ps_status session_init(struct session *session, const char *address, const ps_options *options, ps_error *err)
{
    *session = (struct session){.stream.transport.fd = -1};
    heap_init(&session->heap);
    ps_status status = options_settle(options, &session->options, &session->token, err);
    if (!status) status = address_parse(address, DEFAULT_PORT, &session->address, err);
    if (!status) address_text(&session->address, session->name);
    session->history.rewinds = session->options.rewinds;
    return status;
}

ps_status session_take_identity(struct session *session, ps_error *err)
{
    heap_make_private(&session->heap);
    session->history.pushes_applied = 0;
    session->history.lost_pushes = 0;
    return id_random(&session->handle, err);
}

void session_free(struct session *session)
{
    session_disconnect(session);
    arena_free(&session->arena);
    heap_close(&session->heap);
    explicit_bzero(&session->token, sizeof session->token);
}

void session_disconnect(struct session *session)
{
    stream_close(&session->stream);
}

void session_log(const struct session *session, const char *format, ...)
{
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (session->options.log)
        session->options.log(session->options.log_context, line);
    else
        log_line("%s", line);
}

static int64_t patience_ns(struct stream *stream)
{
    return ((struct session *)stream)->greeting_deadline_ns - now_ns();
}

static ps_status ask(struct session *session, enum frame_kind kind, const void *question,
                     const ProtobufCMessageDescriptor *type, void *answer, struct frame *reply, ps_error *err)
{
    const void *control;
    ps_status status = stream_write_frame(&session->stream, (struct frame){.kind = kind}, question, err);
    if (!status)
        status =
            stream_read_frame(&session->stream, MAX_HANDSHAKE_BYTES, &session->arena, reply, &control, err);
    if (status == PS_TIMEOUT) return ps_fail(err, status, "it accepted the connection but does not answer");
    if (status == PS_PROTOCOL && memcmp(&reply->magic, "HTTP", 4) == 0)
        return ps_fail(
            err, status,
            "that port speaks HTTP; expected the trainers' port, by default one above the admin port");
    if (status) return status;
    if (reply->kind == FRAME_ERROR) {
        status = frame_decode_error(reply, control, &session->arena, err);
        assert(status);
        return status;
    }
    return frame_decode(reply, control, type, &session->arena, answer, err);
}

static ps_status say_hello(struct session *session, struct nonces *nonces, ps_error *err)
{
    Wire__Hello hello = WIRE__HELLO__INIT;
    Wire__Challenge *challenge = NULL;
    hello.version = PROTOCOL_VERSION;
    hello.nonce = id_to_field(&nonces->client);
    ps_status status = id_random(&nonces->client, err);
    if (!status)
        status = ask(session, FRAME_HELLO, &hello, &wire__challenge__descriptor, &challenge,
                     &(struct frame){0}, err);
    if (status) return status;
    if (!id_from_field(challenge->nonce, &nonces->server))
        return ps_fail(err, PS_PROTOCOL, "its challenge is malformed");
    if (challenge->needs_token && !session->token.length)
        return ps_fail(err, PS_DENIED,
                       "it needs a token, and none was given: set PSERVER_TOKEN or the token option");
    if (!challenge->needs_token && session->token.length)
        return ps_fail(err, PS_DENIED,
                       "a token was given, but this server has none, so it cannot be the one that was meant: "
                       "start it with the token, or unset PSERVER_TOKEN here");
    return PS_OK;
}

static ps_status accept_welcome(struct session *session, const Wire__Welcome *welcome, uint64_t epoch,
                                ps_error *err)
{
    struct id store_id;
    char came[ID_TEXT_BYTES], expected[ID_TEXT_BYTES];
    if (!id_from_field(welcome->store_id, &store_id))
        return ps_fail(err, PS_PROTOCOL, "its welcome is malformed");
    if (session->knows_store && id_compare(&store_id, &session->store_id) != 0)
        return ps_fail(err, PS_WRONG_STORE,
                       "it now serves store %s, expected %s, which this client has been using: restart the "
                       "server with its earlier --data_dir",
                       id_text(&store_id, came), id_text(&session->store_id, expected));
    uint64_t lost;
    if (history_note_welcome(&session->history, welcome, epoch, &lost))
        session_log(session,
                    "server %s went back to its checkpoint of step %" PRIu64 ": %" PRIu64
                    " of this client's pushes were lost",
                    session->name, welcome->step, lost);
    session->store_id = store_id;
    session->knows_store = true;
    return PS_OK;
}

struct greeting {
    struct nonces nonces;
    uint64_t resending_since_step;
    bool has_local_socket;
    struct id local_socket;
};

static ps_status log_in(struct session *session, struct greeting *greeting, ps_error *err)
{
    const struct nonces *nonces = &greeting->nonces;
    const struct token *token = &session->token;
    uint8_t proof[PROOF_BYTES];
    Wire__Login login = WIRE__LOGIN__INIT;
    login.proof = (ProtobufCBinaryData){token->length ? sizeof proof : 0, proof};
    login.handle = id_to_field(&session->handle);
    login.has_trainer_id = session->options.trainer_id != PS_NO_TRAINER_ID;
    login.trainer_id = (uint32_t)session->options.trainer_id;
    login.has_rewinds = login.rewinds = session->options.rewinds;
    login.timeout_ms = session->options.timeout_ms;
    login.wait_timeout_ms = session->options.wait_timeout_ms;
    login.resending_since_step = greeting->resending_since_step;
    login.has_scratch = session->uses_scratch;
    login.scratch = id_to_field(&session->scratch);
    Wire__Welcome *welcome = NULL;
    struct frame reply;
    ps_status status = token->length ? token_prove(token, PROVER_CLIENT, nonces, proof, err) : PS_OK;
    if (!status)
        status = ask(session, FRAME_LOGIN, &login, &wire__welcome__descriptor, &welcome, &reply, err);
    if (status) return status;
    if (token->length && !token_proof_holds(token, PROVER_SERVER, nonces, welcome->proof))
        return ps_fail(err, PS_DENIED, "it cannot prove that it has the token");
    greeting->has_local_socket = id_from_field(welcome->local_socket, &greeting->local_socket);
    return accept_welcome(session, welcome, reply.epoch, err);
}

static ps_status greet(struct session *session, struct transport transport, struct greeting *greeting,
                       ps_error *err)
{
    ps_status status = stream_open(&session->stream, transport, patience_ns, err);
    if (!status) status = say_hello(session, &greeting->nonces, err);
    if (!status) status = log_in(session, greeting, err);
    if (status) session_disconnect(session);
    return status;
}

/* The socket is there only for a client on the server's host. If anything fails, TCP stays. */
static void move_to_shared_memory(struct session *session, struct greeting *greeting)
{
    struct transport rings;
    int socket = local_dial(&greeting->local_socket);
    if (socket < 0 || rings_open(socket, RING_CLIENT, &rings, NULL)) return;
    struct stream tcp = session->stream;
    if (greet(session, rings, greeting, &(ps_error){0}) == PS_OK)
        stream_close(&tcp);
    else
        session->stream = tcp;
}

ps_status session_connect(struct session *session, uint64_t resending_since_step, int64_t deadline_ns,
                          ps_error *err)
{
    int fd;
    struct greeting greeting = {.resending_since_step = resending_since_step};
    session->greeting_deadline_ns = deadline_ns;
    ps_status status = tcp_dial(&session->address, deadline_ns, &fd, err);
    if (!status) status = greet(session, socket_transport(fd), &greeting, err);
    if (status) return status;
    if (greeting.has_local_socket && !session->options.tcp_only) move_to_shared_memory(session, &greeting);
    session->transport_name = session->stream.transport.type->name;
    return PS_OK;
}
