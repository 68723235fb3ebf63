/* The store's parts, without a server, against plain models of them. */
#include "common/optim/loops.h"
#include "server/retention.h"
#include "store/cpu.h"
#include "tests/support/workload.h"

enum { BLOCK = BLOCK_BYTES / sizeof(float), LARGE = LARGE_PARAMETER_BYTES / sizeof(float) + 1, READERS = 4 };

static const size_t counts[] = {1, 0, 17, BLOCK - 3, 1001, BLOCK, 2 * BLOCK + 5, 16, LARGE};
enum { PARAMETERS = COUNT_OF(counts) };

/* The plain model. A push gives a parameter a new array, so a reader need only keep the pointers. */
struct plain {
    const float *weights[PARAMETERS];
    uint64_t step;
};

struct reader {
    struct plain seen;
    slice_list slices; /* either: of every parameter */
    struct snapshot snapshot;
};

struct bench {
    struct workers *workers;
    struct block_source source;
    struct store *store;
    struct spec specs[PARAMETERS];
    struct plain plain;
    float *state[PARAMETERS][MAX_SLOTS], *random;
    uint64_t versions[PARAMETERS], seed;
    struct reader readers[READERS];
};

static struct tensor tensor_of(const struct bench *bench, size_t i, const float *values)
{
    const char *name = bench->specs[i].name;
    return (struct tensor){name, strlen(name), counts[i], PS_FLOAT32, (void *)values, .peak = 1};
}

static void open_bench(struct bench *bench, uint64_t pin_budget)
{
    *bench = (struct bench){.seed = 7, .random = random_floats(&(uint64_t){1}, LARGE + 1000)};
    assert_ok(workers_start(2, &bench->workers, &err));
    bench->source.capacity_bytes = GIB;
    assert_ok(cpu_backend_open(bench->workers, BLOCK, &bench->source.backends.cpu, &err));
    assert_ok(store_create(&bench->source, NULL, (struct epochs){1, 1}, pin_budget, &bench->store, &err));
    ps_optimizer optimizers[] = {ps_adam(0.1), ps_sgd(0.1), ps_sgd(0.1)};
    optimizers[1].momentum = 0.5;
    struct tensor values[PARAMETERS];
    for (size_t i = 0; i < PARAMETERS; i++) {
        bench->specs[i] = (struct spec){.name = text_of("p%zu", i), .count = counts[i]};
        assert_ok(optimizer_from_public(&optimizers[i % 3], &bench->specs[i].optimizer, &err));
        bench->plain.weights[i] = bench->random + i;
        values[i] = tensor_of(bench, i, bench->plain.weights[i]);
        size_t bytes = (counts[i] + 1) * sizeof(float);
        for (size_t slot = 0; slot < optimizer_slots(&bench->specs[i].optimizer); slot++)
            bench->state[i][slot] = memset(scratch_memory(bytes), 0, bytes);
    }
    struct declared declared;
    assert_ok(store_declare(bench->store, &(struct declaration){bench->specs, PARAMETERS, .values = values},
                            NULL, &declared, &err));
}

static void apply_plainly(struct bench *bench, size_t i, const float *gradient)
{
    float *next = scratch_memory((counts[i] + 1) * sizeof *next), **state = bench->state[i];
    loops_best()->update(
        &(struct update){optimizer_coefficients(&bench->specs[i].optimizer, bench->versions[i]++, 1),
                         (uint32_t)counts[i],
                         gradient,
                         {bench->plain.weights[i], state[0], state[1]},
                         .to = {next, state[0], state[1]}});
    bench->plain.weights[i] = next;
}

static ps_status give_up(struct waiter *waiter, const char *what, bool moving, ps_error *err)
{
    (void)waiter, (void)moving;
    return ps_fail(err, PS_TIMEOUT, "waiting for %s", what);
}

/* A push of some of the parameters. It gives up if it has to wait for a reader. */
static ps_status push_some(struct bench *bench, bool spoiled, ps_error *err)
{
    struct tensor gradients[PARAMETERS];
    size_t numbers[PARAMETERS], count = 0, first = random_next(&bench->seed) % (PARAMETERS - 1);
    for (size_t k = 0; k < PARAMETERS; k++) {
        size_t i = (first + k) % PARAMETERS;
        if (k && random_next(&bench->seed) % (counts[i] == LARGE ? 30 : 2)) continue;
        numbers[count] = i;
        gradients[count++] = tensor_of(bench, i, bench->random + random_next(&bench->seed) % 1000);
    }
    gradients[count - 1].count += spoiled;
    struct exchange exchange = {
        .push = {gradients, count}, .origin = {.sequence = bench->plain.step + 1, .epoch = 1}, .scale = 1};
    struct receipt receipt;
    ps_status status = store_exchange(bench->store, &exchange, &(struct waiter){1, give_up}, &(slice_list){0},
                                      &receipt, err);
    for (size_t k = 0; k < count && !status; k++) apply_plainly(bench, numbers[k], gradients[k].values);
    bench->plain.step += !status;
    assert_int_equal(receipt.step, bench->plain.step);
    return status;
}

static void start_reading(struct bench *bench, struct reader *reader, bool as_snapshot)
{
    reader->seen = bench->plain;
    struct tensor all[PARAMETERS];
    for (size_t i = 0; i < PARAMETERS; i++) all[i] = tensor_of(bench, i, NULL);
    if (as_snapshot)
        assert_ok(store_snapshot(bench->store, SNAPSHOT_WEIGHTS, 0, NULL, &reader->snapshot, &err));
    else
        assert_ok(store_exchange(bench->store, &(struct exchange){.pull = {all, PARAMETERS}}, NULL,
                                 &reader->slices, &(struct receipt){0}, &err));
}

static ps_status compare_next(void *context, const void *data, size_t bytes, ps_error *err)
{
    const char **expected = context;
    if (memcmp(*expected, data, bytes) != 0) return ps_fail(err, PS_DAMAGED, "a reader's values changed");
    *expected += bytes;
    return PS_OK;
}

static void finish_reading(struct reader *reader)
{
    const struct catalog *catalog = reader->snapshot.facts.catalog;
    const struct slice *slice = reader->slices.items;
    for (size_t i = 0; i < PARAMETERS && (catalog || slice); i++) {
        const char *expected = (const char *)reader->seen.weights[i],
                   *end = expected + counts[i] * sizeof(float);
        if (catalog)
            assert_ok(snapshot_read_weights(&reader->snapshot, &catalog->entries[i], compare_next, &expected,
                                            &err));
        for (; slice && expected < end; slice++) {
            assert_ok(compare_next(&expected, slice->block->memory + slice->offset, slice->bytes, &err));
            block_release(slice->block, HOLD_REPLY);
        }
        assert_ptr_equal(expected, end);
    }
    if (catalog) assert_int_equal(reader->snapshot.facts.step, reader->seen.step);
    snapshot_free(&reader->snapshot);
    array_free(&reader->slices);
}

static void close_bench(struct bench *bench)
{
    finish_reading(&bench->readers[0]);
    start_reading(bench, &bench->readers[0], true);
    store_clear(bench->store, (struct epochs){2, 2}); /* Readers outlive the model. */
    for (size_t i = 0; i < READERS; i++) finish_reading(&bench->readers[i]);
    assert_int_equal(bench->source.set_aside_bytes, 0);
    store_free(bench->store);
    bench->source.backends.cpu->close(bench->source.backends.cpu);
    workers_stop(bench->workers);
}

/* Returns how many pushes met the pin budget. */
static unsigned push_among_readers(uint64_t pin_budget)
{
    struct bench bench;
    open_bench(&bench, pin_budget);
    unsigned waits = 0, copies = 0;
    for (int round = 0; round < ROUNDS(400, 150); round++) {
        uint64_t choice = random_next(&bench.seed) % 12;
        struct reader *reader = &bench.readers[random_next(&bench.seed) % READERS];
        ps_error failure;
        if (choice < 4) finish_reading(reader);
        if (choice < 2) start_reading(&bench, reader, choice);
        if (choice == 4) assert_status(push_some(&bench, true, &err), PS_MISMATCH, "expected");
        if (choice > 4 && push_some(&bench, false, &failure)) {
            assert_contains(failure.text, "--pin_budget");
            waits++;
        }
        assert_in_range(bench.source.set_aside_bytes, 0, pin_budget);
        copies += bench.source.set_aside_bytes > 0;
    }
    assert_true(copies > 0 && bench.plain.step > 10);
    close_bench(&bench);
    return waits;
}

static void readers_keep_their_step_while_pushes_go_on(void **state)
{
    (void)state;
    assert_int_equal(push_among_readers(GIB), 0);
}

static void a_push_past_the_pin_budget_waits_and_changes_nothing(void **state)
{
    (void)state;
    assert_true(push_among_readers(5 * BLOCK_BYTES) > 0);
}

static struct origin origin_of(uint32_t handle, uint64_t sequence)
{
    struct origin origin = {.sequence = sequence};
    memcpy(origin.handle.bytes, &handle, sizeof handle);
    return origin;
}

static void enter(struct ledger *ledger, struct origin origin, uint64_t step)
{
    assert_ok(ledger_prepare(ledger, NULL, &err));
    ledger_enter(ledger, &origin, step);
}

static void the_ledger_knows_each_push_in_its_window(void **state)
{
    (void)state;
    enum { HANDLES = 5, SEQUENCES = 1 << 18 };
    static bool applied[HANDLES][SEQUENCES];
    int64_t newest[HANDLES] = {0};
    struct ledger ledger = {0};
    uint64_t seed = 8, step = 0, repeats = 0, expired = 0;
    for (int round = 0; round < 100000; round++) {
        uint32_t handle = random_next(&seed) % HANDLES;
        int64_t reach = round % 400 ? 4 : 2 * RETRY_WINDOW, back = round % 3 ? 3 : RETRY_WINDOW + 20;
        int64_t sequence = newest[handle] - back + (int64_t)random_next(&seed) % (back + reach);
        if (sequence < 1) continue;
        assert_true(sequence < SEQUENCES);
        struct origin origin = origin_of(handle, sequence);
        bool known, too_old = newest[handle] - sequence >= RETRY_WINDOW;
        assert_status(ledger_look_up(&ledger, &origin, &known, &err), too_old ? PS_EXPIRED : PS_OK, "");
        assert_int_equal(known, !too_old && applied[handle][sequence]);
        repeats += known;
        expired += too_old;
        if (known || too_old) continue;
        enter(&ledger, origin, ++step);
        applied[handle][sequence] = true;
        newest[handle] = MAX(newest[handle], sequence);
    }
    assert_true(repeats > 100 && expired > 100);
    ledger_free(&ledger);
}

static void a_forgotten_handle_may_push_anew_but_not_resend(void **state)
{
    (void)state;
    struct ledger ledger = {0};
    uint64_t step = 0;
    for (uint32_t handle = 0; handle < MAX_RECORDS;
         handle++) /* In order, which spares the ledger its moves. */
        enter(&ledger, origin_of(htobe32(handle), 1), ++step);
    enter(&ledger, origin_of(0, 2), ++step);
    enter(&ledger, origin_of(UINT32_MAX, 1), ++step);
    assert_int_equal(ledger.records.count, MAX_RECORDS);

    struct origin active = origin_of(0, 1), idle = origin_of(htobe32(1), 1);
    bool applied;
    assert_ok(ledger_look_up(&ledger, &active, &applied, &err));
    assert_true(applied);
    idle.resent = true;
    idle.resent_since_step = 1;
    assert_status(ledger_look_up(&ledger, &idle, &applied, &err), PS_EXPIRED, "may or may not");
    idle.sequence = 2;
    idle.resent_since_step = step; /* It was first sent after its record's last push. */
    assert_ok(ledger_look_up(&ledger, &idle, &applied, &err));
    assert_false(applied);
    ledger_free(&ledger);
}

enum { MOST_KEPT = 12 };

struct history {
    struct checkpoint items[MOST_KEPT];
    size_t count;
};

static void add_checkpoint(struct history *history, struct retention retention, int64_t now_s, bool replaced)
{
    retention_mark(retention, history->items, history->count, 1000 * now_s, replaced);
    size_t kept = 0;
    for (size_t i = 0; i < history->count; i++)
        if (!history->items[i].pruned) history->items[kept++] = history->items[i];
    assert_true(kept < MOST_KEPT);
    history->items[kept] = (struct checkpoint){.unix_ms = 1000 * now_s, .replaced = replaced};
    history->count = kept + 1;
}

static void a_month_keeps_checkpoints_of_ten_minutes_an_hour_and_a_day(void **state)
{
    (void)state;
    static const int64_t ages_s[] = {600, 3600, 86400}, longest_gaps_s[] = {10, 100, 600};
    uint64_t seed = 9;
    for (size_t pace = 0; pace < COUNT_OF(longest_gaps_s); pace++) {
        struct history history = {0};
        int64_t gap = longest_gaps_s[pace];
        for (int64_t now = 0; now < 30 * ages_s[2]; now += 1 + (int64_t)random_next(&seed) % gap) {
            add_checkpoint(&history, (struct retention){2, true}, now, false);
            assert_true(history.count <= 2 + 2 * COUNT_OF(ages_s));
            for (size_t age = 0; age < COUNT_OF(ages_s) && now >= ages_s[age]; age++) {
                size_t at = history.count;
                while (at && now - history.items[at - 1].unix_ms / 1000 < ages_s[age]) at--;
                assert_true(at && now - history.items[at - 1].unix_ms / 1000 <= 2 * ages_s[age] + gap);
            }
        }
    }
}

static void replaced_states_outlast_the_others_up_to_a_limit(void **state)
{
    (void)state;
    struct history history = {0};
    for (int64_t now = 1; now <= 55; now++)
        add_checkpoint(&history, (struct retention){1, false}, now, now % 10 == 0);
    assert_int_equal(history.count, REPLACED_KEPT + 1);
    for (size_t i = 0; i < REPLACED_KEPT; i++)
        assert_int_equal(history.items[i].unix_ms, 50000 - 10000 * (REPLACED_KEPT - 1 - i));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(readers_keep_their_step_while_pushes_go_on),
        TEST(a_push_past_the_pin_budget_waits_and_changes_nothing),
        TEST(the_ledger_knows_each_push_in_its_window),
        TEST(a_forgotten_handle_may_push_anew_but_not_resend),
        TEST(a_month_keeps_checkpoints_of_ten_minutes_an_hour_and_a_day),
        TEST(replaced_states_outlast_the_others_up_to_a_limit),
    };
    return cmocka_run_group_tests_name("store", tests, NULL, NULL);
}
