/* Accepts trainers' connections, and gives each a thread. */
#pragma once

#include "server/server.h"

enum { MAX_CONNECTIONS = 4096 };

struct listener;

/* The caller closes `fd` after listener_stop. */
ps_status listener_start(struct server *server, int fd, struct listener **out, ps_error *err);
/* Cuts every connection and waits for its thread. Accepts NULL. */
void listener_stop(struct listener *listener);
