/* The admin port. Each connection has a thread, so a long operation holds up no other. */
#pragma once

#include "server/server.h"

struct admin;

/* Takes the listening descriptor on success. */
ps_status admin_start(struct server *server, int fd, bool on_loopback, struct admin **out, ps_error *err);
/* Waits for the requests under way. Accepts NULL. */
void admin_stop(struct admin *admin);
