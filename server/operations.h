/* What operators can ask of the whole model. Each needs a server that is running. */
#pragma once

#include "server/server.h"

/* PS_OK if the server can take pushes and make them durable; otherwise why not. */
ps_status operation_check_ready(struct server *server, ps_error *err);
/* Returns when every change so far is durable. */
ps_status operation_checkpoint(struct server *server, struct waiter *waiter, struct checkpoint_report *report,
                               ps_error *err);

struct saved {
    char path[2 * PATH_MAX + 32];
    uint64_t step, bytes;
    size_t tensors;
};

/* Writes NAME/model.safetensors under the save folder, which `name` cannot leave. */
ps_status operation_save(struct server *server, struct waiter *waiter, const char *name, bool overwrite,
                         struct saved *saved, ps_error *err);

struct layer {
    const struct spec *spec;
    uint64_t version;
    struct summary value;
    struct gradient_sample gradient;
};

/* Calls `visit` for each parameter, all at one step; false means that memory ran out. */
ps_status operation_visit_layers(struct server *server, struct waiter *waiter,
                                 bool (*visit)(void *context, const struct layer *layer), void *context,
                                 uint64_t *step, ps_error *err);
