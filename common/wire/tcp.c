#include "common/wire/tcp.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"
#include "common/text.h"

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

static bool parse_port(const char *text, size_t length, uint16_t *port)
{
    if (!length || length > 5 || strspn(text, "0123456789") < length) return false;
    unsigned long number = strtoul(text, NULL, 10);
    *port = (uint16_t)number;
    return number && number <= UINT16_MAX;
}

ps_status address_parse(const char *text, uint16_t default_port, struct address *address, ps_error *err)
{
    size_t length = strlen(text);
    const char *host = text_trim(text, &length), *end = host + length;
    bool bracketed = length && *host == '[';
    const char *host_end = memchr(host, bracketed ? ']' : ':', length);
    bool valid = host_end || !bracketed;
    const char *rest = host_end ? host_end + bracketed : end;
    host += bracketed;
    size_t host_length = (size_t)((host_end ? host_end : end) - host);
    *address = (struct address){.port = default_port};
    valid = valid && host_length && host_length < sizeof address->host &&
            (rest == end || (*rest == ':' && parse_port(rest + 1, (size_t)(end - rest - 1), &address->port)));
    if (valid) memcpy(address->host, host, host_length);
    if (valid && !strpbrk(address->host, " \t\r\n/,@")) return PS_OK;
    return ps_fail(err, PS_INVALID, "got the address '%.200s', expected HOST:PORT or [IPV6]:PORT%s", text,
                   strchr(text, ',') ? " of a single server" : "");
}

const char *address_text(const struct address *address, char text[ADDRESS_TEXT_BYTES])
{
    bool ipv6 = strchr(address->host, ':') != NULL;
    snprintf(text, ADDRESS_TEXT_BYTES, "%s%s%s:%u", ipv6 ? "[" : "", address->host, ipv6 ? "]" : "",
             address->port);
    return text;
}

bool address_is_loopback(const struct address *address)
{
    uint8_t v4[4];
    struct in6_addr v6;
    if (inet_pton(AF_INET, address->host, v4) == 1) return v4[0] == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, address->host, &v6) == 1)
        return IN6_IS_ADDR_LOOPBACK(&v6) || (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
    return strcasecmp(address->host, "localhost") == 0 || strcasecmp(address->host, "localhost.") == 0;
}

static struct address in_numbers(const void *socket_address, socklen_t length)
{
    struct address address = {.host = "?"};
    char port[8] = "0";
    getnameinfo(socket_address, length, address.host, sizeof address.host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    address.port = (uint16_t)strtoul(port, NULL, 10);
    return address;
}

static ps_status resolve(const struct address *address, struct addrinfo **found, ps_error *err)
{
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(address->host, port, &hints, found);
    if (!failure && *found) return PS_OK;
    return ps_fail(err, PS_UNAVAILABLE, "cannot resolve '%s': %s", address->host, gai_strerror(failure));
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Keep-alives free what a vanished host leaves behind, in about two minutes. */
static void tune(int fd)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 6);
}

static struct address local_address(int fd)
{
    struct sockaddr_storage local;
    socklen_t length = sizeof local;
    if (getsockname(fd, (struct sockaddr *)&local, &length) != 0) length = 0;
    return in_numbers(&local, length);
}

static ps_status listen_on(const struct addrinfo *where, int *out, struct address *bound, ps_error *err)
{
    int fd = socket(where->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (fd >= 0) set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (fd >= 0 && bind(fd, where->ai_addr, where->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0) {
        *bound = local_address(fd);
        *out = fd;
        return PS_OK;
    }
    int failure = errno;
    if (fd >= 0) close(fd);
    char text[ADDRESS_TEXT_BYTES];
    ps_status status = failure == EADDRINUSE ? PS_IN_USE : PS_IO;
    return ps_fail(err, status, "cannot listen on %s: %s", address_text(bound, text), strerror(failure));
}

ps_status tcp_listen(const struct address *address, bool loopback_only, int *fd, struct address *bound,
                     ps_error *err)
{
    struct addrinfo *found;
    ps_status status = resolve(address, &found, err);
    if (status) return status;
    /* Of a name's addresses, IPv4 is the one that most clients try. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *each = found; each; each = each->ai_next)
        if (each->ai_family == AF_INET && chosen->ai_family != AF_INET) chosen = each;
    *bound = in_numbers(chosen->ai_addr, chosen->ai_addrlen);
    if (loopback_only && !address_is_loopback(bound))
        status = ps_fail(err, PS_DENIED, "%s is not a loopback address", address->host);
    else
        status = listen_on(chosen, fd, bound, err);
    freeaddrinfo(found);
    return status;
}

int tcp_accept(int listener, struct address *peer)
{
    struct sockaddr_storage from;
    socklen_t length = sizeof from;
    int fd = accept4(listener, (struct sockaddr *)&from, &length, SOCKET_FLAGS);
    if (fd < 0) return -1;
    tune(fd);
    *peer = in_numbers(&from, length);
    return fd;
}

/* Returns 0 or an errno. */
static int connect_by(int fd, const struct addrinfo *where, int64_t deadline_ns)
{
    if (connect(fd, where->ai_addr, where->ai_addrlen) != 0 && errno != EINPROGRESS) return errno;
    for (int ready = -1; ready < 0;) {
        struct timespec left = to_timespec(MAX(deadline_ns - now_ns(), NS_PER_MS));
        ready = ppoll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, &left, NULL);
        if (ready == 0) return ETIMEDOUT;
        if (ready < 0 && errno != EINTR) return errno;
    }
    int failure = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof failure}) != 0) return errno;
    if (failure) return failure;
    /* Dialling a local port that nobody holds can, by chance, connect the socket to itself. */
    struct address local = local_address(fd), remote = in_numbers(where->ai_addr, where->ai_addrlen);
    if (local.port != remote.port || strcmp(local.host, remote.host) != 0) return 0;
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    return ECONNREFUSED;
}

ps_status tcp_dial(const struct address *address, int64_t deadline_ns, int *fd, ps_error *err)
{
    struct addrinfo *found;
    ps_status status = resolve(address, &found, err);
    if (status) return status;
    int failure = ENOENT;
    for (const struct addrinfo *each = found; each && failure; each = each->ai_next) {
        int64_t now = now_ns(), share = (deadline_ns - now) / (each->ai_next ? 2 : 1);
        *fd = socket(each->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0);
        failure = *fd < 0 ? errno : connect_by(*fd, each, now + share);
        if (failure && *fd >= 0) close(*fd);
    }
    freeaddrinfo(found);
    if (failure) return ps_fail(err, PS_UNAVAILABLE, "%s", strerror(failure));
    tune(*fd);
    return PS_OK;
}
