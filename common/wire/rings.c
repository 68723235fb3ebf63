#include "common/wire/rings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base.h"
#include "common/wire/shared_file.h"

/* Progress is published this often, so that both sides copy at once. */
#define RUN_BYTES (64 * KIB)
#define HEAP_MAP_UNIT (256 * MIB)
enum { MESSAGES_AT_ONCE = 16 };

struct rings {
    enum ring_side side;
    struct ring_file *file; /* NULL until the server has been sent it */
    uint64_t sent, received;
    uint64_t peer_received; /* as last seen */
    int failure;            /* an errno, once the peer has gone or broken the rules */

    bool heap_shared;
    int heap;
    char *heap_start;
    size_t heap_mapped;
};

static struct ring_file *map_rings(int fd)
{
    void *file = shared_file_size(fd) == sizeof(struct ring_file)
                     ? mmap(NULL, sizeof(struct ring_file), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                     : MAP_FAILED;
    return file == MAP_FAILED ? NULL : file;
}

/* The client's first file is the rings, and its second the heap. */
static void take_file(struct rings *rings, int fd)
{
    if (rings->side == RING_SERVER && rings->file && rings->heap < 0) {
        rings->heap = fd;
        return;
    }
    bool expected = !rings->file;
    if (expected) rings->file = map_rings(fd);
    if (!expected || !rings->file) rings->failure = EPROTO;
    close(fd);
}

static void read_messages(struct transport *transport)
{
    struct rings *rings = transport->state;
    for (int i = 0, got = 1, file; i < MESSAGES_AT_ONCE && got > 0 && !rings->failure; i++) {
        got = local_receive(transport->fd, &file);
        if (got < 0) rings->failure = errno;
        if (file >= 0) take_file(rings, file);
    }
}

/* The store before this and the load in it are both sequentially consistent, as are the sleeper's, so one of
 * the two sides sees the other's. */
static void wake_peer(struct transport *transport, uint32_t event)
{
    struct rings *rings = transport->state;
    _Atomic uint32_t *awaits = &rings->file->sides[!rings->side].awaits;
    if (*awaits & event && atomic_exchange(awaits, 0)) local_send(transport->fd, -1);
}

static uint64_t bounded(struct rings *rings, uint64_t bytes)
{
    if (bytes <= RING_BYTES) return bytes;
    rings->failure = EPROTO;
    return 0;
}

static uint64_t room(struct rings *rings)
{
    /* The peer's line is read seldom, so that it seldom leaves the peer's cache. */
    if (rings->sent - rings->peer_received > RING_BYTES - RUN_BYTES)
        rings->peer_received = rings->file->sides[!rings->side].received;
    return bounded(rings, RING_BYTES - (rings->sent - rings->peer_received));
}

static uint64_t arrived(struct rings *rings)
{
    return bounded(rings, rings->file->sides[!rings->side].sent - rings->received);
}

static void publish(struct transport *transport, bool sending)
{
    struct rings *rings = transport->state;
    if (sending)
        rings->file->sides[rings->side].sent = rings->sent;
    else
        rings->file->sides[rings->side].received = rings->received;
    wake_peer(transport, sending ? POLLIN : POLLOUT);
}

static inline ssize_t copy(struct transport *transport, const struct iovec *parts, size_t count, bool sending)
{
    struct rings *rings = transport->state;
    /* What a peer sent before it went can still be read. */
    size_t limit = !rings->file || (sending && rings->failure) ? 0 : sending ? room(rings) : arrived(rings);
    if (!limit) {
        errno = rings->failure;
        return rings->failure ? -1 : 0;
    }
    uint8_t *ring = rings->file->rings[sending ? rings->side : !rings->side];
    uint64_t *position = sending ? &rings->sent : &rings->received;
    size_t moved = 0, published = 0;
    for (size_t i = 0, offset = 0; i < count && moved < limit;) {
        size_t at = *position % RING_BYTES;
        size_t run = MIN(MIN(parts[i].iov_len - offset, limit - moved), MIN(RING_BYTES - at, RUN_BYTES));
        char *own = (char *)parts[i].iov_base + offset;
        memcpy(sending ? (void *)(ring + at) : own, sending ? own : (void *)(ring + at), run);
        *position += run, moved += run, offset += run;
        if (offset == parts[i].iov_len) i++, offset = 0;
        if (moved - published < RUN_BYTES) continue;
        publish(transport, sending);
        published = moved;
    }
    if (moved != published) publish(transport, sending);
    return (ssize_t)moved;
}

static ssize_t rings_send(struct transport *transport, const struct iovec *parts, size_t count)
{
    return copy(transport, parts, count, true);
}

static ssize_t rings_receive(struct transport *transport, const struct iovec *parts, size_t count)
{
    return copy(transport, parts, count, false);
}

static void rings_sleep(struct transport *transport, short events, int wake_fd, int64_t at_most_ns)
{
    struct rings *rings = transport->state;
    _Atomic uint32_t *awaits = rings->file ? &rings->file->sides[rings->side].awaits : NULL;
    if (awaits) *awaits = (uint32_t)events;
    bool ready = awaits && ((events & POLLIN && arrived(rings)) || (events & POLLOUT && room(rings)));
    if (!ready && !rings->failure && sleep_on(transport->fd, POLLIN, wake_fd, at_most_ns))
        read_messages(transport);
    if (awaits) atomic_store_explicit(awaits, 0, memory_order_relaxed);
}

static void rings_release(struct transport *transport)
{
    struct rings *rings = transport->state;
    if (rings->file) munmap(rings->file, sizeof *rings->file);
    if (rings->heap_start) munmap(rings->heap_start, rings->heap_mapped);
    if (rings->heap >= 0) close(rings->heap);
    free(rings);
}

static const struct transport_type rings_type = {"shm", rings_send, rings_receive, rings_sleep,
                                                 rings_release};

ps_status rings_open(int socket, enum ring_side side, struct transport *transport, ps_error *err)
{
    struct rings *rings = malloc(sizeof *rings);
    if (!rings) {
        close(socket);
        return ps_fail_memory(err, "a connection");
    }
    *rings = (struct rings){.side = side, .heap = -1};
    *transport = (struct transport){.type = &rings_type, .fd = socket, .state = rings};
    if (side == RING_SERVER) return PS_OK;
    int fd = shared_file_create("pserver-rings", sizeof(struct ring_file));
    if (fd >= 0) rings->file = map_rings(fd);
    bool sent = rings->file && local_send(socket, fd) == 0;
    ps_status status =
        sent ? PS_OK : ps_fail(err, PS_UNAVAILABLE, "cannot share memory: %s", strerror(errno));
    if (fd >= 0) close(fd);
    if (status) transport_close(transport);
    return status;
}

bool rings_carry(const struct transport *transport)
{
    return transport->type == &rings_type;
}

bool rings_share_heap(struct transport *transport, int heap)
{
    struct rings *rings = transport->state;
    if (!rings->heap_shared) rings->heap_shared = local_send(transport->fd, heap) == 0;
    return rings->heap_shared;
}

static ps_status map_heap(struct transport *transport, uint64_t bytes, ps_error *err)
{
    struct rings *rings = transport->state;
    /* It was sent before the request, behind at most a socket's worth of wake-ups. */
    for (int i = 0; rings->heap < 0 && i < 64; i++) read_messages(transport);
    if (rings->heap < 0)
        return ps_fail(err, PS_PROTOCOL, "a request names the client's heap, and none was shared");
    off_t size = shared_file_size(rings->heap);
    if (size < 0)
        return ps_fail(err, PS_PROTOCOL, "the client's heap is not a memfd that is sealed against shrinking");
    if (bytes > (uint64_t)size)
        return ps_fail(err, PS_PROTOCOL,
                       "a tensor ends at byte %" PRIu64 " of the client's heap, which has %" PRIu64, bytes,
                       (uint64_t)size);
    size_t mapped = MIN(round_up(MAX(bytes, 2 * rings->heap_mapped), HEAP_MAP_UNIT), (uint64_t)size);
    void *moved = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, rings->heap, 0);
    if (moved == MAP_FAILED)
        return ps_fail(err, PS_NO_MEMORY, "the server cannot map shared memory: %s", strerror(errno));
    if (rings->heap_start) munmap(rings->heap_start, rings->heap_mapped);
    madvise(moved, mapped, MADV_DONTDUMP);
    rings->heap_start = moved;
    rings->heap_mapped = mapped;
    return PS_OK;
}

ps_status rings_reach(struct transport *transport, uint64_t place, uint64_t bytes, ps_error *err)
{
    if (!rings_carry(transport)) return ps_fail(err, PS_PROTOCOL, "a request over TCP names shared memory");
    if (place % sizeof(float) || place > INT64_MAX ||
        (place < STAGING_BYTES && place + bytes > STAGING_BYTES))
        return ps_fail(err, PS_PROTOCOL,
                       "a tensor of %" PRIu64 " bytes lies at byte %" PRIu64
                       " of the shared memory, expected a multiple of 4, within the staging area or the heap",
                       bytes, place);
    const struct rings *rings = transport->state;
    uint64_t end = place + MAX(bytes, 1);
    return end <= STAGING_BYTES + rings->heap_mapped ? PS_OK : map_heap(transport, end - STAGING_BYTES, err);
}

void *rings_address(const struct transport *transport, uint64_t place)
{
    const struct rings *rings = transport->state;
    return place < STAGING_BYTES ? (char *)rings->file->staging + place
                                 : rings->heap_start + (place - STAGING_BYTES);
}
