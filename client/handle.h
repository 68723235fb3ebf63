/* A client's life, from its making to ps_close, and what can be asked of it without the server. */
#pragma once

#include "client/client.h"

/* It connects when its first call needs it to. */
ps_status handle_create(const char *address, const ps_options *options, ps_client **out, ps_error *err);
/* Each public call begins with this. */
ps_status handle_enter(ps_client *client, const char *function, ps_error *err);
