#include "common/optim/loops.h"

#include <string.h>

#include "common/base.h"

#define BODY static inline __attribute__((always_inline))

/* ivdep holds: an element is read before it is written, and no other element depends on it. */
#define UPDATE_CASE(name, slots)                                                                     \
    case KERNEL_##name:                                                                              \
        _Pragma("GCC ivdep") for (size_t i = 0; i < u.count; i++) UPDATE_ELEMENT(name, slots, u, i); \
        break;

BODY void update_body(const struct update *update)
{
    const struct update u = *update; /* A copy, which the loop's stores cannot be taken to change. */
    switch (u.coefficients.kernel) {
        KERNELS(UPDATE_CASE)
    }
}

BODY uint32_t magnitude_bits(const float *value)
{
    uint32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits & INT32_MAX;
}

/* Without their signs, floats sort as their bits do. */
BODY float peak_body(const float *values, size_t count, float so_far)
{
    enum { LANES = 64 }; /* Several vectors at once, so that no comparison waits for the last. */
    uint32_t peak = magnitude_bits(&so_far), lanes[LANES] = {0};
    size_t at = 0;
    for (; at + LANES <= count; at += LANES)
        for (size_t i = 0; i < LANES; i++) lanes[i] = MAX(lanes[i], magnitude_bits(&values[at + i]));
    for (size_t i = 0; i < LANES; i++) peak = MAX(peak, lanes[i]);
    for (; at < count; at++) peak = MAX(peak, magnitude_bits(&values[at]));
    memcpy(&so_far, &peak, sizeof peak);
    return so_far;
}

BODY struct sums sums_body(const float *values, size_t count)
{
    double first = values[0], shifted = 0, squares = 0, magnitudes = 0;
    float least = values[0], most = values[0];
#pragma omp simd reduction(+ : shifted, squares, magnitudes) reduction(min : least) reduction(max : most)
    for (size_t i = 0; i < count; i++) {
        float value = values[i];
        shifted += value - first;
        squares += (value - first) * (value - first);
        magnitudes += fabs((double)value);
        least = value < least ? value : least;
        most = value > most ? value : most;
    }
    return (struct sums){shifted, squares, magnitudes, least, most};
}

#define DEFINE_LOOPS(set, ...)                                                           \
    __VA_ARGS__ static void set##_update(const struct update *update)                    \
    {                                                                                    \
        update_body(update);                                                             \
    }                                                                                    \
    __VA_ARGS__ static float set##_peak(const float *values, size_t count, float so_far) \
    {                                                                                    \
        return peak_body(values, count, so_far);                                         \
    }                                                                                    \
    __VA_ARGS__ static struct sums set##_sums(const float *values, size_t count)         \
    {                                                                                    \
        return sums_body(values, count);                                                 \
    }

DEFINE_LOOPS(baseline, )
#ifdef __x86_64__
DEFINE_LOOPS(avx2, __attribute__((target("avx2"))))
DEFINE_LOOPS(avx512, __attribute__((target("avx512f"))))
#endif

static const struct loops all_loops[] = {
    {"baseline", baseline_update, baseline_peak, baseline_sums},
#ifdef __x86_64__
    {"avx2", avx2_update, avx2_peak, avx2_sums},
    {"avx512", avx512_update, avx512_peak, avx512_sums},
#endif
};

const struct loops *loops_available(size_t *count)
{
    *count = 1;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) *count = __builtin_cpu_supports("avx512f") ? 3 : 2;
#endif
    return all_loops;
}

const struct loops *loops_best(void)
{
    size_t count;
    const struct loops *available = loops_available(&count);
    return &available[count - 1];
}
