/* Statistics of a run of values, which can be merged with those of another. */
#pragma once

#include "pserver.h"

struct summary {
    uint64_t count;
    double mean;
    double squared_deviations; /* from the mean, summed */
    double abs_sum;
    double min, max;
};

void summary_add(struct summary *summary, const float *values, size_t count);
/* As above, for float32, float16 or bfloat16. */
void summary_add_typed(struct summary *summary, const void *values, ps_dtype dtype, size_t count);
void summary_scale(struct summary *summary, double positive_factor);
/* The population's standard deviation, as NumPy's std gives by default. */
double summary_std(const struct summary *summary);
double summary_l2(const struct summary *summary);
