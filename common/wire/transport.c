#include "common/wire/transport.h"

#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base.h"

/* A few times what a sleep and a wake-up cost. */
#define SPIN_NS (60 * NS_PER_US)

static ssize_t outcome(ssize_t moved)
{
    return moved < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : moved;
}

ssize_t transport_send(struct transport *transport, const struct iovec *parts, size_t count)
{
    if (count == 1) return outcome(send(transport->fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL));
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    return outcome(sendmsg(transport->fd, &message, MSG_NOSIGNAL));
}

ssize_t transport_receive(struct transport *transport, const struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t got = count == 1 ? recv(transport->fd, parts->iov_base, parts->iov_len, 0)
                             : recvmsg(transport->fd, &message, 0);
    if (got != 0) return outcome(got);
    errno = ECONNRESET;
    return -1;
}

bool transport_spin(struct transport *transport, struct lull *lull)
{
    int64_t now = now_ns();
    if (!lull->since_ns) lull->since_ns = now;
    if (!transport->spins || now - lull->since_ns > SPIN_NS) return false;
    sched_yield(); /* The peer may be waiting for this very core. */
    return true;
}

void transport_sleep(struct transport *transport, short events, int wake_fd, int64_t at_most_ns)
{
    struct timespec timeout = to_timespec(at_most_ns);
    struct pollfd watched[] = {{.fd = transport->fd, .events = events}, {.fd = wake_fd, .events = POLLIN}};
    ppoll(watched, COUNT_OF(watched), &timeout, NULL);
}

void transport_end_lull(struct transport *transport, struct lull *lull)
{
    if (lull->since_ns) transport->spins = now_ns() - lull->since_ns < 2 * SPIN_NS;
    lull->since_ns = 0;
}

bool transport_peer_is_gone(const struct transport *transport)
{
    return poll(&(struct pollfd){.fd = transport->fd, .events = POLLRDHUP}, 1, 0) > 0;
}

void transport_close(struct transport *transport)
{
    if (transport->fd >= 0) close(transport->fd);
    *transport = (struct transport){.fd = -1};
}

size_t cursor_gather(const struct cursor *cursor, struct iovec *out, size_t room)
{
    size_t count = MIN(room, (size_t)(cursor->end - cursor->part));
    if (!count) return 0;
    memcpy(out, cursor->part, count * sizeof *out);
    out->iov_base = (char *)out->iov_base + cursor->offset;
    out->iov_len -= cursor->offset;
    return count;
}

size_t cursor_advance(struct cursor *cursor, const void *source, size_t bytes)
{
    size_t done = 0;
    while (done < bytes && cursor->part != cursor->end) {
        size_t run = MIN(bytes - done, cursor->part->iov_len - cursor->offset);
        if (source) memcpy((char *)cursor->part->iov_base + cursor->offset, (const char *)source + done, run);
        done += run;
        cursor->offset += run;
        if (cursor->offset == cursor->part->iov_len) cursor->part++, cursor->offset = 0;
    }
    return done;
}
