/* The transport over a connected stream socket. */
#pragma once

#include "common/wire/transport.h"

/* Takes the descriptor, which is non-blocking. */
struct transport socket_transport(int fd);
