/* The calls in flight to one server: sending and receiving at once, reconnecting, and giving up. One thread
 * works it at a time. */
#pragma once

#include "client/call.h"

enum reply_stage { AWAITING_HEADER, AWAITING_CONTROL, AWAITING_PAYLOAD };

struct call_queue {
    struct call *first, *last;
};

void call_queue_append(struct call_queue *queue, struct call *call);
/* NULL if it is empty. */
struct call *call_queue_take(struct call_queue *queue);

struct pipeline {
    struct session session;
    struct call_queue in_flight; /* replies come in this order */
    struct call_queue finished;  /* for the owner to take */

    struct call *sending; /* NULL if all have been sent */
    uint64_t bytes_sent;
    struct cursor unsent; /* zeroed until it has been laid out */
    /* A call that narrows is sent through the stream's buffer, a run at a time. */
    struct iovec narrowed;

    enum reply_stage stage;
    struct frame reply;
    struct part destination; /* of its header or control message */
    struct cursor unreceived;
    char waiting_for[128]; /* as the server last said */

    struct lull lull;
    int64_t stalled_since_ns; /* 0 while the oldest call is getting further */
    /* Since the oldest call's connection first broke; 0 if it has not. */
    int64_t outage_since_ns, next_attempt_ns, backoff_ns;
    unsigned breaks;
    ps_error outage_cause;
};

void pipeline_add(struct pipeline *pipeline, struct call *call);
/* Moves what can be moved without waiting, and returns whether anything did. */
bool pipeline_pump(struct pipeline *pipeline);
/* For when nothing did. True: pump again at once. */
bool pipeline_spin(struct pipeline *pipeline);
/* Otherwise: sleeps or reconnects, or fails the calls if their deadline has passed. It returns early when
 * `wake_fd` is readable. */
void pipeline_wait(struct pipeline *pipeline, int wake_fd);
/* Back to how it began, but for its session. */
void pipeline_forget_calls(struct pipeline *pipeline);
