#include "common/optim/summary.h"

#include <math.h>

#include "common/base.h"
#include "common/optim/loops.h"

/* Chan's formula, which stays accurate when the mean dwarfs the deviation. */
static void merge(struct summary *into, const struct summary *part)
{
    if (!into->count) {
        *into = *part;
        return;
    }
    double share = (double)part->count / (double)(into->count + part->count);
    double gap = part->mean - into->mean;
    into->squared_deviations += part->squared_deviations + gap * gap * (double)into->count * share;
    into->mean += gap * share;
    into->abs_sum += part->abs_sum;
    into->min = MIN(into->min, part->min);
    into->max = MAX(into->max, part->max);
    into->count += part->count;
}

void summary_add(struct summary *summary, const float *values, size_t count)
{
    enum { RUN = 1 << 16 };
    for (size_t at = 0; at < count; at += RUN) {
        size_t run = MIN(count - at, (size_t)RUN);
        struct sums sums = loops_best()->sums(values + at, run);
        double offset = sums.shifted / (double)run;
        struct summary part = {.count = run,
                               .mean = values[at] + offset,
                               .squared_deviations = sums.shifted_squares - sums.shifted * offset,
                               .abs_sum = sums.magnitudes,
                               .min = sums.min,
                               .max = sums.max};
        if (part.squared_deviations < 0) part.squared_deviations = 0;
        merge(summary, &part);
    }
}

void summary_add_typed(struct summary *summary, const void *values, ps_dtype dtype, size_t count)
{
    if (dtype == PS_FLOAT32) summary_add(summary, values, count);
    float widened[4096];
    for (size_t at = 0; dtype != PS_FLOAT32 && at < count; at += COUNT_OF(widened)) {
        size_t run = MIN(count - at, COUNT_OF(widened));
        loops_best()->widen(widened, (const uint16_t *)values + at, dtype, run);
        summary_add(summary, widened, run);
    }
}

void summary_scale(struct summary *summary, double positive_factor)
{
    summary->mean *= positive_factor;
    summary->squared_deviations *= positive_factor * positive_factor;
    summary->abs_sum *= positive_factor;
    summary->min *= positive_factor;
    summary->max *= positive_factor;
}

double summary_std(const struct summary *summary)
{
    return sqrt(summary->squared_deviations / (double)summary->count);
}

double summary_l2(const struct summary *summary)
{
    return sqrt(summary->squared_deviations + summary->mean * summary->mean * (double)summary->count);
}
