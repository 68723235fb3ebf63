/* One trainer's connection. A thread of its own reads each request and runs it to its end. */
#pragma once

#include "common/wire/stream.h"
#include "common/wire/tcp.h"
#include "server/server.h"

enum connection_state { CONNECTION_GREETING, CONNECTION_IDLE, CONNECTION_IN_REQUEST };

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

    /* The request in hand. */
    struct frame request;
    const void *control;
    struct arena arena;
    uint64_t unread_payload;
    bool reply_begun;
    int64_t give_up_ns; /* 0 unless its wait has a deadline of its own */
    struct reservation reservation;
    slice_list pulled;
    size_t slices_sent, slices_released;
    uint64_t unflushed_bytes; /* of slices that the stream has on loan */
    void *staging;
};

/* Takes the descriptor, also on failure. */
ps_status connection_open(struct connection *connection, struct server *server, int fd,
                          const struct address *peer, ps_error *err);
void connection_close(struct connection *connection);

ps_status connection_read_request(struct connection *connection, ps_error *err);
/* Sets *message, a pointer to the type that `type` describes. */
ps_status connection_decode(struct connection *connection, const ProtobufCMessageDescriptor *type,
                            void *message, ps_error *err);
/* Reserves the memory for the request's unread payload and for a reply of `reply_bytes`, then receives the
 * payload, and sets the tensors' values and peaks. They last until the request ends. */
ps_status connection_receive(struct connection *connection, struct tensors tensors, uint64_t reply_bytes,
                             ps_error *err);
ps_status connection_skip_payload(struct connection *connection, ps_error *err);
/* Whether a request and its reply are small enough to need no reservation. */
bool connection_is_small(const struct connection *connection, uint64_t reply_bytes);

/* `control` may be NULL. */
ps_status connection_reply(struct connection *connection, uint64_t epoch, const void *control,
                           uint64_t payload_bytes, ps_error *err);
/* Sends the next pulled slices, which make up one tensor of `bytes`. */
ps_status connection_send_tensor(struct connection *connection, uint64_t bytes, ps_error *err);
/* Lets go of what the request held, and reports its failure if it has one. False if the connection is over.
 */
bool connection_end_request(struct connection *connection, ps_status status, const ps_error *failure);
