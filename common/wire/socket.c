#include "common/wire/socket.h"

#include <errno.h>
#include <stddef.h>
#include <sys/socket.h>

static ssize_t outcome(ssize_t moved)
{
    return moved < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : moved;
}

static ssize_t socket_send(struct transport *transport, const struct iovec *parts, size_t count)
{
    if (count == 1) return outcome(send(transport->fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL));
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    return outcome(sendmsg(transport->fd, &message, MSG_NOSIGNAL));
}

static ssize_t socket_receive(struct transport *transport, const struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t got = count == 1 ? recv(transport->fd, parts->iov_base, parts->iov_len, 0)
                             : recvmsg(transport->fd, &message, 0);
    if (got != 0) return outcome(got);
    errno = ECONNRESET;
    return -1;
}

static void socket_sleep(struct transport *transport, short events, int wake_fd, int64_t at_most_ns)
{
    sleep_on(transport->fd, events, wake_fd, at_most_ns);
}

struct transport socket_transport(int fd)
{
    static const struct transport_type type = {"tcp", socket_send, socket_receive, socket_sleep, NULL};
    return (struct transport){.type = &type, .fd = fd};
}
