#include "common/wire/transport.h"

#include <sched.h>
#include <unistd.h>

#include "common/base.h"

/* A few times what a sleep and a wake-up cost. */
#define SPIN_NS (60 * NS_PER_US)
/* A yield that returns sooner than this found no other thread to run. */
#define LONE_YIELD_NS 1000
/* One that takes longer than this lost the core to a busy thread; a sleeper would have been woken ahead of
 * it. */
#define LOST_CORE_NS (1500 * NS_PER_US)
#define CROWDED_NS (100 * NS_PER_MS)
enum { SPINS_BETWEEN_YIELDS = 128 };

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

bool transport_spin(struct transport *transport, struct lull *lull)
{
    int64_t now = now_ns();
    if (!lull->since_ns) *lull = (struct lull){.since_ns = now};
    if (!transport->answers_soon || now < transport->crowded_until_ns) return false;
    if (now - lull->since_ns > SPIN_NS && (transport->has_own_core || lull->spins > 2)) return false;
    if (++lull->spins % SPINS_BETWEEN_YIELDS && transport->has_own_core) {
        relax();
        return true;
    }
    sched_yield(); /* The peer may be waiting for this very core. */
    int64_t away_ns = now_ns() - now;
    transport->has_own_core = away_ns < LONE_YIELD_NS;
    if (away_ns > LOST_CORE_NS) transport->crowded_until_ns = now + away_ns + CROWDED_NS;
    lull->since_ns += transport->has_own_core ? 0 : away_ns;
    return true;
}

void transport_end_lull(struct transport *transport, struct lull *lull)
{
    if (lull->since_ns &&
        (!transport->answers_soon || lull->spins >= SPINS_BETWEEN_YIELDS || !transport->has_own_core))
        transport->answers_soon = now_ns() - lull->since_ns < 2 * SPIN_NS;
    lull->since_ns = 0;
}

bool transport_peer_is_gone(const struct transport *transport)
{
    return sleep_on(transport->fd, POLLRDHUP, -1, 0);
}

void transport_close(struct transport *transport)
{
    if (transport->fd >= 0 && transport->type->release) transport->type->release(transport);
    if (transport->fd >= 0) close(transport->fd);
    *transport = (struct transport){.fd = -1};
}

bool sleep_on(int fd, short events, int wake_fd, int64_t at_most_ns)
{
    struct timespec timeout = to_timespec(at_most_ns);
    struct pollfd watched[] = {{.fd = fd, .events = events}, {.fd = wake_fd, .events = POLLIN}};
    return ppoll(watched, COUNT_OF(watched), &timeout, NULL) > 0 && watched[0].revents;
}
