#include "store/store.h"

#include <inttypes.h>

/* Statistics of gradients may take this share of the time, and save up this much of it. */
#define SAMPLING_TIME_DIVISOR 200
#define SAMPLING_BURST_NS (5 * NS_PER_MS)
/* Pins are let go without the lock, so nobody signals it. */
#define PIN_POLL_NS (2 * NS_PER_MS)
#define PINS_AWAITED "a checkpoint or save to free memory (--pin_budget)"

struct store {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a model came, the store thawed, or a push stopped waiting for pins */
    struct block_source *source;
    struct model *model;
    struct turn building;
    struct plan plan;
    struct epochs epochs;
    _Atomic uint64_t current_epoch; /* to be read without the lock */
    uint64_t change, declared_change;
    uint64_t given_pin_budget;
    unsigned pushes_awaiting_pins;
    bool frozen;
    int64_t sampling_paid_until_ns;
    _Atomic uint64_t work_done;
    ps_error failure;
};

ps_status store_create(struct block_source *source, struct model *model, struct epochs epochs,
                       uint64_t pin_budget, struct store **out, ps_error *err)
{
    struct store *store = malloc(sizeof *store);
    if (!store) {
        model_free(model);
        return ps_fail_memory(err, "the store");
    }
    *store = (struct store){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                            .changed = PTHREAD_COND_INITIALIZER,
                            .building = TURN_INIT,
                            .source = source,
                            .model = model,
                            .epochs = epochs,
                            .current_epoch = epochs.current,
                            .change = LOADED,
                            .given_pin_budget = pin_budget};
    *out = store;
    return PS_OK;
}

void store_free(struct store *store)
{
    if (!store) return;
    model_free(store->model);
    plan_free(&store->plan);
    free(store);
}

/* One copy of every block, or half of the memory that the model leaves if that is less. */
static uint64_t pin_budget(const struct store *store)
{
    if (store->given_pin_budget != AUTOMATIC_BUDGET) return store->given_pin_budget;
    if (!store->model) return 0;
    const struct catalog *catalog = store->model->facts.catalog;
    uint64_t used = catalog->weight_bytes + catalog->state_bytes;
    uint64_t one_copy =
        used + used / 16 + (uint64_t)MAX_PLANES * MAX_PLANES * BLOCK_BYTES; /* Rows have gaps. */
    return MIN(one_copy, (store->source->capacity_bytes - MIN(used, store->source->capacity_bytes)) / 2);
}

void store_info(struct store *store, struct store_info *info)
{
    pthread_mutex_lock(&store->lock);
    int64_t pinned = store->source->set_aside_bytes;
    *info = (struct store_info){.epochs = store->epochs,
                                .change = store->change,
                                .pinned_bytes = (uint64_t)MAX(pinned, 0),
                                .pin_budget = pin_budget(store),
                                .failure = store->failure};
    if (store->model) {
        const struct model_facts *facts = &store->model->facts;
        info->parameters = facts->catalog->count;
        info->weight_bytes = facts->catalog->weight_bytes;
        info->state_bytes = facts->catalog->state_bytes;
        info->gpu_bytes = store->model->gpu_bytes;
        info->step = facts->step;
        info->samples = facts->samples;
    }
    pthread_mutex_unlock(&store->lock);
}

uint64_t store_epoch(const struct store *store)
{
    return store->current_epoch;
}

_Atomic uint64_t *store_work_done(struct store *store)
{
    return &store->work_done;
}

static void note_failure(struct store *store, const ps_error *cause)
{
    if (store->failure.code) return;
    error_set(&store->failure, PS_DEVICE, "%s; restart the server to resume from its last checkpoint",
              cause->text);
}

void store_fail(struct store *store, const ps_error *cause)
{
    pthread_mutex_lock(&store->lock);
    note_failure(store, cause);
    pthread_mutex_unlock(&store->lock);
}

static ps_status check_health(const struct store *store, ps_error *err)
{
    if (store->failure.code) *err = store->failure;
    return store->failure.code;
}

static ps_status check_model(const struct store *store, ps_error *err)
{
    if (store->model) return check_health(store, err);
    return ps_fail(err, PS_UNINITIALIZED, "the server has no model: a trainer must initialise one first");
}

static ps_status await_thaw(struct store *store, struct waiter *waiter, ps_error *err)
{
    struct wait wait = {.waiter = waiter, .what = "a reset to finish", .work_done = &store->work_done};
    ps_status status = PS_OK;
    while (store->frozen && !status) status = wait_on(&wait, &store->changed, &store->lock, err);
    return status;
}

static void install(struct store *store, struct model *model)
{
    store->model = model;
    store->declared_change = ++store->change;
    for (struct row *row = model->rows; row < model->rows + model->facts.catalog->row_count; row++)
        row->planes[0].changed = row->planes[0].block ? store->change : ALL_ZEROS;
    pthread_cond_broadcast(&store->changed);
}

/* Installs *built, and takes it over, if there is still no model. */
static ps_status declare_locked(struct store *store, const struct declaration *declaration,
                                struct model **built, struct waiter *waiter, struct declared *result,
                                ps_error *err)
{
    pthread_mutex_lock(&store->lock);
    ps_status status = await_thaw(store, waiter, err);
    if (!status) status = check_health(store, err);
    if (!status && store->model) {
        status = declaration_merge(declaration, store->model, &result->revision, err);
        if (result->revision.parameters) store->declared_change = ++store->change;
    } else if (!status && *built) {
        install(store, *built);
        *built = NULL;
        result->created = true;
    }
    result->needs_values = !store->model;
    result->change = store->declared_change;
    result->epoch = store->epochs.current;
    if (store->model) {
        result->step = store->model->facts.step;
        result->created_by_handle = id_compare(&store->model->facts.creator, &declaration->handle) == 0;
    }
    pthread_mutex_unlock(&store->lock);
    return status;
}

ps_status store_declare(struct store *store, const struct declaration *declaration, struct waiter *waiter,
                        struct declared *result, ps_error *err)
{
    *result = (struct declared){0};
    struct model *built = NULL;
    ps_status status = declare_locked(store, declaration, &built, waiter, result, err);
    if (status || !result->needs_values || !declaration->values) return status;
    /* A large model takes seconds, so it is built without the lock, and by one of the trainers that race. */
    status =
        turn_take(&store->building, (struct wait){.waiter = waiter, .what = "another trainer's model"}, err);
    if (status) return status;
    status = declare_locked(store, declaration, &built, waiter, result, err);
    if (!status && result->needs_values) status = declaration_build(declaration, store->source, &built, err);
    if (built) status = declare_locked(store, declaration, &built, waiter, result, err);
    turn_end(&store->building);
    model_free(built);
    return status;
}

ps_status store_await_model(struct store *store, struct waiter *waiter, ps_error *err)
{
    struct wait wait = {.waiter = waiter, .what = "a trainer to initialise the model"};
    ps_status status = PS_OK;
    pthread_mutex_lock(&store->lock);
    while (!store->model && !status) status = wait_on(&wait, &store->changed, &store->lock, err);
    pthread_mutex_unlock(&store->lock);
    return status;
}

ps_status epochs_refuse(struct epochs epochs, uint64_t stale, const char *outcome, ps_error *err)
{
    return ps_fail(err, PS_ROLLED_BACK,
                   "%s: the model was %s since this client last heard, and is now in epoch %" PRIu64, outcome,
                   stale ? "reset or restored by an operator" : "taken back to a checkpoint by a crash",
                   epochs.current);
}

/* Sets *is_new if there is a push that has yet to be applied. */
static ps_status check_exchange(struct store *store, const struct exchange *exchange, bool *is_new,
                                ps_error *err)
{
    *is_new = false;
    bool pushes = exchange->push.count, applied = false;
    if (pushes && exchange->origin.epoch < store->epochs.oldest)
        return epochs_refuse(
            store->epochs, exchange->origin.epoch,
            exchange->origin.resent ? "the push is not in the model" : "the push was not applied", err);
    ps_status status = check_model(store, err);
    if (!status && pushes)
        status = ledger_look_up(&store->model->facts.ledger, &exchange->origin, &applied, err);
    *is_new = pushes && !applied;
    return status ? status
                  : tensors_resolve(store->model, *is_new ? exchange->push : (struct tensors){0},
                                    exchange->pull, err);
}

/* A pin holds a whole block, however little of it is wanted. */
static uint64_t pinned_by(struct tensors pull, const struct catalog *catalog)
{
    uint64_t rows = 0, previous = UINT64_MAX;
    for (size_t i = 0; i < pull.count; i++) {
        FOR_EACH_SPAN (span, pull.items[i].entry) {
            rows += span.row != previous;
            previous = span.row;
        }
    }
    return MIN(rows, catalog->row_count) * BLOCK_BYTES;
}

ps_status store_preview(struct store *store, const struct exchange *exchange, struct preview *preview,
                        ps_error *err)
{
    pthread_mutex_lock(&store->lock);
    ps_status status = check_exchange(store, exchange, &preview->push_is_new, err);
    if (!status) preview->pinned_bytes = pinned_by(exchange->pull, store->model->facts.catalog);
    pthread_mutex_unlock(&store->lock);
    return status;
}

/* Every gradient when pushes are slow; a few when they are fast, and each parameter's first. */
static void sample_gradients(struct store *store, const struct exchange *exchange)
{
    struct model *model = store->model;
    int64_t coarse_now = clock_ns(CLOCK_MONOTONIC_COARSE);
    bool affordable = coarse_now >= store->sampling_paid_until_ns;
    int64_t start = affordable ? now_ns() : 0;
    for (size_t i = 0; i < exchange->push.count; i++) {
        const struct tensor *gradient = &exchange->push.items[i];
        size_t number = (size_t)(gradient->entry - model->facts.catalog->entries);
        struct gradient_sample *sample = &model->gradients[number];
        if (!affordable && sample->version) continue;
        *sample = (struct gradient_sample){.version = model->facts.counters[number].version + 1};
        summary_add_typed(&sample->summary, gradient->values, gradient->dtype, gradient->count);
        summary_scale(&sample->summary, exchange->scale);
    }
    if (!affordable) return;
    int64_t saved_since =
        MAX(store->sampling_paid_until_ns, coarse_now - SAMPLING_BURST_NS * SAMPLING_TIME_DIVISOR);
    store->sampling_paid_until_ns = saved_since + (now_ns() - start) * SAMPLING_TIME_DIVISOR;
}

static void fill_receipt(const struct store *store, const struct id *handle, struct receipt *receipt)
{
    *receipt = (struct receipt){.epochs = store->epochs, .change = store->change};
    if (!store->model) return;
    const struct model_facts *facts = &store->model->facts;
    const struct record *record = ledger_record(&facts->ledger, handle);
    receipt->step = facts->step;
    receipt->pushes_applied = record ? record->pushes_applied : 0;
    receipt->forgotten_step = facts->ledger.forgotten_step;
}

static void record_push(struct store *store, const struct exchange *exchange)
{
    struct model_facts *facts = &store->model->facts;
    store->change++;
    facts->step++;
    facts->samples += exchange->samples;
    ledger_enter(&facts->ledger, &exchange->origin, facts->step);
    if (exchange->blob) ledger_set_blob(&facts->ledger, exchange->blob);
}

static ps_status run_plan(struct store *store, const struct exchange *exchange, ps_error *err)
{
    sample_gradients(store, exchange);
    struct onlooker *onlooker = store->plan.on_gpu.count ? NULL : exchange->onlooker;
    if (plan_run(&store->plan, store->model, exchange->push, onlooker, err)) note_failure(store, err);
    return check_health(store, err);
}

static ps_status reserve_slices(struct tensors pull, slice_list *pulled, ps_error *err)
{
    size_t slices = 0;
    for (size_t i = 0; i < pull.count; i++) slices += entry_span_bound(pull.items[i].entry);
    return array_reserve(pulled, slices) ? PS_OK : ps_fail_memory(err, "a pull");
}

static void pin_entry(const struct model *model, const struct entry *entry, slice_list *pulled)
{
    FOR_EACH_SPAN (span, entry) {
        struct block *block = block_hold(model->rows[span.row].planes[0].block, HOLD_REPLY);
        array_append(pulled, (struct slice){block, span.offset, span.bytes});
    }
}

/* Does all that can fail before the model changes. *blocked: try again when readers have let go. */
static ps_status prepare(struct store *store, const struct exchange *exchange, slice_list *pulled,
                         bool *is_new, bool *blocked, ps_error *err)
{
    *blocked = false;
    ps_status status = check_exchange(store, exchange, is_new, err);
    if (!status) status = reserve_slices(exchange->pull, pulled, err);
    if (status || !*is_new) return status;
    status = tensors_check_values(exchange->push, exchange->scale, err);
    if (!status) status = ledger_prepare(&store->model->facts.ledger, exchange->blob, err);
    if (status) return status;
    int64_t pin_room = (int64_t)pin_budget(store) - store->source->set_aside_bytes;
    enum plan_result result =
        plan_make(&store->plan, store->model, exchange->push, exchange->scale, pin_room, store->change + 1);
    *blocked = result == PLAN_NEEDS_PINS_RELEASED;
    return result == PLAN_NO_MEMORY ? ps_fail_memory(err, "a push") : PS_OK;
}

ps_status store_exchange(struct store *store, const struct exchange *exchange, struct waiter *waiter,
                         slice_list *pulled, struct receipt *receipt, ps_error *err)
{
    struct wait pins = {
        .waiter = waiter, .what = PINS_AWAITED, .work_done = &store->work_done, .poll_ns = PIN_POLL_NS};
    bool is_new = false, blocked = false, was_blocked = false;
    ps_status status = PS_OK;
    pthread_mutex_lock(&store->lock);
    do {
        if (blocked && !was_blocked) store->pushes_awaiting_pins++, was_blocked = true;
        if (blocked) status = wait_on(&pins, &store->changed, &store->lock, err);
        if (!status && exchange->push.count) status = await_thaw(store, waiter, err);
        if (!status) status = prepare(store, exchange, pulled, &is_new, &blocked, err);
    } while (!status && blocked);
    if (was_blocked && --store->pushes_awaiting_pins == 0) pthread_cond_broadcast(&store->changed);

    if (!status && is_new) record_push(store, exchange);
    fill_receipt(store, &exchange->origin.handle, receipt);
    if (!status && is_new) status = run_plan(store, exchange, err);
    for (size_t i = 0; i < exchange->pull.count && !status; i++)
        if (!exchange->pull.items[i].echoed) pin_entry(store->model, exchange->pull.items[i].entry, pulled);
    receipt->applied_now = !status && is_new;
    pthread_mutex_unlock(&store->lock);
    return status;
}

ps_status store_pull_all(struct store *store, slice_list *pulled, struct catalog **catalog, uint64_t *step,
                         ps_error *err)
{
    pthread_mutex_lock(&store->lock);
    ps_status status = check_model(store, err);
    struct catalog *current = store->model ? store->model->facts.catalog : NULL;
    if (!status && !array_reserve(pulled, current->row_count + 2 * current->count))
        status = ps_fail_memory(err, "a pull");
    if (!status) {
        for (size_t i = 0; i < current->count; i++) pin_entry(store->model, &current->entries[i], pulled);
        *catalog = catalog_hold(current);
        *step = store->model->facts.step;
    }
    pthread_mutex_unlock(&store->lock);
    return status;
}

void store_receipt(struct store *store, const struct id *handle, struct receipt *receipt)
{
    pthread_mutex_lock(&store->lock);
    fill_receipt(store, handle, receipt);
    pthread_mutex_unlock(&store->lock);
}

void store_read_blob(struct store *store, struct blob *blob, uint64_t *step)
{
    pthread_mutex_lock(&store->lock);
    const struct blob *kept =
        store->model ? ledger_blob(&store->model->facts.ledger, blob->trainer_id) : NULL;
    blob->bytes = kept ? kept->bytes : 0;
    if (kept) memcpy(blob->data, kept->data, kept->bytes);
    *step = store->model ? store->model->facts.step : 0;
    pthread_mutex_unlock(&store->lock);
}

ps_status store_snapshot(struct store *store, enum snapshot_kind kind, uint64_t since, struct waiter *waiter,
                         struct snapshot *snapshot, ps_error *err)
{
    *snapshot = (struct snapshot){0};
    struct wait wait = {.waiter = waiter, .what = PINS_AWAITED, .work_done = &store->work_done};
    ps_status status = PS_OK;
    pthread_mutex_lock(&store->lock);
    /* Otherwise a relay of readers could keep a push waiting for ever. */
    while (store->pushes_awaiting_pins && kind == SNAPSHOT_WEIGHTS && !status)
        status = wait_on(&wait, &store->changed, &store->lock, err);
    if (!status) status = check_health(store, err);
    if (!status) status = snapshot_take(snapshot, store->model, kind, since, err);
    snapshot->change = store->change;
    pthread_mutex_unlock(&store->lock);
    return status;
}

void store_touch(struct store *store)
{
    pthread_mutex_lock(&store->lock);
    store->declared_change = ++store->change;
    pthread_mutex_unlock(&store->lock);
}

void store_freeze(struct store *store, bool frozen)
{
    pthread_mutex_lock(&store->lock);
    store->frozen = frozen;
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
}

void store_clear(struct store *store, struct epochs epochs)
{
    pthread_mutex_lock(&store->lock);
    struct model *model = store->model;
    store->model = NULL;
    store->epochs = epochs;
    store->current_epoch = epochs.current;
    pthread_mutex_unlock(&store->lock);
    model_free(model);
}
