/* Serving a push, a pull, or both at once. */
#pragma once

#include "server/connection.h"

ps_status exchange_serve(struct connection *connection, ps_error *err);
