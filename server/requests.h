/* What a trainer can ask once it has logged in. */
#pragma once

#include "server/connection.h"

/* Reads and answers one request. False if the connection is over. */
bool requests_serve_one(struct connection *connection);
