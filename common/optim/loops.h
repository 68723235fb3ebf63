/* The loops over floats, compiled once for each instruction set and chosen at run time. */
#pragma once

#include "common/optim/rules.h"

#ifdef __cplusplus
extern "C" {
#endif

/* "Shifted" sums are of each value less the first, which keeps a variance from cancelling away. */
struct sums {
    double shifted, shifted_squares, magnitudes;
    float min, max;
};

/* A `dtype` here is float32, float16 or bfloat16. */
struct loops {
    const char *name;
    /* Gives the same bits on every instruction set. */
    void (*update)(const struct update *update);
    /* The largest of |values[i]| and `so_far`, where NaN counts as larger than infinity. */
    float (*peak)(const void *values, ps_dtype dtype, size_t count, float so_far);
    /* `count` is at least 1. */
    struct sums (*sums)(const float *values, size_t count);
    /* From and to `dtype`, which need not be aligned. */
    void (*widen)(float *to, const void *from, ps_dtype dtype, size_t count);
    void (*narrow)(void *to, const float *from, ps_dtype dtype, size_t count);
};

/* Those that this CPU can run, from the baseline up. */
const struct loops *loops_available(size_t *count);
const struct loops *loops_best(void);

#ifdef __cplusplus
}
#endif
