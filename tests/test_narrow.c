/* bfloat16 and float16: the conversions, and training with them on the wire. */
#include <math.h>
#include <string.h>

#include "common/base.h"
#include "common/optim/loops.h"
#include "tests/support/fixture.h"

enum { HALVES = 1 << 16, COUNT = 150001 };

static const struct format {
    ps_dtype dtype;
    int fraction_bits, bias;
} formats[] = {{PS_BFLOAT16, 7, 127}, {PS_FLOAT16, 10, 15}};

static unsigned infinity_of(const struct format *format)
{
    return 0x7fff >> format->fraction_bits << format->fraction_bits;
}

/* By IEEE 754's definition, as if the exponent had no top: infinity's bits give the next power of two. */
static double magnitude_of(const struct format *format, unsigned half)
{
    int exponent = (int)(half >> format->fraction_bits);
    double fraction = ldexp(half & ((1u << format->fraction_bits) - 1), -format->fraction_bits);
    return exponent ? ldexp(1 + fraction, exponent - format->bias) : ldexp(fraction, 1 - format->bias);
}

static void check_widening(const struct loops *loops, const struct format *format)
{
    static uint16_t halves[HALVES];
    static float widened[HALVES];
    for (unsigned half = 0; half < HALVES; half++) halves[half] = (uint16_t)half;
    loops->widen(widened, halves, format->dtype, HALVES);
    for (unsigned half = 0; half < HALVES; half++) {
        unsigned magnitude = half & 0x7fff;
        double expected = magnitude == infinity_of(format) ? INFINITY : magnitude_of(format, magnitude);
        assert_true(magnitude > infinity_of(format) ? isnan(widened[half])
                                                    : fabsf(widened[half]) == expected);
        assert_int_equal(signbit(widened[half]) != 0, half >> 15);
        float peak = loops->peak(&halves[half], format->dtype, 1, 0);
        assert_true(isnan(widened[half]) ? isnan(peak) : peak == fabsf(widened[half]));
    }
}

/* At every value, at the tie above it, and one float to each side of that tie. */
static void check_narrowing(const struct loops *loops, const struct format *format)
{
    static float floats[HALVES * 4];
    static uint16_t expected[HALVES * 4], got[HALVES * 4];
    size_t count = 0;
    for (unsigned half = 0; half < infinity_of(format); half++) {
        float tie = (float)((magnitude_of(format, half) + magnitude_of(format, half + 1)) / 2);
        const float cases[] = {(float)magnitude_of(format, half), nextafterf(tie, 0), tie,
                               nextafterf(tie, INFINITY)};
        const unsigned nearest[] = {half, half, half + half % 2, half + 1};
        for (size_t i = 0; i < 2 * COUNT_OF(cases); i++, count++) {
            floats[count] = i % 2 ? -cases[i / 2] : cases[i / 2];
            expected[count] = (uint16_t)(nearest[i / 2] | (i % 2) << 15);
        }
    }
    loops->narrow(got, floats, format->dtype, count);
    assert_memory_equal(got, expected, count * sizeof *got);

    float special[] = {INFINITY, 0x1.fffffep127f, NAN, 0};
    memcpy(&special[3], &(uint32_t){0x7f800001}, sizeof(float)); /* A NaN whose only set bit is dropped. */
    loops->narrow(got, special, format->dtype, COUNT_OF(special));
    assert_true(got[0] == infinity_of(format) && got[1] == infinity_of(format));
    assert_true((got[2] & 0x7fff) > infinity_of(format) && (got[3] & 0x7fff) > infinity_of(format));
}

static void conversions_round_to_nearest_even_on_every_instruction_set(void **state)
{
    (void)state;
    size_t count;
    const struct loops *loops = loops_available(&count);
    for (size_t i = 0; i < count * COUNT_OF(formats); i++) {
        check_widening(&loops[i % count], &formats[i / count]);
        check_narrowing(&loops[i % count], &formats[i / count]);
    }
}

static float *rounded(const float *values, ps_dtype dtype)
{
    float *halves = scratch_memory(COUNT * sizeof(float)), *result = scratch_memory(COUNT * sizeof(float));
    loops_best()->narrow(halves, values, dtype, COUNT);
    loops_best()->widen(result, halves, dtype, COUNT);
    return result;
}

static const char *const names[] = {"odd", "large"};
static const size_t counts[] = {3, COUNT - 3}, firsts[] = {0, 3};

static ps_client *declare(struct fixture *server, const ps_options *options)
{
    uint64_t seed = 1;
    const float *values = random_floats(&seed, COUNT);
    ps_optimizer adam = ps_adam(0.01);
    ps_parameter parameters[2];
    for (size_t i = 0; i < 2; i++)
        parameters[i] = (ps_parameter){
            .name = names[i], .values = values + firsts[i], .count = counts[i], .optimizer = &adam};
    ps_client *client = fixture_connect(server, options);
    assert_ok(ps_init(client, parameters, 2, NULL, &err));
    return client;
}

/* Either array may be NULL. 16-bit ones are packed from each tensor's usual address. */
static void exchange(ps_client *client, const float *gradient, float *weights, ps_dtype dtype)
{
    ps_gradient gradients[2];
    ps_tensor tensors[2];
    for (size_t i = 0; i < 2; i++) {
        gradients[i] = (ps_gradient){names[i], gradient ? gradient + firsts[i] : NULL, counts[i], dtype};
        tensors[i] = (ps_tensor){names[i], weights ? weights + firsts[i] : NULL, counts[i], dtype};
    }
    assert_ok(ps_push_pull(client, gradients, gradient ? 2 : 0, tensors, weights ? 2 : 0, NULL, &err));
}

enum way { BY_OPTION_OVER_TCP, BY_OPTION, OWN_HALVES_OVER_TCP, ALLOCATED_HALVES, WAYS };

static void step_in_halves(ps_client *client, const float *gradient, float *weights, ps_dtype dtype,
                           bool allocated)
{
    float *sent = scratch_memory(COUNT * sizeof(float)), *got = scratch_memory(COUNT * sizeof(float));
    if (allocated) assert_ok(ps_allocate(client, COUNT * sizeof(float), (void **)&sent, &err));
    if (allocated) assert_ok(ps_allocate(client, COUNT * sizeof(float), (void **)&got, &err));
    for (size_t i = 0; i < 2; i++)
        loops_best()->narrow(sent + firsts[i], gradient + firsts[i], dtype, counts[i]);
    exchange(client, sent, got, dtype);
    for (size_t i = 0; i < 2; i++)
        loops_best()->widen(weights + firsts[i], got + firsts[i], dtype, counts[i]);
    exchange(client, NULL, sent, dtype); /* A pull by itself takes another path. */
    for (size_t i = 0; i < 2; i++) assert_memory_equal(sent + firsts[i], got + firsts[i], 2 * counts[i]);
}

static void train_narrow(const char *program, const char *const *flags)
{
    for (size_t f = 0; f < COUNT_OF(formats); f++) {
        ps_dtype dtype = formats[f].dtype;
        struct fixture plain = {0}, narrow = {.program = program};
        fixture_start(&plain, NULL);
        fixture_start(&narrow, flags);
        ps_client *reference = declare(&plain, NULL);
        float *expected = scratch_memory(COUNT * sizeof(float)), *got = scratch_memory(COUNT * sizeof(float));
        uint64_t seed = 2;
        for (enum way way = 0; way < WAYS; way++) {
            ps_options options = PS_OPTIONS_INIT;
            options.tcp_only = way == BY_OPTION_OVER_TCP || way == OWN_HALVES_OVER_TCP;
            options.wire_dtype = way <= BY_OPTION ? dtype : PS_FLOAT32;
            ps_client *client = declare(&narrow, &options);
            const float *gradient = random_floats(&seed, COUNT);
            exchange(reference, rounded(gradient, dtype), expected, PS_FLOAT32);
            if (way <= BY_OPTION)
                exchange(client, gradient, got, PS_FLOAT32);
            else
                step_in_halves(client, gradient, got, dtype, way == ALLOCATED_HALVES);
            assert_memory_equal(got, rounded(expected, dtype), COUNT * sizeof(float));
            ps_close(client);
        }
        ps_client *client = fixture_connect(&narrow, NULL);
        exchange(client, NULL, got, PS_FLOAT32);
        assert_memory_equal(got, expected, COUNT * sizeof(float));
        ps_close(client);
        ps_close(reference);
    }
}

static void narrow_training_equals_float_training_on_rounded_gradients(void **state)
{
    (void)state;
    train_narrow(NULL, NULL);
}

static void narrow_training_is_the_same_on_the_gpu_back_end(void **state)
{
    (void)state;
    train_narrow(built("tests/pserver-gpu-double"), LIST("--use_gpu=true"));
}

static void a_gradient_too_large_for_float16_is_refused(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_options options = PS_OPTIONS_INIT;
    options.wire_dtype = PS_FLOAT16;
    ps_client *client = declare(&server, &options);
    ps_gradient gradient = {"odd", (const float[]){1, 65520, 1}, 3, PS_FLOAT32};
    assert_status(ps_push(client, &gradient, 1, NULL, &err), PS_BAD_VALUE, "element 1 is infinite");
    assert_int_equal(stat_of(&server, "step"), 0);
    ps_close(client);
    options.wire_dtype = PS_INT8;
    assert_status(ps_connect(server.address, &options, &client, &err), PS_INVALID, "wire_dtype");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(conversions_round_to_nearest_even_on_every_instruction_set),
        TEST(narrow_training_equals_float_training_on_rounded_gradients),
        TEST(narrow_training_is_the_same_on_the_gpu_back_end),
        TEST(a_gradient_too_large_for_float16_is_refused),
    };
    return cmocka_run_group_tests_name("narrow types", tests, NULL, NULL);
}
