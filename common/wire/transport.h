/* A connection's bytes, moved without blocking, and the waiting in between. */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

struct transport;

struct transport_type {
    const char *name;
    /* Both return the bytes moved, 0 if there is no room or no data for now, or -1 with errno set. The end
     * of the connection is ECONNRESET. */
    ssize_t (*send)(struct transport *transport, const struct iovec *parts, size_t count);
    ssize_t (*receive)(struct transport *transport, const struct iovec *parts, size_t count);
    /* Sleeps until `events`, POLLIN or POLLOUT or both, may have come, or `wake_fd` is readable. */
    void (*sleep)(struct transport *transport, short events, int wake_fd, int64_t at_most_ns);
    void (*release)(struct transport *transport); /* may be NULL */
};

struct transport {
    const struct transport_type *type;
    int fd; /* a socket; shutting it down ends the connection. -1 if there is none. */
    void *state;

    /* Set by its owner while the peer is busy with megabytes of a pipeline, which is worth a longer spin. */
    bool peer_is_working;
    /* What its waits have been like. */
    bool answers_soon, has_own_core;
    int64_t usual_away_ns, crowded_until_ns;
};

/* A stretch of time in which no byte moved. Starts zeroed. */
struct lull {
    int64_t since_ns;
    unsigned spins, yields;
};

/* Call when nothing moved. True: try again at once, as sleeping would cost more than the likely wait. */
bool transport_spin(struct transport *transport, struct lull *lull);
/* Call when bytes moved. */
void transport_end_lull(struct transport *transport, struct lull *lull);

bool transport_peer_is_gone(const struct transport *transport);
void transport_close(struct transport *transport);

/* poll on two descriptors, either of which may be -1. Returns whether `fd` is ready. */
bool sleep_on(int fd, short events, int wake_fd, int64_t at_most_ns);
