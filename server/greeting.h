/* The start of a connection: versions, the token, and what the client needs to know to carry on. */
#pragma once

#include "server/connection.h"

/* False if the peer was refused or left. */
bool greeting_run(struct connection *connection);
