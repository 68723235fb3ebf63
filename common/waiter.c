#include "common/waiter.h"

#include "common/base.h"

void wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns)
{
    struct timespec deadline = to_timespec(deadline_ns);
    pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &deadline);
}

ps_status wait_on(struct wait *wait, pthread_cond_t *condition, pthread_mutex_t *mutex, ps_error *err)
{
    int64_t now = now_ns(), tick_ns = wait->waiter ? wait->waiter->tick_ns : 60 * NS_PER_S;
    if (!wait->next_tick_ns) wait->next_tick_ns = now + tick_ns;
    if (now < wait->next_tick_ns) {
        wait_until(condition, mutex, wait->poll_ns ? now + wait->poll_ns : wait->next_tick_ns);
        return PS_OK;
    }
    wait->next_tick_ns = now + tick_ns;
    if (!wait->waiter) return PS_OK;
    /* Offset by one, so that the first tick counts as movement and tells the waiter what it waits for. */
    uint64_t work = wait->work_done ? *wait->work_done + 1 : wait->work_seen + 1;
    bool moving = work != wait->work_seen;
    wait->work_seen = work;
    pthread_mutex_unlock(mutex);
    ps_status status = wait->waiter->tick(wait->waiter, wait->what, moving, err);
    pthread_mutex_lock(mutex);
    return status;
}

ps_status turn_take(struct turn *turn, struct wait wait, ps_error *err)
{
    ps_status status = PS_OK;
    pthread_mutex_lock(&turn->lock);
    while (turn->taken && !status) status = wait_on(&wait, &turn->ended, &turn->lock, err);
    if (!status) turn->taken = true;
    pthread_mutex_unlock(&turn->lock);
    return status;
}

void turn_end(struct turn *turn)
{
    pthread_mutex_lock(&turn->lock);
    turn->taken = false;
    pthread_cond_broadcast(&turn->ended);
    pthread_mutex_unlock(&turn->lock);
}
