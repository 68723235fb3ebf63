/* The GPU back end keeps the contract of store/backend.h, with the CPU's bits. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/optim/optimizer.h"
#include "store/selftest.h"
#include "tests/gpu/subject.h"
#include "tests/gpu/support.h"

enum { GPU, CPU, SIDES };
enum { BLOCKS = 4 * MAX_PLANES }; /* Block b holds plane b % MAX_PLANES. */

/* The same blocks on both back ends. */
static struct {
    struct backend *backends[SIDES];
    char *blocks[SIDES][BLOCKS];
    uint64_t seed, random;
    float values[BLOCK_FLOATS];
} twins;

/* Calls `function` on each back end; the arguments may use `side`. */
#define ON_BOTH(function, ...)                                                                \
    for (unsigned side = 0; side < SIDES; side++) {                                           \
        ps_error err;                                                                         \
        if (twins.backends[side]->function(twins.backends[side], __VA_ARGS__, &err) != PS_OK) \
            fail_msg("%s", err.text);                                                         \
    }

static uint32_t random_below(size_t limit)
{
    twins.random = twins.random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((twins.random >> 32) % limit);
}

/* Short as often as long. */
static uint32_t random_length(size_t most)
{
    size_t ceiling = (size_t)2 << random_below(17);
    return random_below(MIN(ceiling, most) + 1);
}

static void randomize_values(size_t count, bool with_signs)
{
    for (size_t i = 0; i < count; i++) {
        float sign = with_signs && random_below(2) ? -1 : 1;
        twins.values[i] = sign * ldexpf((float)random_below(1 << 24), i % 5 ? -24 : -24 - (int)(i % 140));
    }
}

/* Overwrites the source afterwards, as a caller may. */
static void write_random(unsigned block, size_t at, size_t count)
{
    randomize_values(count, block % MAX_PLANES == 0);
    ON_BOTH(write, twins.blocks[side][block] + at * sizeof(float), twins.values, count * sizeof(float))
    memset(twins.values, 0xff, count * sizeof(float));
}

static void allocate_block(unsigned block)
{
    for (unsigned side = 0; side < SIDES; side++) {
        twins.blocks[side][block] = twins.backends[side]->allocate(twins.backends[side]);
        assert_non_null(twins.blocks[side][block]);
    }
    write_random(block, 0, BLOCK_FLOATS);
}

static void release_block(unsigned block)
{
    for (unsigned side = 0; side < SIDES; side++)
        twins.backends[side]->release(twins.backends[side], twins.blocks[side][block]);
}

static void compare(unsigned block, size_t at, size_t bytes)
{
    static float seen[SIDES][BLOCK_FLOATS];
    ON_BOTH(read, seen[side], twins.blocks[side][block] + at, bytes)
    /* A real card's NaNs have other bits, so these tests must make none. */
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        if (isnan(seen[CPU][i])) fail_msg("seed %u makes a NaN", (unsigned)twins.seed);
    if (memcmp(seen[GPU], seen[CPU], bytes) != 0)
        fail_msg("seed %u: block %u differs from the CPU's", (unsigned)twins.seed, block);
}

static void close_and_check(struct backend *gpu)
{
    gpu->close(gpu);
    subject_check_closed();
}

static void open_twins(uint64_t seed)
{
    twins.backends[GPU] = subject_open();
    twins.backends[CPU] = test_cpu;
    twins.seed = twins.random = seed;
    for (unsigned block = 0; block < BLOCKS; block++) allocate_block(block);
}

static void compare_and_close_twins(void)
{
    for (unsigned block = 0; block < BLOCKS; block++) {
        compare(block, 0, BLOCK_BYTES);
        release_block(block);
    }
    close_and_check(twins.backends[GPU]);
}

static struct coefficients random_coefficients(void)
{
    ps_optimizer choices[] = {ps_sgd(0.1), ps_sgd(0.01), ps_sgd(0.03), ps_adam(0.001), ps_adamw(0.01)};
    choices[1].momentum = choices[2].momentum = 0.9;
    choices[1].dampening = 0.1;
    choices[2].nesterov = true;
    choices[2].weight_decay = 1e-4;
    struct optimizer optimizer;
    assert_int_equal(optimizer_from_public(&choices[random_below(COUNT_OF(choices))], &optimizer, NULL),
                     PS_OK);
    return optimizer_coefficients(&optimizer, random_below(100), random_below(2) ? 1 : 0.3f);
}

/* Up to `most` runs side by side, each with its own rule, in place or into another set of planes. */
static void update_random_runs(size_t most, size_t longest)
{
    struct update *updates[SIDES] = {test_calloc(most, sizeof(struct update)),
                                     test_calloc(most, sizeof(struct update))};
    size_t count = 0, at = random_below(64);
    for (; count < most && at < BLOCK_FLOATS; count++) {
        unsigned from = MAX_PLANES * random_below(BLOCKS / MAX_PLANES);
        unsigned to = random_below(2) ? from : MAX_PLANES * random_below(BLOCKS / MAX_PLANES);
        struct update update = {.coefficients = random_coefficients(),
                                .count = random_length(MIN(longest, BLOCK_FLOATS - at)),
                                .gradient = twins.values + at};
        for (unsigned side = 0; side < SIDES; side++) {
            for (unsigned plane = 0; plane < MAX_PLANES; plane++) {
                update.from[plane] = (float *)twins.blocks[side][from + plane] + at;
                update.to[plane] = (float *)twins.blocks[side][to + plane] + at;
            }
            updates[side][count] = update;
        }
        at += update.count;
    }
    randomize_values(at, true);
    ON_BOTH(update, updates[side], count)
    memset(twins.values, 0xff, at * sizeof(float));
    for (unsigned side = 0; side < SIDES; side++) test_free(updates[side]);
}

static void do_random_operation(void)
{
    unsigned block = random_below(BLOCKS), same_plane = (block + MAX_PLANES) % BLOCKS;
    size_t first = random_below(BLOCK_FLOATS), count = random_length(BLOCK_FLOATS - first);
    size_t at = first * sizeof(float), bytes = count * sizeof(float);
    switch (random_below(10)) {
    case 0: compare(block, at, bytes); break;
    case 1: ON_BOTH(write, twins.blocks[side][block] + at, NULL, bytes) break;
    case 2: ON_BOTH(copy, twins.blocks[side][block] + at, twins.blocks[side][same_plane], bytes) break;
    case 3:
        release_block(block);
        allocate_block(block);
        break;
    case 4:
    case 5: write_random(block, first, count); break;
    default: update_random_runs(1 + random_below(12), BLOCK_FLOATS);
    }
}

static void random_sequences_match_the_cpu(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 4; seed++) {
        open_twins(seed);
        for (unsigned i = 0; i < 200; i++) do_random_operation();
        compare_and_close_twins();
    }
}

static void thousands_of_tiny_updates_match_the_cpu(void **state)
{
    (void)state;
    open_twins(5);
    update_random_runs(5000, 9);
    compare_and_close_twins();
}

static void empty_work_changes_nothing(void **state)
{
    (void)state;
    open_twins(6);
    ON_BOTH(update, NULL, 0)
    update_random_runs(3, 0);
    write_random(0, 0, 0);
    compare(0, 0, 0);
    compare_and_close_twins();
}

static void passes_the_selftest(void **state)
{
    (void)state;
    struct backend *gpu = subject_open();
    ps_error err;
    if (backend_selftest(gpu, test_cpu, &err) != PS_OK) fail_msg("%s", err.text);
    assert_false(gpu->host_memory);
    assert_true(gpu->capacity_bytes > 0);
    close_and_check(gpu);
}

/* Whether `block` reads as `count` of `expected`. It asserts nothing, so any thread may call it. */
static bool reads_as(struct backend *gpu, const float *block, size_t count, float expected)
{
    float *seen = malloc(count * sizeof(float));
    bool same = seen && gpu->read(gpu, seen, block, count * sizeof(float), NULL) == PS_OK;
    for (size_t i = 0; i < count && same; i++) same = seen[i] == expected;
    free(seen);
    return same;
}

static void fill(float *values, size_t count, float value)
{
    for (size_t i = 0; i < count; i++) values[i] = value;
}

static void one_update_may_outgrow_staging_and_slabs(void **state)
{
    (void)state;
    enum { COUNT = 140 };
    static float ones[BLOCK_FLOATS];
    fill(ones, BLOCK_FLOATS, 1);
    struct backend *gpu = subject_open();
    struct update updates[COUNT];
    for (unsigned i = 0; i < COUNT; i++) {
        float *block = gpu->allocate(gpu);
        assert_non_null(block);
        assert_int_equal((uintptr_t)block % 256, 0);
        assert_int_equal(gpu->write(gpu, block, ones, BLOCK_BYTES, NULL), PS_OK);
        updates[i] = plain_step(block, ones, BLOCK_FLOATS, -(float)i);
    }
    assert_int_equal(gpu->update(gpu, updates, COUNT, NULL), PS_OK);
    for (unsigned i = 0; i < COUNT; i++) {
        assert_true(reads_as(gpu, updates[i].to[0], BLOCK_FLOATS, 1 + (float)i));
        gpu->release(gpu, updates[i].to[0]);
    }
    close_and_check(gpu);
}

enum { THREADS = 12, ROUNDS = 100, ELEMENTS = 3000 };

struct bystander {
    pthread_t thread;
    struct backend *gpu;
    float mark;
    atomic_uint *mistakes;
};

static void *use_own_blocks(void *argument)
{
    const struct bystander *self = argument;
    struct backend *gpu = self->gpu;
    float values[ELEMENTS];
    for (unsigned round = 0; round < ROUNDS; round++) {
        float mark = self->mark + (float)round;
        fill(values, ELEMENTS, mark);
        float *first = gpu->allocate(gpu), *second = gpu->allocate(gpu);
        bool right = first && second && gpu->write(gpu, first, values, sizeof values, NULL) == PS_OK &&
                     gpu->copy(gpu, second, first, sizeof values, NULL) == PS_OK;
        if (first) gpu->release(gpu, first); /* The copy may not have read it yet. */
        if (!right || !reads_as(gpu, second, ELEMENTS, mark)) ++*self->mistakes;
        if (second) gpu->release(gpu, second);
    }
    return NULL;
}

static void other_threads_work_beside_updates(void **state)
{
    (void)state;
    struct backend *gpu = subject_open();
    float *weights = gpu->allocate(gpu), gradient[ELEMENTS];
    assert_int_equal(gpu->write(gpu, weights, NULL, sizeof gradient, NULL), PS_OK);
    atomic_uint mistakes = 0;
    struct bystander others[THREADS];
    for (unsigned i = 0; i < THREADS; i++) {
        others[i] = (struct bystander){.gpu = gpu, .mark = (float)(i * ROUNDS), .mistakes = &mistakes};
        assert_int_equal(pthread_create(&others[i].thread, NULL, use_own_blocks, &others[i]), 0);
    }
    float sum = 0;
    for (unsigned round = 0; round < 10 * ROUNDS; round++) {
        fill(gradient, ELEMENTS, (float)round);
        sum += (float)round;
        struct update update = plain_step(weights, gradient, ELEMENTS, -1);
        if (gpu->update(gpu, &update, 1, NULL) != PS_OK) mistakes++;
    }
    for (unsigned i = 0; i < THREADS; i++) pthread_join(others[i].thread, NULL);
    assert_int_equal(mistakes, 0);
    assert_true(reads_as(gpu, weights, ELEMENTS, sum));
    gpu->release(gpu, weights);
    close_and_check(gpu);
}

static void *close_backend(void *argument)
{
    struct backend *gpu = argument;
    gpu->close(gpu);
    return NULL;
}

static void another_thread_may_close_it_with_work_pending(void **state)
{
    (void)state;
    struct backend *gpu = subject_open();
    float *block = gpu->allocate(gpu), value = 1;
    assert_int_equal(gpu->write(gpu, block, &value, sizeof value, NULL), PS_OK);
    gpu->release(gpu, block);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, close_backend, gpu), 0);
    pthread_join(thread, NULL);
    subject_check_closed();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(passes_the_selftest),
        cmocka_unit_test(random_sequences_match_the_cpu),
        cmocka_unit_test(thousands_of_tiny_updates_match_the_cpu),
        cmocka_unit_test(empty_work_changes_nothing),
        cmocka_unit_test(one_update_may_outgrow_staging_and_slabs),
        cmocka_unit_test(other_threads_work_beside_updates),
        cmocka_unit_test(another_thread_may_close_it_with_work_pending),
    };
    return cmocka_run_group_tests_name("GPU contract", tests, start_cpu, stop_cpu);
}
