/* A handle, as its threads share it. Whichever thread is waiting works the pipeline, so that a blocking call
 * costs no hand-off; a thread of the library's own takes over while none is. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "client/pipeline.h"

struct ps_request {
    struct call call;
    ps_client *client;
    LIST_ENTRY(ps_request) link;
    struct arena arena; /* for building its control message */
};

struct ps_client {
    struct pipeline pipeline;   /* belongs to the driver */
    atomic_bool needs_identity; /* it was inherited by a forked child, which has not used it yet */
    LIST_ENTRY(ps_client) link;
    int wake_fd; /* ends the driver's sleep */

    pthread_mutex_t lock;
    pthread_cond_t changed, work_arrived;
    struct call_queue submitted; /* for the driver to take */
    atomic_bool driver_wanted;   /* something was submitted, or a caller wants to drive */
    bool has_driver, driver_sleeps;
    unsigned waiting_callers;
    uint64_t last_sequence, finished_sequence; /* calls finish in order */
    uint64_t drives;
    LIST_HEAD(, ps_request) requests, spare_requests;

    pthread_t helper;
    bool has_helper, helper_parked, closing;
};

/* Queues the call, which goes on without client_wait. */
ps_status client_start(ps_client *client, struct call *call, ps_error *err);
/* Returns the call's result. */
ps_status client_wait(ps_client *client, struct call *call, ps_error *err);
/* Queues the call and waits for it. */
ps_status client_run(ps_client *client, struct call *call, ps_error *err);
/* Moves what can be moved without waiting, if no other thread is doing so. */
void client_nudge(ps_client *client);

/* NULL if memory ran out. */
ps_request *client_take_request(ps_client *client);
void client_return_request(ps_request *request);

/* For closing: waits for every call, and ends the library's thread. */
void client_drain(ps_client *client);
void client_free_requests(ps_client *client);
