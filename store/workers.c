#include "store/workers.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"

/* Jobs come in bursts, and waking a thread takes as long as a small one does. */
#define SPIN_NS (50 * NS_PER_US)

/* Each thread starts on a share of its own, and then helps with the others'. So two jobs over the same memory
 * give a thread the same part of it, which is then in that thread's cache. */
enum { MAX_SHARES = 32 };

struct job {
    void (*work)(void *context, size_t item);
    void *context;
    size_t count, batch, shares;
    atomic_uint helpers;
    struct {
        _Alignas(64) atomic_size_t taken;
    } share[MAX_SHARES];
};

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t posted, left;
    _Atomic(struct job *) job; /* NULL once it has no items left to take */
    unsigned started, numbered;
    bool stopping;
    pthread_t threads[];
};

#define SPIN_UNTIL(condition) \
    for (int64_t until = now_ns() + SPIN_NS; !(condition) && now_ns() < until;) sched_yield()

static void take_items(struct job *job, size_t thread)
{
    for (size_t turn = 0; turn < job->shares; turn++) {
        size_t share = (thread + turn) % job->shares;
        size_t begin = job->count * share / job->shares, end = job->count * (share + 1) / job->shares;
        for (size_t first; (first = begin + atomic_fetch_add(&job->share[share].taken, job->batch)) < end;)
            for (size_t i = first; i < MIN(first + job->batch, end); i++) job->work(job->context, i);
    }
}

static void withdraw(struct workers *workers, struct job *job)
{
    if (workers->job == job) workers->job = NULL;
}

static void *worker_main(void *argument)
{
    struct workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    size_t number = ++workers->numbered;
    while (!workers->stopping) {
        struct job *job = workers->job;
        if (!job) {
            pthread_cond_wait(&workers->posted, &workers->lock);
            continue;
        }
        job->helpers++;
        pthread_mutex_unlock(&workers->lock);
        take_items(job, number);
        pthread_mutex_lock(&workers->lock);
        withdraw(workers, job);
        if (--job->helpers == 0) pthread_cond_broadcast(&workers->left);
        pthread_mutex_unlock(&workers->lock);
        SPIN_UNTIL(workers->job);
        pthread_mutex_lock(&workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

ps_status workers_start(unsigned threads, struct workers **out, ps_error *err)
{
    struct workers *workers = calloc(1, sizeof *workers + threads * sizeof(pthread_t));
    if (!workers) return ps_fail_memory(err, "worker threads");
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->posted, NULL);
    pthread_cond_init(&workers->left, NULL);
    for (; workers->started + 1 < threads; workers->started++) {
        int failure = pthread_create(&workers->threads[workers->started], NULL, worker_main, workers);
        if (!failure) continue;
        workers_stop(workers);
        return ps_fail(err, PS_NO_MEMORY, "cannot start %u threads: %s", threads, strerror(failure));
    }
    *out = workers;
    return PS_OK;
}

void workers_stop(struct workers *workers)
{
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
    for (unsigned i = 0; i < workers->started; i++) pthread_join(workers->threads[i], NULL);
    free(workers);
}

unsigned workers_threads(const struct workers *workers)
{
    return workers->started + 1;
}

void workers_run(struct workers *workers, size_t count, void (*work)(void *context, size_t item),
                 void *context)
{
    size_t batch = MAX(count / (32 * (size_t)workers_threads(workers)), 1);
    struct job job = {.work = work,
                      .context = context,
                      .count = count,
                      .batch = batch,
                      .shares = MIN(workers_threads(workers), MAX_SHARES)};
    pthread_mutex_lock(&workers->lock);
    workers->job = &job; /* The caller of a job that this displaces finishes it. */
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->posted);

    take_items(&job, 0);

    /* A worker that has not woken by now is not waited for. */
    SPIN_UNTIL(!job.helpers);
    pthread_mutex_lock(&workers->lock);
    withdraw(workers, &job);
    while (job.helpers) pthread_cond_wait(&workers->left, &workers->lock);
    pthread_mutex_unlock(&workers->lock);
}

void workers_run_if_large(struct workers *workers, uint64_t threshold, uint64_t size, size_t count,
                          void (*work)(void *context, size_t item), void *context)
{
    if (threshold && size >= threshold && workers->started)
        workers_run(workers, count, work, context);
    else
        for (size_t i = 0; i < count; i++) work(context, i);
}
