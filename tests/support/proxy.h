/* A faulty network between one client and a server on loopback. Clients stay on TCP while it runs. */
#pragma once

#include "tests/support/raw.h"

enum proxy_direction { TO_SERVER, TO_CLIENT };

struct proxy;

struct proxy *proxy_start(const struct fixture *server);
const char *proxy_address(const struct proxy *proxy);
/* For as long as the present connection lasts. */
void proxy_drop_replies(struct proxy *proxy);
void proxy_cut(struct proxy *proxy);
/* Cuts each later connection after a seeded number of bytes, from `least` to `most`, in one direction. */
void proxy_cut_each(struct proxy *proxy, enum proxy_direction direction, uint64_t least, uint64_t most);
unsigned proxy_connections(struct proxy *proxy);
/* The first few kilobytes that went that way. */
struct raw_bytes proxy_transcript(struct proxy *proxy, enum proxy_direction direction);
void proxy_stop(struct proxy *proxy);
