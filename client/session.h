/* A handle's dealings with one server, which outlast any one connection to it. */
#pragma once

#include <stdatomic.h>

#include "client/heap.h"
#include "client/history.h"
#include "common/wire/stream.h"
#include "common/wire/tcp.h"
#include "common/wire/token.h"

struct session {
    struct stream stream; /* its descriptor is -1 between connections */
    int64_t greeting_deadline_ns;
    struct arena arena; /* for the reply in hand */

    struct address address;
    char name[ADDRESS_TEXT_BYTES];
    struct token token;
    ps_options options; /* with the deadlines filled in */

    struct id handle, store_id;
    bool knows_store;
    bool uses_scratch; /* a model in the server's memory, called `scratch`, instead of its store */
    struct id scratch;
    struct heap heap;
    _Atomic(const char *) transport_name;
    struct history history;
};

ps_status session_init(struct session *session, const char *address, const ps_options *options,
                       ps_error *err);
/* Becomes a new handle, with buffers of its own: at first, and again in a forked child. */
ps_status session_take_identity(struct session *session, ps_error *err);
void session_free(struct session *session);

/* One attempt. PS_UNAVAILABLE and PS_TIMEOUT may pass; other errors last. */
ps_status session_connect(struct session *session, uint64_t resending_since_step, int64_t deadline_ns,
                          ps_error *err);
void session_disconnect(struct session *session);

static inline bool session_is_connected(const struct session *session)
{
    return session->stream.transport.fd >= 0;
}

void session_log(const struct session *session, const char *format, ...) PRINTF_LIKE(2);
