#include "cli/bench/ceilings.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/bench/children.h"
#include "cli/bench/report.h"
#include "common/array.h"
#include "common/base.h"
#include "common/files.h"
#include "common/memory.h"
#include "common/optim/loops.h"

#define PIECE_BYTES (256 * KIB)
enum { RING_PIECES = 8, TCP_PIECES_IN_FLIGHT = 4, LEAST_RUNS = 5 };

struct ring {
    _Alignas(128) atomic_size_t filled;
    _Alignas(128) atomic_size_t answered;
    _Alignas(128) char pieces[RING_PIECES][PIECE_BYTES];
};

/* One side's state. */
struct bare {
    enum ceiling ceiling;
    size_t bytes;
    char *arrays[2];
    int socket;
    struct ring *ring;
    size_t pieces_done;
};

enum { GRADIENT, WEIGHTS };

static size_t mapped_bytes(const struct bare *bare)
{
    return round_up(bare->bytes, HUGE_PAGE_BYTES);
}

static bool allocate(struct bare *bare)
{
    for (size_t i = 0; i < COUNT_OF(bare->arrays); i++) {
        float *values = memory_map(mapped_bytes(bare));
        if (!values) return false;
        for (size_t at = 0; at < bare->bytes / sizeof *values; at++) values[at] = 0.25f;
        bare->arrays[i] = (char *)values;
    }
    return true;
}

static size_t piece_at(const struct bare *bare, size_t at)
{
    return MIN(bare->bytes - at, PIECE_BYTES);
}

static void apply(const struct bare *bare, size_t at, const void *gradient, void *echo)
{
    float *weights = (float *)(bare->arrays[WEIGHTS] + at);
    struct update update = {.coefficients = {.kernel = KERNEL_sgd, .scale = 1, .rate = 1e-9f},
                            .count = (uint32_t)(piece_at(bare, at) / sizeof(float)),
                            .gradient = gradient,
                            .from = {weights},
                            .to = {weights},
                            .echo = echo};
    loops_best()->update(&update);
}

static size_t some(ssize_t moved)
{
    return moved > 0 ? (size_t)moved : 0;
}

static void send_all(int socket, const char *data, size_t bytes)
{
    for (size_t at = 0; at < bytes;) at += some(send(socket, data + at, bytes - at, MSG_NOSIGNAL));
}

static void receive_all(int socket, char *data, size_t bytes)
{
    for (size_t at = 0; at < bytes;) at += some(recv(socket, data + at, bytes - at, MSG_DONTWAIT));
}

static void serve_step(struct bare *bare)
{
    char *gradient = bare->arrays[GRADIENT];
    if (bare->ceiling == CEILING_TCP) receive_all(bare->socket, gradient, bare->bytes);
    for (size_t at = 0; at < bare->bytes; at += PIECE_BYTES) {
        if (bare->ceiling == CEILING_SHM) {
            while (bare->ring->filled == bare->pieces_done) {
            }
            char *piece = bare->ring->pieces[bare->pieces_done % RING_PIECES];
            apply(bare, at, piece, piece);
            atomic_store_explicit(&bare->ring->answered, ++bare->pieces_done, memory_order_release);
            continue;
        }
        if (bare->ceiling == CEILING_TCP_PIPELINED) receive_all(bare->socket, gradient, piece_at(bare, at));
        apply(bare, at, bare->ceiling == CEILING_TCP ? gradient + at : gradient, NULL);
        send_all(bare->socket, bare->arrays[WEIGHTS] + at, piece_at(bare, at));
    }
}

static void pipelined_tcp_step(const struct bare *bare)
{
    for (size_t out = 0, in = 0; in < bare->bytes;) {
        if (out < bare->bytes && out - in < TCP_PIECES_IN_FLIGHT * PIECE_BYTES)
            out += some(send(bare->socket, bare->arrays[GRADIENT] + out, piece_at(bare, out),
                             MSG_DONTWAIT | MSG_NOSIGNAL));
        in += some(recv(bare->socket, bare->arrays[WEIGHTS] + in, bare->bytes - in, MSG_DONTWAIT));
    }
}

static void shared_step(struct bare *bare)
{
    struct ring *ring = bare->ring;
    size_t filled = bare->pieces_done;
    for (size_t out = 0, in = 0; in < bare->bytes;) {
        if (out < bare->bytes && filled - bare->pieces_done < RING_PIECES) {
            memcpy(ring->pieces[filled % RING_PIECES], bare->arrays[GRADIENT] + out, piece_at(bare, out));
            atomic_store_explicit(&ring->filled, ++filled, memory_order_release);
            out += PIECE_BYTES;
        }
        if (ring->answered == bare->pieces_done) continue;
        memcpy(bare->arrays[WEIGHTS] + in, ring->pieces[bare->pieces_done++ % RING_PIECES],
               piece_at(bare, in));
        in += PIECE_BYTES;
    }
}

static void step(struct bare *bare)
{
    switch (bare->ceiling) {
    case CEILING_TCP:
        send_all(bare->socket, bare->arrays[GRADIENT], bare->bytes);
        receive_all(bare->socket, bare->arrays[WEIGHTS], bare->bytes);
        break;
    case CEILING_TCP_PIPELINED: pipelined_tcp_step(bare); break;
    case CEILING_SHM: shared_step(bare); break;
    case CEILING_COPY: memcpy(bare->arrays[WEIGHTS], bare->arrays[GRADIENT], bare->bytes); break;
    }
}

static bool connect_pair(int *client, int *server)
{
    struct address address = {"127.0.0.1", 0};
    int listener;
    if (tcp_listen(&(struct address){"127.0.0.1", 0}, true, &listener, &address, NULL)) return false;
    bool dialled = tcp_dial(&address, now_ns() + NS_PER_S, client, NULL) == PS_OK;
    poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 1000);
    *server = dialled ? tcp_accept(listener, &address) : -1;
    close(listener);
    return *server >= 0 && fcntl(*client, F_SETFL, 0) == 0 && fcntl(*server, F_SETFL, 0) == 0;
}

/* In a child, whose exit frees everything and ends its peer. */
static double time_steps(struct bare bare, double seconds)
{
    int server_socket = -1;
    bool over_tcp = bare.ceiling == CEILING_TCP || bare.ceiling == CEILING_TCP_PIPELINED;
    if (over_tcp && !connect_pair(&bare.socket, &server_socket)) return 0;
    if (bare.ceiling == CEILING_SHM && !(bare.ring = child_shared_memory(sizeof *bare.ring))) return 0;
    pid_t peer = over_tcp || bare.ring ? child_fork() : 1;
    if (peer < 0 || !allocate(&bare)) return 0;
    if (peer == 0)
        for (bare.socket = server_socket;;) serve_step(&bare);
    step(&bare);
    ARRAY(double) times = {0};
    int64_t start = now_ns(), end = start + (int64_t)(seconds * 1e9);
    while ((start < end || times.count < LEAST_RUNS) && array_reserve(&times, 1)) {
        start = now_ns();
        step(&bare);
        array_append(&times, to_seconds(now_ns() - start));
    }
    if (over_tcp || bare.ring) child_end(peer, SIGKILL);
    double median = quantile(times.items, times.count, 0.5);
    array_free(&times);
    return median;
}

double ceiling_measure(enum ceiling ceiling, size_t bytes, double seconds)
{
    double *shared = child_shared_memory(sizeof *shared);
    if (!shared) return 0;
    pid_t child = child_fork();
    if (child == 0) {
        alarm((unsigned)seconds +
              120); /* The loops have no way to fail, so a lost peer would spin for ever. */
        *shared = time_steps((struct bare){.ceiling = ceiling, .bytes = bytes}, seconds);
        _exit(0);
    }
    double median = child_end(child, 0) ? *shared : 0;
    memory_unmap(shared, sizeof *shared);
    return median;
}

static double time_write(const char *folder, size_t bytes)
{
    enum { RUN = 8 << 20, SOURCE = 12 * RUN };
    char path[PATH_MAX], *source = memory_map(SOURCE);
    if (!source) return 0;
    memset(source, 1, SOURCE);
    snprintf(path, sizeof path, "%s/ceiling", folder);
    int64_t start = now_ns();
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), failure = fd < 0;
    for (size_t at = 0; at < bytes && !failure; at += RUN)
        failure = file_write_all(fd, source + at % SOURCE, MIN(bytes - at, RUN));
    if (!failure) failure = fdatasync(fd);
    double seconds = to_seconds(now_ns() - start);
    if (fd >= 0) close(fd);
    unlink(path);
    memory_unmap(source, SOURCE);
    return failure ? 0 : seconds;
}

/* The best, because a write into memory and disk blocks that a virtual machine has not yet used is far
 * slower. */
double ceiling_write(const char *folder, size_t bytes)
{
    double best = time_write(folder, bytes);
    for (int again = 0; again < 2; again++) best = fmin(best, time_write(folder, bytes));
    return best;
}
