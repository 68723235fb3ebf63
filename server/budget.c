#include "server/budget.h"

#include <inttypes.h>

#include "common/base.h"
#include "common/memory.h"

void budget_init(struct budget *budget, uint64_t limit)
{
    *budget = (struct budget){
        .limit = limit, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

static struct buffer take_idle(struct budget *budget, size_t at)
{
    struct buffer buffer = budget->idle.items[at];
    array_remove(&budget->idle, at);
    budget->idle_bytes -= buffer.bytes;
    return buffer;
}

/* The one used last among those that fit, as it may still be in the cache. */
static struct buffer reuse(struct budget *budget, size_t bytes)
{
    for (size_t at = budget->idle.count; at--;) {
        size_t size = budget->idle.items[at].bytes;
        if (size >= bytes && size / 2 <= bytes) return take_idle(budget, at);
    }
    return (struct buffer){0};
}

static void shrink_idle_to(struct budget *budget, uint64_t bytes)
{
    while (budget->idle_bytes > bytes) {
        struct buffer buffer = take_idle(budget, 0);
        memory_unmap(buffer.memory, buffer.bytes);
    }
}

static void fit_idle_to_limit(struct budget *budget)
{
    shrink_idle_to(budget, budget->limit - MIN(budget->reserved, budget->limit));
}

static bool has_room(const struct budget *budget, uint64_t bytes)
{
    return bytes > budget->limit ? !budget->oversize_running : budget->reserved + bytes <= budget->limit;
}

static ps_status await_turn(struct budget *budget, uint64_t bytes, struct waiter *waiter, ps_error *err)
{
    typeof(budget->queue) *queue = bytes > budget->limit ? &budget->oversize_queue : &budget->queue;
    if (has_room(budget, bytes) && !queue->count) return PS_OK;
    if (!array_reserve(queue, 1)) return ps_fail_memory(err, "a request");
    /* It cannot stall: holders that keep it waiting too long are cut off. */
    struct wait wait = {.waiter = waiter, .what = "other requests to free memory (--request_budget)"};
    array_append(queue, &wait);
    budget->waiting++;
    ps_status status = PS_OK;
    while (!status && !(has_room(budget, bytes) && queue->items[0] == &wait))
        status = wait_on(&wait, &budget->changed, &budget->lock, err);
    budget->waiting--;
    size_t at = 0;
    while (queue->items[at] != &wait) at++;
    array_remove(queue, at);
    pthread_cond_broadcast(&budget->changed);
    return status;
}

static size_t buffer_size_for(uint64_t bytes)
{
    return round_up(bytes, bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 64 * KIB);
}

ps_status budget_reserve(struct budget *budget, uint64_t buffer_bytes, uint64_t pinned_bytes,
                         struct waiter *waiter, struct reservation *reservation, ps_error *err)
{
    size_t size = buffer_size_for(buffer_bytes);
    uint64_t bytes = size + pinned_bytes;
    pthread_mutex_lock(&budget->lock);
    ps_status status = await_turn(budget, bytes, waiter, err);
    if (!status) {
        *reservation = (struct reservation){.bytes = bytes};
        if (size) reservation->buffer = reuse(budget, size);
        if (bytes > budget->limit)
            budget->oversize_running = true;
        else
            budget->reserved += bytes;
        fit_idle_to_limit(budget);
    }
    pthread_mutex_unlock(&budget->lock);
    if (status || !size || reservation->buffer.memory) return status;
    reservation->buffer = (struct buffer){memory_map(size), size};
    if (reservation->buffer.memory) return PS_OK;
    budget_release(budget, reservation);
    return ps_fail(err, PS_NO_MEMORY, "the server has no memory for a request of %" PRIu64 " bytes",
                   buffer_bytes);
}

void budget_release(struct budget *budget, struct reservation *reservation)
{
    if (!reservation->bytes) return;
    struct buffer buffer = reservation->buffer;
    pthread_mutex_lock(&budget->lock);
    if (reservation->bytes > budget->limit)
        budget->oversize_running = false;
    else
        budget->reserved -= reservation->bytes;
    if (buffer.memory && buffer.bytes <= budget->limit && array_reserve(&budget->idle, 1)) {
        array_append(&budget->idle, buffer);
        budget->idle_bytes += buffer.bytes;
        buffer.memory = NULL;
        fit_idle_to_limit(budget);
    }
    if (budget->waiting) pthread_cond_broadcast(&budget->changed);
    pthread_mutex_unlock(&budget->lock);
    memory_unmap(buffer.memory, buffer.bytes);
    *reservation = (struct reservation){0};
}

uint64_t budget_reserved(struct budget *budget)
{
    pthread_mutex_lock(&budget->lock);
    uint64_t reserved = budget->reserved;
    pthread_mutex_unlock(&budget->lock);
    return reserved;
}

void budget_trim(struct budget *budget)
{
    pthread_mutex_lock(&budget->lock);
    shrink_idle_to(budget, 0);
    pthread_mutex_unlock(&budget->lock);
}

void budget_free(struct budget *budget)
{
    budget_trim(budget);
    array_free(&budget->idle);
    array_free(&budget->queue);
    array_free(&budget->oversize_queue);
}
