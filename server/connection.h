/* One trainer's connection. A thread of its own reads each request and runs it to its end. */
#pragma once

#include "common/wire/stream.h"
#include "common/wire/tcp.h"
#include "server/scratch.h"

enum connection_state {
    CONNECTION_GREETING,
    CONNECTION_IDLE,
    CONNECTION_IN_REQUEST,
    CONNECTION_WAITING, /* telling the client so, perhaps with others queued behind it */
};

struct connection {
    struct stream stream;
    struct waiter waiter;
    struct server *server;
    char peer[ADDRESS_TEXT_BYTES];
    enum connection_state state;
    int64_t opened_ns;

    /* From its login. */
    struct origin origin;
    int64_t wait_timeout_ns;
    bool rewinds;
    struct scratch *scratch; /* if it asked for one; the next three are then the scratch model's */
    struct store *store;
    struct traffic *traffic;
    struct checkpointer *checkpointer; /* or NULL */

    /* The request in hand. */
    struct frame request;
    const void *control;
    struct arena arena;
    uint64_t unread_payload;
    bool reply_begun;
    int64_t give_up_ns; /* 0 unless its wait has a deadline of its own */
    struct reservation reservation;
    int64_t awaited_since_ns; /* 0 until others are seen to wait for that memory */
    slice_list pulled;
    size_t slices_sent, slices_released;
    uint64_t lent_bytes; /* of slices that the stream has on loan */
    void *staging;
};

/* Takes the transport, also on failure. */
ps_status connection_open(struct connection *connection, struct server *server, struct transport transport,
                          const char *peer, ps_error *err);
void connection_close(struct connection *connection);

ps_status connection_read_request(struct connection *connection, ps_error *err);
/* Sets *message, a pointer to the type that `type` describes. */
ps_status connection_decode(struct connection *connection, const ProtobufCMessageDescriptor *type,
                            void *message, ps_error *err);
/* Checks that what is left of the payload has this size. */
ps_status connection_expect_payload(const struct connection *connection, uint64_t bytes, ps_error *err);
ps_status connection_skip_payload(struct connection *connection, ps_error *err);

/* Both keep the client informed, and end if it leaves. */
ps_status connection_await_model(struct connection *connection, ps_error *err);
ps_status connection_await_durable(struct connection *connection, uint64_t change, ps_error *err);

/* `control` may be NULL. */
ps_status connection_reply(struct connection *connection, uint64_t epoch, const void *control,
                           uint64_t payload_bytes, ps_error *err);
ps_status connection_send_receipt(struct connection *connection, const struct receipt *receipt,
                                  uint64_t payload_bytes, ps_error *err);
/* Sends that same frame ahead of its time; see stream_send_ahead. */
bool connection_send_receipt_ahead(struct connection *connection, const struct receipt *receipt,
                                   uint64_t payload_bytes);
/* Unpins the slices that have been sent, none of which the stream may have on loan. */
void connection_release_sent(struct connection *connection);
/* Sends all that was written, and then does the above. */
ps_status connection_flush(struct connection *connection, ps_error *err);
/* Lets go of what the request held, and reports its failure if it has one. False if the connection is over.
 */
bool connection_end_request(struct connection *connection, ps_status status, const ps_error *failure);
