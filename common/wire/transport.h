/* A connection's bytes, moved without blocking, and the waiting in between. */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

struct transport {
    int fd;
    bool spins; /* the last wait was short, so the next may be too */
};

/* Both return the bytes moved, 0 if there is no room or no data for now, or -1 with errno set. The end of
 * the connection is ECONNRESET. */
ssize_t transport_send(struct transport *transport, const struct iovec *parts, size_t count);
ssize_t transport_receive(struct transport *transport, const struct iovec *parts, size_t count);

/* A stretch of time in which no byte moved. Starts zeroed. */
struct lull {
    int64_t since_ns;
};

/* Call when nothing moved. True: try again at once, as sleeping would cost more than the likely wait. */
bool transport_spin(struct transport *transport, struct lull *lull);
/* Otherwise call this, with POLLIN, POLLOUT or both. It may return early, and does when `wake_fd`, unless
 * that is -1, is readable. */
void transport_sleep(struct transport *transport, short events, int wake_fd, int64_t at_most_ns);
/* Call when bytes moved. */
void transport_end_lull(struct transport *transport, struct lull *lull);

bool transport_peer_is_gone(const struct transport *transport);
void transport_close(struct transport *transport);

/* A position in a list of parts, which it does not change. */
struct cursor {
    const struct iovec *part, *end;
    size_t offset;
};

/* Appends up to `room` of the remaining parts to `out`, and returns how many. */
size_t cursor_gather(const struct cursor *cursor, struct iovec *out, size_t room);
/* Moves on by up to `bytes`, first copying them from `source` unless it is NULL. Returns how many. */
size_t cursor_advance(struct cursor *cursor, const void *source, size_t bytes);
