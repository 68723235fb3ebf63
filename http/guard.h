/* Who may use the admin port. */
#pragma once

#include <microhttpd.h>

#include "common/wire/token.h"

/* Refuses what a web page from elsewhere could make a browser send. */
ps_status guard_check_source(struct MHD_Connection *connection, bool on_loopback, ps_error *err);
ps_status guard_check_token(struct MHD_Connection *connection, const struct token *token, ps_error *err);
