/* The transport over shared memory: a ring of bytes each way, and a local socket to wake a peer that sleeps
 * and to learn of its death. Neither side trusts what it reads there: it keeps its own positions to itself,
 * bounds the peer's, and copies bytes out before anything looks at them. */
#pragma once

#include <stdatomic.h>

#include "common/error.h"
#include "common/wire/transport.h"

enum { RING_BYTES = 1 << 20 };

enum ring_side { RING_CLIENT, RING_SERVER };

/* What the client's first message brings. Each field has cache lines of its own. */
struct ring_file {
    struct {
        _Alignas(128) _Atomic uint64_t sent;     /* bytes that this side has put in its ring */
        _Alignas(128) _Atomic uint64_t received; /* and taken from the other's */
        _Alignas(128) _Atomic uint32_t awaits;   /* while it sleeps: POLLIN, POLLOUT or both */
    } sides[2];
    _Alignas(4096) uint8_t rings[2][RING_BYTES];
};

/* Both take the socket, also on failure. The server's rings come to life when the client's file arrives. */
ps_status rings_open(int socket, enum ring_side side, struct transport *transport, ps_error *err);

/* The client's heap is one more shared file, whose bytes requests may name instead of carrying them. */

/* Gives it to the server, if it does not have it yet. False if that cannot be done, as over TCP. */
bool rings_share_heap(struct transport *transport, int heap);
/* Maps the heap's first `bytes` for the server. *start lasts until the next call. */
ps_status rings_map_heap(struct transport *transport, uint64_t bytes, char **start, ps_error *err);
