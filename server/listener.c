#include "server/listener.h"

#include <errno.h>
#include <stdio.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/log.h"
#include "common/wire/rings.h"
#include "common/wire/shared_file.h"
#include "common/wire/socket.h"
#include "server/greeting.h"
#include "server/requests.h"

#define THREAD_STACK_BYTES (512 * KIB)

struct peer {
    LIST_ENTRY(peer) link;
    struct listener *listener;
    pthread_t thread;
    struct connection connection;
};

struct listener {
    struct server *server;
    int fd, local_fd; /* Without the local one, which is then -1, clients stay on TCP. */
    pthread_t thread;
    pthread_attr_t attributes;
    atomic_bool stopping;

    pthread_mutex_t lock;
    pthread_cond_t emptied;
    LIST_HEAD(, peer) peers;
    struct peer *ended; /* Each thread that ends joins the one that ended before it. */
};

static void bury(struct peer *peer)
{
    if (peer) pthread_join(peer->thread, NULL);
    free(peer);
}

static void *peer_main(void *argument)
{
    struct peer *peer = argument;
    struct listener *listener = peer->listener;
    bool open = greeting_run(&peer->connection);
    while (open && !listener->stopping) open = requests_serve_one(&peer->connection);

    pthread_mutex_lock(&listener->lock);
    LIST_REMOVE(peer, link);
    pthread_mutex_unlock(&listener->lock);
    connection_close(&peer->connection); /* Unmapping can take long. */
    pthread_mutex_lock(&listener->lock);
    struct peer *earlier = listener->ended;
    listener->ended = peer;
    bool last = --listener->server->connections == 0;
    pthread_cond_signal(&listener->emptied);
    pthread_mutex_unlock(&listener->lock);
    if (last) budget_trim(&listener->server->budget);
    bury(earlier);
    return NULL;
}

static ps_status admit(struct listener *listener, struct peer *peer, ps_error *err)
{
    _Atomic uint64_t *connections = &listener->server->connections;
    if (*connections >= MAX_CONNECTIONS)
        return ps_fail(err, PS_UNAVAILABLE, "the server has %d connections, which is its limit",
                       MAX_CONNECTIONS);
    pthread_mutex_lock(&listener->lock);
    ++*connections; /* Before its thread can answer anyone. */
    int failure = pthread_create(&peer->thread, &listener->attributes, peer_main, peer);
    if (failure)
        --*connections;
    else
        LIST_INSERT_HEAD(&listener->peers, peer, link);
    pthread_mutex_unlock(&listener->lock);
    return failure ? ps_fail(err, PS_UNAVAILABLE, "the server cannot start a thread: %s", strerror(failure))
                   : PS_OK;
}

static void take_connection(struct listener *listener, struct transport transport, const char *from)
{
    struct peer *peer = malloc(sizeof *peer);
    if (!peer) {
        transport_close(&transport);
        return;
    }
    peer->listener = listener;
    ps_error err;
    ps_status status = connection_open(&peer->connection, listener->server, transport, from, &err);
    if (!status && (status = admit(listener, peer, &err)))
        connection_end_request(&peer->connection, status, &err);
    if (!status) return;
    listener->server->refused_connections++;
    log_limited("refused a connection from %s: %s", peer->connection.peer, err.text);
    connection_close(&peer->connection);
    free(peer);
}

/* These two return false, with errno set, if they accepted nothing. */
static bool accept_tcp(struct listener *listener)
{
    struct address from;
    char name[ADDRESS_TEXT_BYTES];
    int fd = tcp_accept(listener->fd, &from);
    if (fd >= 0) take_connection(listener, socket_transport(fd), address_text(&from, name));
    return fd >= 0;
}

static bool accept_local(struct listener *listener)
{
    pid_t from;
    char name[32];
    struct transport transport;
    int fd = local_accept(listener->local_fd, &from);
    if (fd < 0 || rings_open(fd, RING_SERVER, &transport, NULL)) return false;
    snprintf(name, sizeof name, "local process %d", (int)from);
    take_connection(listener, transport, name);
    return true;
}

static void *listener_main(void *argument)
{
    struct listener *listener = argument;
    while (!listener->stopping) {
        struct pollfd sockets[] = {{.fd = listener->fd, .events = POLLIN},
                                   {.fd = listener->local_fd, .events = POLLIN}};
        if (poll(sockets, COUNT_OF(sockets), -1) < 0) continue;
        bool failed =
            (sockets[0].revents && !accept_tcp(listener)) || (sockets[1].revents && !accept_local(listener));
        if (failed && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)) {
            log_limited("cannot accept a connection: %s", strerror(errno));
            usleep(250000);
        }
    }
    return NULL;
}

static void free_listener(struct listener *listener)
{
    if (listener->local_fd >= 0) close(listener->local_fd);
    pthread_attr_destroy(&listener->attributes);
    free(listener);
}

ps_status listener_start(struct server *server, int fd, struct listener **out, ps_error *err)
{
    struct listener *listener = malloc(sizeof *listener);
    if (!listener) return ps_fail_memory(err, "the listener");
    *listener = (struct listener){
        .server = server, .fd = fd, .lock = PTHREAD_MUTEX_INITIALIZER, .emptied = PTHREAD_COND_INITIALIZER};
    listener->local_fd = local_listen(&server->local_socket);
    if (listener->local_fd < 0)
        log_line("clients on this host will use TCP: no local socket: %s", strerror(errno));
    pthread_attr_init(&listener->attributes);
    pthread_attr_setstacksize(&listener->attributes, THREAD_STACK_BYTES);
    if (pthread_create(&listener->thread, NULL, listener_main, listener) == 0) {
        *out = listener;
        return PS_OK;
    }
    free_listener(listener);
    return ps_fail_memory(err, "the listener's thread");
}

void listener_stop(struct listener *listener)
{
    if (!listener) return;
    listener->stopping = true;
    shutdown(listener->fd, SHUT_RDWR);
    pthread_join(listener->thread, NULL);
    pthread_mutex_lock(&listener->lock);
    for (struct peer *peer = LIST_FIRST(&listener->peers); peer; peer = LIST_NEXT(peer, link))
        shutdown(peer->connection.stream.transport.fd, SHUT_RDWR);
    while (listener->server->connections) pthread_cond_wait(&listener->emptied, &listener->lock);
    pthread_mutex_unlock(&listener->lock);
    bury(listener->ended);
    free_listener(listener);
}
