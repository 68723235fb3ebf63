/* The update rules and the other loops over floats, against plain references. */
#include <float.h>
#include <string.h>

#include "common/base.h"
#include "common/optim/loops.h"
#include "common/optim/optimizer.h"
#include "common/optim/summary.h"
#include "tests/support/workload.h"

#define SGD(...)                                                       \
    {                                                                  \
        .size = sizeof(ps_optimizer), .rule = PS_RULE_SGD, __VA_ARGS__ \
    }
#define ADAM(...)                                                       \
    {                                                                   \
        .size = sizeof(ps_optimizer), .rule = PS_RULE_ADAM, __VA_ARGS__ \
    }
#define ADAMW(...)                                                       \
    {                                                                    \
        .size = sizeof(ps_optimizer), .rule = PS_RULE_ADAMW, __VA_ARGS__ \
    }

static const ps_optimizer optimizers[] = {
    SGD(.lr = 0.1),
    SGD(.lr = 0.1, .weight_decay = 0.05),
    SGD(.lr = 0.1, .dampening = 0.5),
    SGD(.lr = 0.02, .momentum = 0.9),
    SGD(.lr = 0.02, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.05),
    SGD(.lr = 0.02, .momentum = 0.8, .nesterov = true, .weight_decay = 0.05),
    ADAM(.lr = 0.01, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8),
    ADAM(.lr = 0.01, .beta1 = 0.5, .beta2 = 0.9, .eps = 0.1, .weight_decay = 0.05),
    ADAM(.lr = 0.01, .eps = 0.01),
    ADAMW(.lr = 0.01, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 0.1),
};

struct element {
    double weight, first_moment, second_moment;
};

/* As torch.optim documents them; `t` counts from 1. */
static void reference_step(const ps_optimizer *o, int t, double g, struct element *e)
{
    if (o->rule == PS_RULE_ADAMW)
        e->weight -= o->lr * o->weight_decay * e->weight;
    else
        g += o->weight_decay * e->weight;
    if (o->rule != PS_RULE_SGD) {
        e->first_moment = o->beta1 * e->first_moment + (1 - o->beta1) * g;
        e->second_moment = o->beta2 * e->second_moment + (1 - o->beta2) * g * g;
        g = e->first_moment / (1 - pow(o->beta1, t)) /
            (sqrt(e->second_moment / (1 - pow(o->beta2, t))) + o->eps);
    } else if (o->momentum != 0) {
        e->first_moment = t == 1 ? g : o->momentum * e->first_moment + (1 - o->dampening) * g;
        g = o->nesterov ? g + o->momentum * e->first_moment : e->first_moment;
    }
    e->weight -= o->lr * g;
}

static void a_hundred_steps_follow_the_formulas_of_pytorch(void **state)
{
    (void)state;
    enum { RULES = COUNT_OF(optimizers), COUNT = 101 };
    static const double scales[] = {1, 0.25, 3};
    static struct element expected[RULES][COUNT];
    ps_parameter parameters[RULES];
    uint64_t seed = 1;
    for (size_t r = 0; r < RULES; r++) {
        const float *first = random_floats(&seed, COUNT);
        parameters[r] = (ps_parameter){text_of("%zu", r), first, COUNT, .optimizer = &optimizers[r]};
        for (size_t i = 0; i < COUNT; i++) expected[r][i].weight = first[i];
    }
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_client *client = fixture_connect(&server, NULL);
    assert_ok(ps_init(client, parameters, RULES, NULL, &err));
    int steps_of[RULES] = {0};
    for (size_t step = 0; step < 110; step++) {
        ps_push_options options = PS_PUSH_OPTIONS_INIT;
        options.scale = scales[step % COUNT_OF(scales)];
        ps_gradient gradients[RULES];
        size_t count = 0;
        for (size_t r = 0; r < RULES; r++) {
            if (step % 11 == r) continue; /* Each parameter counts its own steps. */
            float *gradient = random_floats(&seed, COUNT);
            gradient[0] = 0;
            gradients[count++] = (ps_gradient){parameters[r].name, gradient, COUNT, PS_FLOAT32};
            steps_of[r]++;
            for (size_t i = 0; i < COUNT; i++)
                reference_step(&optimizers[r], steps_of[r], options.scale * gradient[i], &expected[r][i]);
        }
        assert_ok(ps_push(client, gradients, count, &options, &err));
    }
    for (size_t r = 0; r < RULES; r++) {
        float got[COUNT];
        assert_ok(ps_pull(client, &(ps_tensor){parameters[r].name, got, COUNT, PS_FLOAT32}, 1, &err));
        for (size_t i = 0; i < COUNT; i++)
            if (!(fabs(got[i] - expected[r][i].weight) < 4e-6))
                fail_msg("optimizer %zu, element %zu: got %.9g, expected %.9g", r, i, got[i],
                         expected[r][i].weight);
    }
    ps_close(client);
}

static struct optimizer checked(const ps_optimizer *given)
{
    struct optimizer optimizer;
    assert_ok(optimizer_from_public(given, &optimizer, &err));
    return optimizer;
}

enum { ROOM = 300 };

struct planes {
    float values[MAX_PLANES][ROOM];
};

static void aim(struct update *update, const struct planes *from, struct planes *to, size_t offset)
{
    for (size_t plane = 0; plane < MAX_PLANES; plane++) {
        update->from[plane] = from->values[plane] + offset;
        update->to[plane] = to->values[plane] + offset;
    }
}

static void every_instruction_set_gives_the_same_bits(void **state)
{
    (void)state;
    size_t sets;
    const struct loops *loops = loops_available(&sets);
    print_message("comparing up to %s\n", loops[sets - 1].name);
    uint64_t seed = 2;
    for (int round = 0; round < 2000; round++) {
        struct optimizer optimizer = checked(&optimizers[random_next(&seed) % COUNT_OF(optimizers)]);
        struct planes before, expected;
        float gradient[ROOM], magnitude = round % 5 ? 1 : 1e-20f; /* Its square is subnormal. */
        random_fill(&seed, gradient, ROOM);
        for (size_t plane = 0; plane < MAX_PLANES; plane++) random_fill(&seed, before.values[plane], ROOM);
        for (size_t i = 0; i < ROOM; i++)
            before.values[2][i] = fabsf(before.values[2][i]) * magnitude * magnitude;
        size_t offset = random_next(&seed) % 17, count = random_next(&seed) % (ROOM - 17);
        struct update update = {.coefficients =
                                    optimizer_coefficients(&optimizer, random_next(&seed) % 4, magnitude),
                                .count = 1};
        expected = before;
        for (size_t i = 0; i < count; i++) { /* One at a time, so that no vector is used. */
            update.gradient = gradient + round % 3 + i;
            aim(&update, &expected, &expected, offset + i);
            loops[0].update(&update);
        }
        update.gradient = gradient + round % 3;
        update.count = (uint32_t)count;
        for (size_t set = 0; set < sets; set++) {
            struct planes in_place = before, source = before, target = before;
            for (size_t plane = 0; plane <= optimizer_slots(&optimizer); plane++)
                memset(target.values[plane] + offset, 0xff, count * sizeof(float));
            aim(&update, &in_place, &in_place, offset);
            loops[set].update(&update);
            aim(&update, &source, &target, offset);
            loops[set].update(&update);
            assert_memory_equal(&in_place, &expected, sizeof expected);
            assert_memory_equal(&target, &expected, sizeof expected);
            assert_memory_equal(&source, &before, sizeof before);
        }
    }
}

static void the_peak_is_found_wherever_it_lies(void **state)
{
    (void)state;
    static const float peaks[] = {-2, 2, FLT_MAX, -INFINITY, NAN, -NAN};
    size_t sets;
    const struct loops *loops = loops_available(&sets);
    float *values = random_floats(&(uint64_t){3}, ROOM) + 1;
    for (size_t set = 0; set < sets; set++) {
        assert_true(loops[set].peak(values, PS_FLOAT32, 0, 0) == 0 &&
                    loops[set].peak(values, PS_FLOAT32, 200, 7) == 7);
        assert_true(isnan(loops[set].peak(values, PS_FLOAT32, 200, NAN)));
        for (size_t at = 0; at < 200; at++) {
            for (size_t k = 0; k < COUNT_OF(peaks); k++) {
                values[at] = peaks[k];
                float peak = loops[set].peak(values, PS_FLOAT32, 200, 0);
                assert_true(isnan(peaks[k]) ? isnan(peak) : peak == fabsf(peaks[k]));
                assert_true(loops[set].peak(values, PS_FLOAT32, at, 0) < 1);
            }
            values[at] = 0.5f;
        }
    }
}

static void assert_close(double got, long double expected)
{
    if (!(fabsl(got - expected) <= 1e-9 * fabsl(expected)))
        fail_msg("got %.15g, expected %.15Lg", got, expected);
}

static void check_summary(const float *values, size_t count, size_t split)
{
    long double sum = 0, magnitudes = 0, squares = 0, deviations = 0;
    double least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        sum += values[i];
        magnitudes += fabsf(values[i]);
        squares += (long double)values[i] * values[i];
        least = fmin(least, values[i]);
        most = fmax(most, values[i]);
    }
    for (size_t i = 0; i < count; i++) deviations += (values[i] - sum / count) * (values[i] - sum / count);
    struct summary summary = {0};
    summary_add(&summary, values, split);
    summary_add(&summary, values + split, count - split);
    summary_scale(&summary, 2);
    assert_true(summary.count == count && summary.min == 2 * least && summary.max == 2 * most);
    assert_close(summary.mean, 2 * sum / count);
    assert_close(summary.abs_sum, 2 * magnitudes);
    assert_close(summary_std(&summary), 2 * sqrtl(deviations / count));
    assert_close(summary_l2(&summary), 2 * sqrtl(squares));

    size_t sets;
    const struct loops *loops = loops_available(&sets);
    for (size_t set = 0; set < sets; set++) {
        struct sums sums = loops[set].sums(values, count);
        assert_true(sums.min == least && sums.max == most);
        assert_close(sums.shifted + values[0] * (double)count, sum);
        assert_close(sums.magnitudes, magnitudes);
    }
}

static void summaries_match_two_passes_in_long_double(void **state)
{
    (void)state;
    static const size_t counts[] = {1, 2, 17, 65536, 65537, 150001};
    static const struct {
        float mean, spread;
    } ranges[] = {{0, 1}, {1e5f, 1}, {-3, 0}, {0, FLT_MAX}, {0, 1e-30f}};
    uint64_t seed = 4;
    for (size_t c = 0; c < COUNT_OF(counts); c++) {
        for (size_t r = 0; r < COUNT_OF(ranges); r++) {
            float *values = random_floats(&seed, counts[c]);
            for (size_t i = 0; i < counts[c]; i++) values[i] = ranges[r].mean + ranges[r].spread * values[i];
            check_summary(values, counts[c], r % 2 ? random_next(&seed) % counts[c] : 0);
        }
    }
}

static void settings_that_make_no_sense_are_refused_by_name(void **state)
{
    (void)state;
    static const struct {
        ps_optimizer given;
        const char *complaint;
    } cases[] = {
        {SGD(.lr = -0.1), "lr is -0.1"},
        {SGD(.lr = NAN), "lr is nan"},
        {SGD(.lr = INFINITY), "lr is inf"},
        {SGD(.weight_decay = -1), "weight_decay is -1"},
        {SGD(.momentum = 1.5), "momentum is 1.5"},
        {SGD(.dampening = -1), "dampening is -1"},
        {SGD(.nesterov = true), "nesterov"},
        {SGD(.nesterov = true, .momentum = 0.9, .dampening = 0.1), "no dampening"},
        {SGD(.beta1 = 0.9), "SGD has no beta1"},
        {ADAM(.eps = 1e-8, .momentum = 0.9), "Adam has no momentum"},
        {ADAM(.eps = 1e-8, .beta1 = 1), "beta1 is 1"},
        {ADAMW(.eps = 1e-8, .beta2 = 1), "beta2 is 1"},
        {ADAMW(.eps = 0), "eps is 0"},
        {{.size = sizeof(ps_optimizer), .rule = (ps_rule)99}, "rule 99"},
        {{.rule = PS_RULE_SGD}, "size 0"},
    };
    struct optimizer optimizer;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_status(optimizer_from_public(&cases[i].given, &optimizer, &err), PS_INVALID,
                      cases[i].complaint);
    double newer[SETTING_COUNT + 1] = {0.1};
    assert_ok(optimizer_from_settings(PS_RULE_SGD, newer, COUNT_OF(newer), &optimizer, &err));
    newer[SETTING_COUNT] = 1;
    assert_status(optimizer_from_settings(PS_RULE_SGD, newer, COUNT_OF(newer), &optimizer, &err), PS_INVALID,
                  "newer");
}

static void the_largest_gradient_that_is_allowed_leaves_everything_finite(void **state)
{
    (void)state;
    for (size_t r = 0; r < COUNT_OF(optimizers); r++) {
        struct optimizer optimizer = checked(&optimizers[r]);
        float gradient = (float)optimizer_gradient_limit(&optimizer);
        struct planes planes = {{{1}}};
        struct update update = {optimizer_coefficients(&optimizer, 0, 1), 1, .gradient = &gradient};
        aim(&update, &planes, &planes, 0);
        for (int step = 0; step < 5; step++) loops_best()->update(&update);
        for (size_t plane = 0; plane < MAX_PLANES; plane++)
            if (!isfinite(planes.values[plane][0]))
                fail_msg("optimizer %zu overflowed in plane %zu", r, plane);
    }
}

static void threads_change_no_bit(void **state)
{
    (void)state;
    const char *const *const flags[] = {LIST("--threads=1"),
                                        LIST("--threads=3", "--enable_parallel_vector=0"),
                                        LIST("--threads=3", "--enable_parallel_vector=1"),
                                        LIST("--threads=16", "--enable_parallel_vector=100000")};
    struct workload workload = workload_new(400003, ps_adamw(0.01));
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        struct fixture server = {0};
        fixture_start(&server, flags[i]);
        workload_train(&workload, &server, 10);
        assert_int_equal(workload_check(&workload, &server), 10);
        fixture_stop(&server);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_hundred_steps_follow_the_formulas_of_pytorch),
        TEST(every_instruction_set_gives_the_same_bits),
        TEST(the_peak_is_found_wherever_it_lies),
        TEST(summaries_match_two_passes_in_long_double),
        TEST(settings_that_make_no_sense_are_refused_by_name),
        TEST(the_largest_gradient_that_is_allowed_leaves_everything_finite),
        TEST(threads_change_no_bit),
    };
    return cmocka_run_group_tests_name("optimizers", tests, NULL, NULL);
}
