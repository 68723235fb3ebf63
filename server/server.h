/* One server: what its trainers' connections and its admin routes share. */
#pragma once

#include "common/wire/token.h"
#include "server/budget.h"
#include "server/checkpointer.h"
#include "store/workers.h"

struct server_options {
    struct token token;
    const char *save_dir; /* NULL for the store's "models" */
    struct checkpointer_options checkpoints;
    uint64_t parallel_elements;
    uint64_t pin_budget, request_budget; /* or AUTOMATIC_BUDGET */
};

enum server_phase { SERVER_LOADING, SERVER_RUNNING, SERVER_STOPPING };

/* What trainers have done with a model. */
struct traffic {
    _Atomic uint64_t pushes, pulls, refused_pushes, bytes_in, bytes_out;
};

struct server {
    struct server_options options;
    struct archive *archive;
    char save_dir[PATH_MAX + 8]; /* absolute */
    int64_t started_ns;
    _Atomic enum server_phase phase;
    _Atomic uint64_t connections, refused_connections;
    struct traffic traffic;
    struct id local_socket;
    pthread_mutex_t scratch_lock;
    struct scratch *scratch;
    struct budget budget;
    struct turn saving, summarising; /* one reader of each kind at a time */

    /* Set by server_load. */
    struct workers *workers;
    struct block_source source;
    struct store *store;
    struct checkpointer *checkpointer;
};

/* The archive outlives the server. server_close follows whatever the result. */
ps_status server_init(struct server *server, const struct server_options *options, struct archive *archive,
                      ps_error *err);
/* Resumes from the newest checkpoint, logs the first line, and moves to SERVER_RUNNING. */
ps_status server_load(struct server *server, const struct backends *backends, struct workers *workers,
                      ps_error *err);
/* Takes the last checkpoint, once every connection and admin request has ended. */
ps_status server_close(struct server *server, ps_error *err);
/* PS_UNAVAILABLE, with the reason, unless it is running. */
ps_status server_check_running(const struct server *server, ps_error *err);
