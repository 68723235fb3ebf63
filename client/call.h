/* One request, from being built until it is answered. It can be sent any number of times. */
#pragma once

#include "client/session.h"
#include "common/array.h"

typedef ARRAY(struct iovec) part_list;

struct call;

struct call_type {
    enum frame_kind kind;
    const ProtobufCMessageDescriptor *reply;
    /* Takes the reply's control message, which lasts until its payload has been received. */
    ps_status (*on_reply)(struct call *call, struct session *session, const struct frame *frame,
                          void *message, ps_error *err);
    /* If not NULL: called each time that `in` has been filled, to use it and to set it anew. */
    ps_status (*on_filled)(struct call *call, ps_error *err);
};

/* Starts zeroed, and keeps its memory when it is prepared again. */
struct call {
    const struct call_type *type;
    const char *action; /* for messages: "push", say */
    struct frame frame;
    ARRAY(uint8_t) head; /* the header and control message */
    part_list out;       /* the head, then the payload */
    part_list in;        /* where the reply's payload goes */
    uint64_t reply_bytes;
    uint8_t reply_padding[FRAME_ALIGNMENT];

    bool pushes;
    bool delivered;    /* all of it has been sent at some time, so the push may have been applied */
    bool acknowledged; /* the push has been */
    uint64_t sent_after_step;

    struct call *next;
    atomic_bool done;
    ps_error error; /* its code is the result */
};

void call_begin(struct call *call, const struct call_type *type, const char *action);
/* Add a tensor to the request's payload or to the reply's. False if memory ran out. */
bool call_send_tensor(struct call *call, const void *values, uint64_t bytes);
bool call_expect_tensor(struct call *call, void *values, uint64_t bytes);
/* Follows them. `control` may be NULL. */
ps_status call_seal(struct call *call, const void *control, ps_error *err);
/* What to send on a new connection, given what the earlier ones achieved. */
struct cursor call_rewind(struct call *call);
void call_free(struct call *call);
