#include "common/optim/loops.h"

#include "common/base.h"
#include "common/optim/narrow.h"

#define BODY static inline __attribute__((always_inline))

typedef uint16_t __attribute__((aligned(1), may_alias)) unaligned_half;

BODY void widen_body(float *restrict to, const void *from, ps_dtype dtype, size_t count)
{
    const unaligned_half *restrict halves = from;
    if (dtype == PS_BFLOAT16)
        for (size_t i = 0; i < count; i++) to[i] = bfloat16_widen(halves[i]);
    else if (dtype == PS_FLOAT16)
        for (size_t i = 0; i < count; i++) to[i] = float16_widen(halves[i]);
    else if (count)
        memcpy(to, from, count * sizeof *to);
}

BODY void narrow_body(void *to, const float *restrict from, ps_dtype dtype, size_t count)
{
    unaligned_half *restrict halves = to;
    if (dtype == PS_BFLOAT16)
        for (size_t i = 0; i < count; i++) halves[i] = (uint16_t)bfloat16_narrow(from[i]);
    else if (dtype == PS_FLOAT16)
        for (size_t i = 0; i < count; i++) halves[i] = (uint16_t)float16_narrow(from[i]);
    else if (count)
        memcpy(to, from, count * sizeof *from);
}

/* ivdep holds: an element is read before it is written, and no other element depends on it. */
#define EACH_ELEMENT _Pragma("GCC ivdep") for (size_t i = 0; i < u.count; i++)
#define UPDATE_CASE(name, slots)                                                  \
    case KERNEL_##name:                                                           \
        if (u.echo)                                                               \
            EACH_ELEMENT((float *)u.echo)[i] = UPDATE_ELEMENT(name, slots, u, i); \
        else                                                                      \
            EACH_ELEMENT UPDATE_ELEMENT(name, slots, u, i);                       \
        break;

/* `u` is a copy, which the loop's stores cannot be taken to change. Its gradient and echo are float32. */
BODY void update_floats(const struct update u)
{
    switch (u.coefficients.kernel) {
        KERNELS(UPDATE_CASE)
    }
}

/* 16-bit gradients and echoes pass through a run that stays in the first-level cache. */
BODY void update_body(const struct update *update)
{
    enum { RUN = 512 };
    float widened[RUN] __attribute__((aligned(64)));
    bool widens = update->gradient_dtype != PS_FLOAT32, narrows = update->echo_dtype != PS_FLOAT32;
    for (size_t at = 0; at < update->count;) {
        struct update run = *update;
        run.count = widens || narrows ? MIN(update->count - at, (size_t)RUN) : update->count;
        for (int plane = 0; plane < MAX_PLANES && at; plane++)
            if (run.to[plane]) run.from[plane] += at, run.to[plane] += at;
        if (widens)
            widen_body(widened, (const uint16_t *)update->gradient + at, run.gradient_dtype, run.count);
        run.gradient = widens ? widened : (const float *)update->gradient + at;
        run.echo = narrows || !update->echo ? NULL : (float *)update->echo + at;
        update_floats(run);
        if (narrows) narrow_body((uint16_t *)update->echo + at, run.to[0], run.echo_dtype, run.count);
        at += run.count;
    }
}

/* Without their signs, floats sort as their bits do. Several vectors at once, so that no comparison waits for
 * the last. */
#define PEAK_BITS(type, values, count)                                                                 \
    ({                                                                                                 \
        enum { LANES = 256 / sizeof(type) };                                                           \
        typedef typeof(type) __attribute__((may_alias)) word;                                          \
        const word *words = (values);                                                                  \
        type mask = (type) ~(type)0 >> 1, most = 0, lanes[LANES] = {0};                                \
        size_t at = 0;                                                                                 \
        for (; at + LANES <= (count); at += LANES)                                                     \
            for (size_t i = 0; i < LANES; i++) lanes[i] = MAX(lanes[i], (type)(words[at + i] & mask)); \
        for (size_t i = 0; i < LANES; i++) most = MAX(most, lanes[i]);                                 \
        for (; at < (count); at++) most = MAX(most, (type)(words[at] & mask));                         \
        most;                                                                                          \
    })

BODY float peak_body(const void *values, ps_dtype dtype, size_t count, float so_far)
{
    uint32_t bits =
        dtype == PS_FLOAT32 ? PEAK_BITS(uint32_t, values, count) : PEAK_BITS(uint16_t, values, count);
    if (dtype != PS_FLOAT32)
        bits = bits_of_float(dtype == PS_BFLOAT16 ? bfloat16_widen(bits) : float16_widen(bits));
    return float_of_bits(MAX(bits, bits_of_float(fabsf(so_far))));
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

/* clang-format off */
#define DEFINE_LOOPS(set, ...)                                                                            \
    __VA_ARGS__ static void set##_update(const struct update *update) { update_body(update); }            \
    __VA_ARGS__ static float set##_peak(const void *values, ps_dtype dtype, size_t count, float so_far)   \
    { return peak_body(values, dtype, count, so_far); }                                                   \
    __VA_ARGS__ static struct sums set##_sums(const float *values, size_t count)                          \
    { return sums_body(values, count); }                                                                  \
    __VA_ARGS__ static void set##_widen(float *to, const void *from, ps_dtype dtype, size_t count)        \
    { widen_body(to, from, dtype, count); }                                                               \
    __VA_ARGS__ static void set##_narrow(void *to, const float *from, ps_dtype dtype, size_t count)       \
    { narrow_body(to, from, dtype, count); }
#define LOOPS(set) {#set, set##_update, set##_peak, set##_sums, set##_widen, set##_narrow}
/* clang-format on */

DEFINE_LOOPS(baseline, )
#ifdef __x86_64__
DEFINE_LOOPS(avx2, __attribute__((target("avx2"))))
DEFINE_LOOPS(avx512, __attribute__((target("avx512f,avx512bw,avx512vl"))))
#endif

static const struct loops all_loops[] = {
    LOOPS(baseline),
#ifdef __x86_64__
    LOOPS(avx2),
    LOOPS(avx512),
#endif
};

const struct loops *loops_available(size_t *count)
{
    *count = 1;
#ifdef __x86_64__
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (__builtin_cpu_supports("avx2")) *count = avx512 ? 3 : 2;
#endif
    return all_loops;
}

const struct loops *loops_best(void)
{
    size_t count;
    const struct loops *available = loops_available(&count);
    return &available[count - 1];
}
