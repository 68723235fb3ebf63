/* One request, from being built until it is answered. It can be sent any number of times. */
#pragma once

#include "client/session.h"

typedef ARRAY(struct part) part_list;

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

/* Starts zeroed, and keeps its memory when it is begun again. */
struct call {
    const struct call_type *type;
    const char *action; /* for messages: "push", say */
    struct frame frame;
    ARRAY(uint8_t) head;      /* the header and control message */
    part_list sent, expected; /* a part for each tensor; these may be empty */
    uint64_t tensor_bytes;
    bool narrows;  /* some part is narrowed */
    bool mirrored; /* it pulls just what it pushes */

    /* How it travels on this connection. */
    bool laid_out, names_heap, resent;
    part_list out, in;
    ARRAY(uint64_t) places; /* for each tensor, its place in shared memory or NOT_SHARED */
    struct extent staged;   /* the part of the staging area that it has; none if there are no bytes */
    uint64_t ends_at_byte;  /* of all that the pipeline has sent, once it is sent; it may be a little more */
    uint64_t reply_bytes;
    uint8_t reply_padding[FRAME_ALIGNMENT];

    bool pushes;
    bool delivered;    /* all of it has been sent at some time, so the push may have been applied */
    bool acknowledged; /* the push has been */
    uint64_t sent_after_step, reply_epoch;

    struct call *next;
    atomic_bool done;
    ps_error error; /* its code is the result */
};

void call_begin(struct call *call, const struct call_type *type, const char *action);
/* Adds a tensor to `sent` or `expected`. False if memory ran out. */
bool call_add_tensor(struct call *call, part_list *list, struct part tensor);
/* Follows those. `control` may be NULL. */
ps_status call_seal(struct call *call, const void *control, ps_error *err);
/* The room that it could use in the staging area, or 0. */
size_t call_staging_bytes(const struct call *call, const struct session *session);
/* Once it is answered: copies its weights out of there. */
void call_unstage(struct call *call, const struct session *session);
/* What to send on the session's connection, given what earlier ones achieved. Copies its gradients to the
 * staging area if it has been given room there. */
struct cursor call_lay_out(struct call *call, struct session *session);
void call_free(struct call *call);
