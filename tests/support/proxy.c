#include "tests/support/proxy.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/wire/tcp.h"

enum { POLL_MS = 2, TRANSCRIPT_BYTES = 8192 };

struct lane {
    int from, to;
    uint64_t allowance;
    uint8_t buffer[65536];
    size_t start, end;
    uint8_t transcript[TRANSCRIPT_BYTES];
    size_t recorded;
};

struct proxy {
    int listener;
    const char *address;
    struct address server;
    pthread_t thread;
    atomic_bool stopping, dropping, cutting;
    atomic_uint connections;
    struct lane lanes[2];
    bool replies_outlive_cut;

    pthread_mutex_t lock; /* guards the transcripts and what follows */
    enum proxy_direction cut_direction;
    uint64_t least, most, seed;
};

static void record(struct proxy *proxy, struct lane *lane)
{
    pthread_mutex_lock(&proxy->lock);
    size_t size = MIN(lane->end, TRANSCRIPT_BYTES - lane->recorded);
    memcpy(lane->transcript + lane->recorded, lane->buffer, size);
    lane->recorded += size;
    pthread_mutex_unlock(&proxy->lock);
}

/* False when the connection is over. */
static bool advance(struct proxy *proxy, struct lane *lane)
{
    if (!lane->allowance) return true;
    if (lane->start == lane->end) {
        ssize_t got = recv(lane->from, lane->buffer, MIN(sizeof lane->buffer, lane->allowance), MSG_DONTWAIT);
        if (got <= 0) return got < 0 && errno == EAGAIN;
        if (proxy->dropping && lane == &proxy->lanes[TO_CLIENT]) return true;
        lane->start = 0;
        lane->end = (size_t)got;
        record(proxy, lane);
    }
    ssize_t sent =
        send(lane->to, lane->buffer + lane->start, lane->end - lane->start, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    lane->start += (size_t)sent;
    lane->allowance -= (size_t)sent;
    if (lane->allowance) return true;
    /* Otherwise no reply could ever reach a client that sends more than the allowance at once. */
    return proxy->replies_outlive_cut && lane == &proxy->lanes[TO_SERVER] && shutdown(lane->to, SHUT_WR) == 0;
}

static struct pollfd awaited(const struct lane *lane)
{
    if (!lane->allowance) return (struct pollfd){.fd = -1};
    return lane->start == lane->end ? (struct pollfd){lane->from, POLLIN, 0}
                                    : (struct pollfd){lane->to, POLLOUT, 0};
}

static void relay(struct proxy *proxy, int client, int server)
{
    struct lane *up = &proxy->lanes[TO_SERVER], *down = &proxy->lanes[TO_CLIENT];
    up->from = down->to = client;
    up->to = down->from = server;
    up->start = up->end = down->start = down->end = 0;
    up->allowance = down->allowance = UINT64_MAX;
    pthread_mutex_lock(&proxy->lock);
    if (proxy->most)
        proxy->lanes[proxy->cut_direction].allowance =
            proxy->least + random_next(&proxy->seed) % (proxy->most - proxy->least + 1);
    pthread_mutex_unlock(&proxy->lock);
    proxy->dropping = false;
    proxy->replies_outlive_cut = proxy->connections++ % 2;
    while (!proxy->stopping && !proxy->cutting && advance(proxy, up) && advance(proxy, down))
        poll((struct pollfd[]){awaited(up), awaited(down)}, 2, POLL_MS);
}

static void *proxy_main(void *argument)
{
    struct proxy *proxy = argument;
    while (!proxy->stopping) {
        proxy->cutting = false;
        if (poll(&(struct pollfd){proxy->listener, POLLIN, 0}, 1, POLL_MS) <= 0) continue;
        int client = tcp_accept(proxy->listener, &(struct address){0}), server;
        if (client < 0) continue;
        if (tcp_dial(&proxy->server, now_ns() + 60 * NS_PER_S, &server, NULL) == PS_OK) {
            relay(proxy, client, server);
            close(server);
        }
        close(client);
    }
    return NULL;
}

struct proxy *proxy_start(const struct fixture *server)
{
    raw_force_tcp();
    /* Not scratch memory: after a failed test the thread is still running. */
    struct proxy *proxy = calloc(1, sizeof *proxy);
    assert_non_null(proxy);
    unsigned port;
    proxy->listener = raw_listen(&port);
    proxy->address = text_of("127.0.0.1:%u", port);
    proxy->server = (struct address){.host = "127.0.0.1", .port = (uint16_t)server->port};
    pthread_mutex_init(&proxy->lock, NULL);
    assert_int_equal(pthread_create(&proxy->thread, NULL, proxy_main, proxy), 0);
    return proxy;
}

const char *proxy_address(const struct proxy *proxy)
{
    return proxy->address;
}

void proxy_drop_replies(struct proxy *proxy)
{
    proxy->dropping = true;
}

void proxy_cut(struct proxy *proxy)
{
    proxy->cutting = true;
    EVENTUALLY(!proxy->cutting);
}

void proxy_cut_each(struct proxy *proxy, enum proxy_direction direction, uint64_t least, uint64_t most)
{
    pthread_mutex_lock(&proxy->lock);
    proxy->cut_direction = direction;
    proxy->least = least;
    proxy->most = most;
    pthread_mutex_unlock(&proxy->lock);
    proxy_cut(proxy);
}

unsigned proxy_connections(struct proxy *proxy)
{
    return proxy->connections;
}

struct raw_bytes proxy_transcript(struct proxy *proxy, enum proxy_direction direction)
{
    struct raw_bytes bytes = {scratch_memory(TRANSCRIPT_BYTES), 0};
    pthread_mutex_lock(&proxy->lock);
    bytes.size = proxy->lanes[direction].recorded;
    memcpy(bytes.data, proxy->lanes[direction].transcript, bytes.size);
    pthread_mutex_unlock(&proxy->lock);
    return bytes;
}

void proxy_stop(struct proxy *proxy)
{
    proxy->stopping = true;
    pthread_join(proxy->thread, NULL);
    close(proxy->listener);
    free(proxy);
    raw_restore_transport();
}
