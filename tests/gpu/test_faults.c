/* The GPU back end where only the double can take it: failures, a full card, and counted launches. */
#include "cuda/gpu.h"
#include "tests/gpu/double/control.h"
#include "tests/gpu/support.h"

enum { SMALL_CARD_MIB = 10, STEPS = 4 };

static const float ones[] = {1, 1, 1};

static void close_and_check(struct backend *gpu)
{
    gpu->close(gpu);
    assert_int_equal(double_counts().misuses, 0);
    assert_int_equal(double_counts().live, 0);
}

static struct backend *open_with_memory(uint64_t memory_mib)
{
    struct double_settings settings = double_defaults();
    settings.memory_mib = memory_mib;
    double_reset(settings);
    struct backend *gpu = NULL;
    assert_int_equal(gpu_backend_open(0, &gpu, NULL), PS_OK);
    return gpu;
}

struct outcome {
    ps_error latest, first;
    struct double_counts counts; /* before closing */
};

/* After one failure there are only failures, all with the first one's words. */
static bool succeeded(struct outcome *outcome, ps_status status)
{
    if (status != PS_OK && outcome->first.code == PS_OK) outcome->first = outcome->latest;
    if (outcome->first.code == PS_OK) return true;
    assert_int_equal(status, PS_DEVICE);
    assert_string_equal(outcome->latest.text, outcome->first.text);
    outcome->latest.text[0] = 0;
    return false;
}

static void use_every_call(struct backend *gpu, float *weights, float *copy, struct outcome *outcome)
{
    ps_error *err = &outcome->latest;
    struct update update = plain_step(weights, ones, COUNT_OF(ones), -1);
    succeeded(outcome, gpu->write(gpu, weights, ones, sizeof ones, err));
    for (unsigned step = 1; step <= STEPS; step++) {
        float seen[COUNT_OF(ones)];
        succeeded(outcome, gpu->update(gpu, &update, 1, err));
        succeeded(outcome, gpu->write(gpu, copy, ones, sizeof ones, err));
        succeeded(outcome, gpu->copy(gpu, copy, weights, 2 * sizeof(float), err));
        succeeded(outcome, gpu->write(gpu, copy, NULL, sizeof(float), err));
        if (succeeded(outcome, gpu->read(gpu, seen, copy, sizeof seen, err)))
            assert_true(seen[0] == 0 && seen[1] == 1 + (float)step && seen[2] == 1);
    }
}

static struct outcome run_with_faults(uint64_t fail_call, uint64_t fail_launch)
{
    struct double_settings settings = double_defaults();
    settings.memory_mib = SMALL_CARD_MIB;
    settings.fail_call = fail_call;
    settings.fail_launch = fail_launch;
    double_reset(settings);
    struct outcome outcome = {0};
    struct backend *gpu = NULL;
    if (!succeeded(&outcome, gpu_backend_open(0, &gpu, &outcome.latest))) {
        assert_int_equal(double_counts().live, 0);
        return outcome;
    }
    float *weights = gpu->allocate(gpu), *copy = gpu->allocate(gpu);
    if (weights && copy) {
        use_every_call(gpu, weights, copy, &outcome);
        gpu->release(gpu, weights);
        gpu->release(gpu, copy);
    } else {
        assert_true(!weights && !copy);
        succeeded(&outcome, gpu->update(gpu, NULL, 0, &outcome.latest));
    }
    outcome.counts = double_counts();
    close_and_check(gpu);
    return outcome;
}

static void a_failure_of_any_call_sticks(void **state)
{
    (void)state;
    struct outcome clean = run_with_faults(0, 0);
    assert_int_equal(clean.first.code, PS_OK);
    assert_true(clean.counts.calls > 50);
    for (uint64_t call = 1; call <= clean.counts.calls; call++) {
        struct outcome outcome = run_with_faults(call, 0);
        if (outcome.first.code != PS_DEVICE) fail_msg("call %u failed unnoticed", (unsigned)call);
        assert_contains(outcome.first.text, "unknown error");
    }
}

static void a_late_failure_of_any_kernel_sticks(void **state)
{
    (void)state;
    for (uint64_t launch = 1; launch <= STEPS; launch++)
        assert_string_equal(run_with_faults(0, launch).first.text,
                            "GPU 0 (CUDA test double) failed while finishing its work: launch failure");
}

static void a_full_card_refuses_blocks_and_carries_on(void **state)
{
    (void)state;
    struct backend *gpu = open_with_memory(62);
    float *blocks[62 * MIB / BLOCK_BYTES];
    size_t count = 0;
    for (float *block; count < COUNT_OF(blocks) && (block = gpu->allocate(gpu));) blocks[count++] = block;
    assert_int_equal(count, gpu->capacity_bytes / BLOCK_BYTES);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(gpu->write(gpu, blocks[i], &i, sizeof i, NULL), PS_OK);
    for (size_t i = 0, seen; i < count; i++) {
        assert_int_equal(gpu->read(gpu, &seen, blocks[i], sizeof seen, NULL), PS_OK);
        assert_int_equal(seen, i);
        gpu->release(gpu, blocks[i]);
        assert_ptr_equal(gpu->allocate(gpu), blocks[i]);
    }
    assert_null(gpu->allocate(gpu));
    for (size_t i = 0; i < count; i++) gpu->release(gpu, blocks[i]);
    close_and_check(gpu);
}

static void many_updates_share_a_launch(void **state)
{
    (void)state;
    enum { TINY = 1000, WHOLE = 40 };
    static struct update updates[TINY];
    static const float zeros[BLOCK_FLOATS];
    struct backend *gpu = open_with_memory(64);
    float *blocks[WHOLE];
    for (unsigned i = 0; i < WHOLE; i++) blocks[i] = gpu->allocate(gpu);

    for (unsigned i = 0; i < TINY; i++) updates[i] = plain_step(blocks[0] + i, ones, 1, 1);
    assert_int_equal(gpu->update(gpu, updates, TINY, NULL), PS_OK);
    assert_int_equal(double_counts().launches, 1);

    for (unsigned i = 0; i < WHOLE; i++) updates[i] = plain_step(blocks[i], zeros, BLOCK_FLOATS, 1);
    assert_int_equal(gpu->update(gpu, updates, WHOLE, NULL), PS_OK);
    assert_int_equal(double_counts().launches, 1 + 2);

    for (unsigned i = 0; i < WHOLE; i++) gpu->release(gpu, blocks[i]);
    close_and_check(gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failure_of_any_call_sticks),
        cmocka_unit_test(a_late_failure_of_any_kernel_sticks),
        cmocka_unit_test(a_full_card_refuses_blocks_and_carries_on),
        cmocka_unit_test(many_updates_share_a_launch),
    };
    return cmocka_run_group_tests_name("GPU faults", tests, NULL, NULL);
}
