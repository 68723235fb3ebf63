/* Waits that end: whoever waits is asked, every so often, whether it still wants to. */
#pragma once

#include <pthread.h>

#include "common/error.h"

struct waiter {
    int64_t tick_ns;
    /* Called with no lock held. `what` completes "waiting for"; `moving` is false if that has got no
     * further since the last tick. Anything but PS_OK ends the wait. */
    ps_status (*tick)(struct waiter *waiter, const char *what, bool moving, ps_error *err);
};

/* One wait, which may take many wake-ups. */
struct wait {
    struct waiter *waiter; /* NULL waits without end */
    const char *what;
    const _Atomic uint64_t *work_done; /* grows while the awaited work goes on; NULL if it cannot stall */
    int64_t poll_ns;                   /* nonzero if nobody signals the condition */
    int64_t next_tick_ns;
    uint64_t work_seen;
};

/* Like pthread_cond_wait, it may return early, and it lets go of `mutex` meanwhile. */
ps_status wait_on(struct wait *wait, pthread_cond_t *condition, pthread_mutex_t *mutex, ps_error *err);
/* A mutex that is held for long, and so is waited for like anything else. */
struct turn {
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool taken;
};

#define TURN_INIT ((struct turn){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, false})

/* turn_end follows only on success. */
ps_status turn_take(struct turn *turn, struct wait wait, ps_error *err);
void turn_end(struct turn *turn);

/* pthread_cond_wait, until now_ns() reaches `deadline_ns` at the latest. */
void wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns);
