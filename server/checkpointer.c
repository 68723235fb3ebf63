#include "server/checkpointer.h"

#include <inttypes.h>
#include <malloc.h>

#include "common/log.h"
#include "server/retention.h"

#define SHORTEST_DELAY_NS (5 * NS_PER_S)
#define LONGEST_DELAY_NS (600 * NS_PER_S)
/* Waiting this many times as long as a checkpoint takes leaves checkpoints 2% of the time. */
#define DELAY_PER_DURATION 50
#define DEFAULT_KEEP 2
#define NEVER INT64_MAX

struct checkpointer {
    struct archive *archive;
    struct store *store;
    struct checkpointer_options options;
    struct base base;
    pthread_t thread;
    atomic_bool has_change; /* since the last snapshot */

    pthread_mutex_t lock;
    pthread_cond_t wake, finished;
    int64_t due_ns;     /* of one that was asked for, or of another try */
    int64_t changed_ns; /* of the first change that is waiting for the schedule */
    int64_t last_duration_ns;
    bool reset_wanted, stopping;
    uint64_t attempts_begun, attempts_ended, durable_change;
    struct checkpoint_report report;
    uint64_t resets_begun, resets_ended;
    struct checkpoint_report kept_by_reset; /* its failure is the reset's */
};

int64_t checkpoint_delay_ns(int64_t last_duration_ns)
{
    return MIN(MAX(SHORTEST_DELAY_NS, DELAY_PER_DURATION * last_duration_ns), LONGEST_DELAY_NS);
}

static int64_t delay_ns(const struct checkpointer *c)
{
    if (c->options.interval_s >= 0) return (int64_t)(c->options.interval_s * (double)NS_PER_S);
    return checkpoint_delay_ns(c->last_duration_ns);
}

static void make_due(struct checkpointer *c, int64_t due_ns)
{
    c->due_ns = MIN(c->due_ns, due_ns);
    pthread_cond_signal(&c->wake);
}

void checkpointer_note_change(struct checkpointer *c)
{
    if (c->has_change || atomic_exchange(&c->has_change, true) || c->options.interval_s == 0) return;
    pthread_mutex_lock(&c->lock);
    c->changed_ns = MIN(c->changed_ns, now_ns());
    pthread_cond_signal(&c->wake);
    pthread_mutex_unlock(&c->lock);
}

static void mark_for_pruning(struct checkpointer *c, const struct checkpoint_job *job)
{
    const struct catalog *catalog = job->snapshot->facts.catalog;
    uint64_t model_bytes = catalog ? catalog->weight_bytes + catalog->state_bytes : 0;
    struct retention retention = {.newest = c->options.keep ? c->options.keep : DEFAULT_KEEP};
    struct archive *archive = c->archive;
    retention.aged = !c->options.keep && disk_room(&archive->disk) >= 4 * model_bytes + GIB;
    if (!retention.aged && archive->checkpoints.count > retention.newest) {
        /* The surplus goes first, or on a full disk the checkpoint that prunes it could never be written. */
        struct retention for_now = {.newest = retention.newest + 1};
        if (retention_mark(for_now, archive->checkpoints.items, archive->checkpoints.count, unix_ms(), false))
            archive_commit(archive, NULL, archive->epochs, NULL);
    }
    retention_mark(retention, archive->checkpoints.items, archive->checkpoints.count, unix_ms(),
                   job->replaced);
}

static void describe_newest(struct checkpointer *c)
{
    const struct checkpoint *newest = archive_newest(c->archive);
    c->durable_change = c->base.change;
    c->report.kept = c->archive->checkpoints.count;
    if (!newest) return;
    c->report.generation = newest->generation;
    c->report.step = newest->step;
    c->report.unix_ms = newest->unix_ms;
}

static ps_status write_job(struct checkpointer *c, struct checkpoint_job job, ps_error *err)
{
    int64_t start = now_ns();
    job.work_done = store_work_done(c->store);
    mark_for_pruning(c, &job);
    ps_status status = checkpoint_write(c->archive, &c->base, &job, err);
    if (status == PS_DEVICE) store_fail(c->store, err);
    if (status) return status;
    pthread_mutex_lock(&c->lock);
    c->last_duration_ns = now_ns() - start;
    c->report.taken++;
    c->report.last_bytes = job.bytes_written;
    c->report.last_seconds = to_seconds(c->last_duration_ns);
    describe_newest(c);
    pthread_mutex_unlock(&c->lock);
    return PS_OK;
}

/* With `replaced`, writes a checkpoint even if nothing has changed, to carry the mark. */
static ps_status write_changes(struct checkpointer *c, bool replaced, ps_error *err)
{
    struct snapshot snapshot;
    ps_status status = store_snapshot(c->store, SNAPSHOT_CHANGES, c->base.change, NULL, &snapshot, err);
    struct checkpoint_job job = {.snapshot = &snapshot, .epochs = c->archive->epochs, .replaced = replaced};
    if (!status && (replaced || snapshot.change != c->base.change)) status = write_job(c, job, err);
    snapshot_free(&snapshot);
    malloc_trim(0); /* of LMDB's copies and the manifest, which may not be needed again for minutes */
    return status;
}

static void attempt_checkpoint(struct checkpointer *c)
{
    c->attempts_begun++;
    c->due_ns = c->changed_ns = NEVER;
    c->has_change = false;
    bool was_failing = c->report.failure.code;
    pthread_mutex_unlock(&c->lock);
    ps_error err = {0};
    ps_status status = write_changes(c, false, &err);
    if (status && !was_failing) log_line("checkpoint failed, and will be tried again: %s", err.text);
    if (!status && was_failing) log_line("checkpoints work again");
    pthread_mutex_lock(&c->lock);
    c->report.failure = status ? err : (ps_error){0};
    c->report.failed += status != PS_OK;
    if (status) make_due(c, now_ns() + MAX(SHORTEST_DELAY_NS, delay_ns(c)));
    c->attempts_ended++;
}

static ps_status reset_frozen_store(struct checkpointer *c, struct checkpoint_report *kept, ps_error *err)
{
    struct store_info info;
    store_info(c->store, &info);
    if (!info.parameters) return PS_OK;
    ps_status status = write_changes(c, true, err);
    if (status) return status;
    checkpointer_report(c, kept);
    struct epochs epochs = {info.epochs.current + 1, info.epochs.current + 1};
    struct snapshot nothing = {.change = info.change};
    status = write_job(c, (struct checkpoint_job){.snapshot = &nothing, .epochs = epochs}, err);
    if (status) return status;
    store_clear(c->store, epochs);
    log_line("reset: the model at step %" PRIu64 " is kept as checkpoint %" PRIu64, kept->step,
             kept->generation);
    return PS_OK;
}

static void attempt_reset(struct checkpointer *c)
{
    c->resets_begun++;
    c->reset_wanted = false;
    pthread_mutex_unlock(&c->lock);
    struct checkpoint_report kept = {0};
    ps_error err = {0};
    store_freeze(c->store, true);
    ps_status status = reset_frozen_store(c, &kept, &err);
    /* The commit that drops the model can land and still report failure, so another must follow. */
    if (status) store_touch(c->store);
    store_freeze(c->store, false);
    kept.failure = status ? err : (ps_error){0};
    pthread_mutex_lock(&c->lock);
    if (status) attempt_checkpoint(c);
    c->kept_by_reset = kept;
    c->resets_ended++;
}

static void *checkpointer_main(void *argument)
{
    struct checkpointer *c = argument;
    pthread_mutex_lock(&c->lock);
    while (!c->stopping) {
        /* Worked out afresh: the change may have come while the last checkpoint was still being written. */
        int64_t due_ns = c->changed_ns == NEVER ? c->due_ns : MIN(c->due_ns, c->changed_ns + delay_ns(c));
        if (c->reset_wanted)
            attempt_reset(c);
        else if (now_ns() >= due_ns)
            attempt_checkpoint(c);
        else
            wait_until(&c->wake, &c->lock, due_ns);
        pthread_cond_broadcast(&c->finished);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

ps_status checkpointer_start(struct archive *archive, struct store *store, struct base base,
                             struct checkpointer_options options, struct checkpointer **out, ps_error *err)
{
    struct checkpointer *c = malloc(sizeof *c);
    if (c) {
        *c = (struct checkpointer){.archive = archive,
                                   .store = store,
                                   .options = options,
                                   .base = base,
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .wake = PTHREAD_COND_INITIALIZER,
                                   .finished = PTHREAD_COND_INITIALIZER,
                                   .due_ns = NEVER,
                                   .changed_ns = NEVER};
        describe_newest(c);
    }
    if (!c || pthread_create(&c->thread, NULL, checkpointer_main, c)) {
        free(base.cells);
        free(c);
        return ps_fail_memory(err, "the checkpoint thread");
    }
    *out = c;
    return PS_OK;
}

ps_status checkpointer_stop(struct checkpointer *c, struct checkpoint_report *report, ps_error *err)
{
    pthread_mutex_lock(&c->lock);
    c->stopping = true;
    pthread_cond_signal(&c->wake);
    pthread_mutex_unlock(&c->lock);
    pthread_join(c->thread, NULL);
    ps_status status = write_changes(c, false, err);
    c->archive->running = false;
    if (!status) status = archive_commit(c->archive, NULL, c->archive->epochs, err);
    *report = c->report;
    free(c->base.cells);
    free(c);
    return status;
}

ps_status checkpointer_await(struct checkpointer *c, uint64_t change, struct waiter *waiter, ps_error *err)
{
    struct wait wait = {.waiter = waiter, .what = "a checkpoint", .work_done = store_work_done(c->store)};
    ps_status status = PS_OK;
    pthread_mutex_lock(&c->lock);
    uint64_t earlier_attempts = c->attempts_begun; /* One under way may have missed the change. */
    if (c->durable_change < change) make_due(c, 0);
    while (!status && c->durable_change < change) {
        if (c->attempts_ended > earlier_attempts) {
            assert(c->report.failure.code);
            status =
                ps_fail(err, c->report.failure.code, "the checkpoint failed: %s", c->report.failure.text);
        } else {
            status = wait_on(&wait, &c->finished, &c->lock, err);
        }
    }
    pthread_mutex_unlock(&c->lock);
    return status;
}

ps_status checkpointer_reset(struct checkpointer *c, struct waiter *waiter, struct checkpoint_report *kept,
                             ps_error *err)
{
    struct wait wait = {.waiter = waiter, .what = "the reset", .work_done = store_work_done(c->store)};
    ps_status status = PS_OK;
    pthread_mutex_lock(&c->lock);
    uint64_t earlier_resets = c->resets_begun;
    c->reset_wanted = true;
    pthread_cond_signal(&c->wake);
    while (!status && c->resets_ended <= earlier_resets) status = wait_on(&wait, &c->finished, &c->lock, err);
    *kept = c->kept_by_reset;
    pthread_mutex_unlock(&c->lock);
    if (status || !kept->failure.code) return status;
    return ps_fail(err, kept->failure.code, "the reset failed, and the server still has the model: %s",
                   kept->failure.text);
}

void checkpointer_report(struct checkpointer *c, struct checkpoint_report *report)
{
    pthread_mutex_lock(&c->lock);
    *report = c->report;
    pthread_mutex_unlock(&c->lock);
}
