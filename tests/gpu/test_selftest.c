/* The self-test rejects a back end with any one of the flaws that a GPU or its compiler might have. */
#include "store/selftest.h"
#include "tests/gpu/support.h"

static enum flaw {
    NO_FLAW,
    SKIPS_ZEROING,
    COPIES_WHOLE_WORDS,
    FLUSHES_DENORMALS,
    FUSES_MULTIPLY_ADD,
    DROPS_ODD_TAILS,
    RUNS_ONE_OVER,
    ROUNDS_GRADIENT_ADDRESSES,
    READS_ITS_OUTPUT,
    FORGETS_LAST_PLANE,
} flaw;

static ps_status flawed_write(struct backend *self, void *memory, const void *host, size_t bytes,
                              ps_error *err)
{
    return flaw == SKIPS_ZEROING && !host ? PS_OK : test_cpu->write(self, memory, host, bytes, err);
}

static ps_status flawed_copy(struct backend *self, void *to, const void *from, size_t bytes, ps_error *err)
{
    return test_cpu->copy(self, to, from, flaw == COPIES_WHOLE_WORDS ? bytes / 4 * 4 : bytes, err);
}

static void fused_sgd(const struct update *u)
{
    for (size_t i = 0; i < u->count; i++)
        u->to[0][i] = fmaf(-u->coefficients.rate,
                           full_gradient(&u->coefficients, ((const float *)u->gradient)[i], u->from[0][i]),
                           u->from[0][i]);
}

static void run_flawed(struct update u)
{
    static float elsewhere[BLOCK_FLOATS];
    if (flaw == DROPS_ODD_TAILS) u.count -= u.count % 2;
    if (flaw == RUNS_ONE_OVER) u.count++;
    if (flaw == ROUNDS_GRADIENT_ADDRESSES) u.gradient = (const char *)u.gradient - (uintptr_t)u.gradient % 8;
    if (flaw == READS_ITS_OUTPUT) u.from[0] = u.to[0];
    if (flaw == FORGETS_LAST_PLANE) u.to[MAX_PLANES - 1] = elsewhere;
    if (flaw == FUSES_MULTIPLY_ADD && u.coefficients.kernel == KERNEL_sgd)
        fused_sgd(&u);
    else
        test_cpu->update(test_cpu, &u, 1, NULL);
    for (size_t i = 0; flaw == FLUSHES_DENORMALS && i < u.count; i++)
        if (fpclassify(u.to[0][i]) == FP_SUBNORMAL) u.to[0][i] = copysignf(0, u.to[0][i]);
}

static ps_status flawed_update(struct backend *self, const struct update *updates, size_t count,
                               ps_error *err)
{
    (void)self, (void)err;
    for (size_t i = 0; i < count; i++) run_flawed(updates[i]);
    return PS_OK;
}

static int blocks_held;

static void *counted_allocate(struct backend *self)
{
    (void)self;
    blocks_held++;
    return test_cpu->allocate(test_cpu);
}

static void counted_release(struct backend *self, void *block)
{
    (void)self;
    blocks_held--;
    test_cpu->release(test_cpu, block);
}

static ps_status run_selftest(enum flaw with, ps_error *err)
{
    flaw = with;
    struct backend flawed = {.name = "flawed",
                             .allocate = counted_allocate,
                             .release = counted_release,
                             .write = flawed_write,
                             .read = test_cpu->read,
                             .copy = flawed_copy,
                             .update = flawed_update};
    ps_status status = backend_selftest(&flawed, test_cpu, err);
    assert_int_equal(blocks_held, 0);
    return status;
}

static void accepts_a_sound_back_end(void **state)
{
    (void)state;
    assert_int_equal(run_selftest(NO_FLAW, NULL), PS_OK);
}

static void rejects_each_flaw_and_says_where(void **state)
{
    (void)state;
    static const char *const messages[] = {
        [SKIPS_ZEROING] = "flawed failed the self-test: a write gave",
        [COPIES_WHOLE_WORDS] = "a copy gave",
        [FLUSHES_DENORMALS] = "sgd gave",
        [FUSES_MULTIPLY_ADD] = "sgd gave",
        [DROPS_ODD_TAILS] = "at element 1,",
        [RUNS_ONE_OVER] = "at element 2,",
        [ROUNDS_GRADIENT_ADDRESSES] = "sgd gave",
        [READS_ITS_OUTPUT] = "sgd gave",
        [FORGETS_LAST_PLANE] = "adam gave",
    };
    for (unsigned with = NO_FLAW + 1; with < COUNT_OF(messages); with++) {
        ps_error err;
        if (run_selftest(with, &err) != PS_DEVICE) fail_msg("flaw %u went unnoticed", with);
        assert_contains(err.text, messages[with]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(accepts_a_sound_back_end),
        cmocka_unit_test(rejects_each_flaw_and_says_where),
    };
    return cmocka_run_group_tests_name("the self-test", tests, start_cpu, stop_cpu);
}
