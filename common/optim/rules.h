/* The update rules, each written once for one element. The CPU's loops and the GPU's kernels are both
 * generated from KERNELS, and both are built without fused multiply-add so that their bits agree. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include "pserver.h"

#ifdef __CUDACC__
#define RULE static inline __host__ __device__
#else
#define RULE static inline __attribute__((always_inline))
#endif

/* A parameter has a plane of weights, and one more for each slot of optimizer state. */
enum { MAX_SLOTS = 2, MAX_PLANES = 1 + MAX_SLOTS };

/* X(name, slots): name##_rule updates the weight value[0] and its state value[1..slots]. */
#define KERNELS(X) X(sgd, 0) X(momentum, 1) X(adam, 2)

enum kernel {
#define KERNEL_ENUM(name, slots) KERNEL_##name,
    KERNELS(KERNEL_ENUM) KERNEL_COUNT
#undef KERNEL_ENUM
};

/* What is constant over one parameter in one step, worked out in double precision beforehand. */
struct coefficients {
    uint32_t kernel; /* an enum kernel */
    float scale;     /* of the incoming gradient */
    float l2;        /* weight decay that joins the gradient */
    float rate;
    union {
        struct {
            float keep, take;       /* the velocity's shares of itself and of the gradient */
            float direct, velocity; /* the step's shares of the gradient and of the velocity */
        } momentum;
        struct {
            float shrink; /* decoupled weight decay */
            float take1, keep2, take2;
            float unbias2; /* 1 / sqrt(1 - beta2^t); the first moment's correction is in `rate` */
            float eps;
        } adam;
    };
};

RULE float full_gradient(const struct coefficients *c, float gradient, float weight)
{
    return c->scale * gradient + c->l2 * weight;
}

RULE void sgd_rule(const struct coefficients *c, float gradient, float *value)
{
    value[0] -= c->rate * full_gradient(c, gradient, value[0]);
}

RULE void momentum_rule(const struct coefficients *c, float gradient, float *value)
{
    float g = full_gradient(c, gradient, value[0]);
    value[1] = c->momentum.keep * value[1] + c->momentum.take * g;
    value[0] -= c->rate * (c->momentum.direct * g + c->momentum.velocity * value[1]);
}

RULE void adam_rule(const struct coefficients *c, float gradient, float *value)
{
    float g = full_gradient(c, gradient, value[0]);
    value[1] += c->adam.take1 * (g - value[1]);
    value[2] = c->adam.keep2 * value[2] + c->adam.take2 * g * g;
    float denominator = sqrtf(value[2]) * c->adam.unbias2 + c->adam.eps;
    value[0] = c->adam.shrink * value[0] - c->rate * (value[1] / denominator);
}

/* One rule over one run of elements. from[p] and to[p] are the same run, or do not overlap at all; planes
 * that the kernel lacks are NULL. */
struct update {
    struct coefficients coefficients;
    uint32_t count;
    const void *gradient;
    const float *from[MAX_PLANES];
    float *to[MAX_PLANES];
    void *echo; /* NULL, or where a copy of the new weights goes; only in the host's memory */
    ps_dtype gradient_dtype, echo_dtype; /* float32, float16 or bfloat16 */
};

/* Updates element i of `update`, a struct update held by value with a float32 gradient, and gives its weight.
 */
#define UPDATE_ELEMENT(name, slots, update, i)                                                 \
    ({                                                                                         \
        float value[1 + (slots)];                                                              \
        for (int plane = 0; plane <= (slots); plane++) value[plane] = (update).from[plane][i]; \
        name##_rule(&(update).coefficients, ((const float *)(update).gradient)[i], value);     \
        for (int plane = 0; plane <= (slots); plane++) (update).to[plane][i] = value[plane];   \
        value[0];                                                                              \
    })
