/* The transport over shared memory: a ring of bytes each way, and a local socket to wake a peer that sleeps
 * and to learn of its death. Neither side trusts what it reads there: it keeps its own positions to itself,
 * bounds the peer's, and copies bytes out before anything looks at them. */
#pragma once

#include <stdatomic.h>

#include "common/error.h"
#include "common/wire/transport.h"

enum { RING_BYTES = 1 << 20, STAGING_BYTES = 32 << 20 };

enum ring_side { RING_CLIENT, RING_SERVER };

/* What the client's first message brings. Each field has cache lines of its own. */
struct ring_file {
    struct {
        _Alignas(128) _Atomic uint64_t sent;     /* bytes that this side has put in its ring */
        _Alignas(128) _Atomic uint64_t received; /* and taken from the other's */
        _Alignas(128) _Atomic uint32_t awaits;   /* while it sleeps: POLLIN, POLLOUT or both */
    } sides[2];
    _Alignas(4096) uint8_t rings[2][RING_BYTES];
    uint8_t staging[STAGING_BYTES]; /* the client's to lay tensors out in */
};

/* Both take the socket, also on failure. The server's rings come to life when the client's file arrives. */
ps_status rings_open(int socket, enum ring_side side, struct transport *transport, ps_error *err);

bool rings_carry(const struct transport *transport);

/* A request may name a tensor's place instead of carrying it. Places below STAGING_BYTES are in the staging
 * area; the rest follow on in the client's heap, which is one more shared file. */

/* Gives the heap to the server, if it does not have it yet. False if that cannot be done now. */
bool rings_share_heap(struct transport *transport, int heap);
/* Checks a place that the client named, and maps the heap that far, which may move it. */
ps_status rings_reach(struct transport *transport, uint64_t place, uint64_t bytes, ps_error *err);
/* For a place that has been reached, or the client's own in the staging area. */
void *rings_address(const struct transport *transport, uint64_t place);
