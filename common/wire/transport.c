#include "common/wire/transport.h"

#include <sched.h>
#include <unistd.h>

#include "common/base.h"

/* A few times what a sleep and a wake-up cost. */
#define SPIN_NS (60 * NS_PER_US)
#define WORKING_SPIN_NS (500 * NS_PER_US)
/* A yield that returns sooner than this found no other thread to run. */
#define LONE_YIELD_NS 1000
/* If they usually take longer than this, they lose the core to a thread that computes, which a sleeper would
 * be woken ahead of. Then there is no spinning for a while. */
#define LOST_CORE_NS (1500 * NS_PER_US)
#define CROWDED_NS (250 * NS_PER_MS)
enum { SPINS_BETWEEN_YIELDS = 128, YIELDS_BEFORE_SLEEP = 4 };

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t spin_ns(const struct transport *transport)
{
    return transport->peer_is_working ? WORKING_SPIN_NS : SPIN_NS;
}

/* On a core of its own, a thread spins for a short time, if that has been enough lately. On a shared one it
 * yields a few times instead: the others get their turn, and by its next the peer has usually had one. */
bool transport_spin(struct transport *transport, struct lull *lull)
{
    int64_t now = now_ns();
    if (!lull->since_ns) *lull = (struct lull){.since_ns = now};
    if (now < transport->crowded_until_ns) return false;
    bool spins =
        transport->has_own_core && transport->answers_soon && now - lull->since_ns < spin_ns(transport);
    if (spins && ++lull->spins % SPINS_BETWEEN_YIELDS) {
        relax();
        return true;
    }
    if (!spins && lull->yields++ >= YIELDS_BEFORE_SLEEP) return false;
    sched_yield();
    int64_t away_ns = now_ns() - now;
    transport->has_own_core = away_ns < LONE_YIELD_NS;
    if (transport->has_own_core) return true;
    transport->usual_away_ns += (away_ns - transport->usual_away_ns) / 8;
    if (transport->usual_away_ns > LOST_CORE_NS) transport->crowded_until_ns = now + away_ns + CROWDED_NS;
    return true;
}

void transport_end_lull(struct transport *transport, struct lull *lull)
{
    if (lull->since_ns && lull->yields)
        transport->answers_soon = now_ns() - lull->since_ns < 2 * spin_ns(transport);
    lull->since_ns = 0;
}

bool transport_peer_is_gone(const struct transport *transport)
{
    return sleep_on(transport->fd, POLLRDHUP, -1, 0);
}

void transport_close(struct transport *transport)
{
    struct transport closing = *transport;
    *transport =
        (struct transport){.fd = -1}; /* First, so that a fork never finds a number that is closed. */
    if (closing.fd >= 0 && closing.type->release) closing.type->release(&closing);
    if (closing.fd >= 0) close(closing.fd);
}

bool sleep_on(int fd, short events, int wake_fd, int64_t at_most_ns)
{
    struct timespec timeout = to_timespec(at_most_ns);
    struct pollfd watched[] = {{.fd = fd, .events = events}, {.fd = wake_fd, .events = POLLIN}};
    return ppoll(watched, COUNT_OF(watched), &timeout, NULL) > 0 && watched[0].revents;
}
