/* A second model, in memory only, that lasts while its clients stay connected. It lets `pserver bench` load a
 * server without touching the model that the server is there for. There is one at a time. */
#pragma once

#include "server/server.h"

struct scratch {
    struct id name;
    unsigned users; /* under the server's scratch_lock */
    struct block_source source;
    struct store *store;
    struct traffic traffic;
};

/* Makes it if it is not there. PS_UNAVAILABLE while one of another name is. */
ps_status scratch_join(struct server *server, const struct id *name, struct scratch **out, ps_error *err);
/* Accepts NULL. */
void scratch_leave(struct server *server, struct scratch *scratch);
