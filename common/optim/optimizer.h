/* Optimizer settings: their limits, and what they mean for one step. */
#pragma once

#include "common/error.h"
#include "common/optim/rules.h"

/* Settings are sent and stored by position, so this list only grows at its end. */
#define SETTINGS(X) X(lr) X(weight_decay) X(momentum) X(dampening) X(beta1) X(beta2) X(eps) X(nesterov)

enum setting {
#define SETTING_ENUM(name) SETTING_##name,
    SETTINGS(SETTING_ENUM) SETTING_COUNT
#undef SETTING_ENUM
};

enum { NO_RULE = 0, OPTIMIZER_TEXT_BYTES = 192 };

struct optimizer {
    uint32_t rule; /* a ps_rule, or NO_RULE */
    double setting[SETTING_COUNT];
};

/* Builds an optimizer from settings by position; absent ones are zero. Refuses what it cannot honour. */
ps_status optimizer_from_settings(uint32_t rule, const double *settings, size_t count, struct optimizer *out,
                                  ps_error *err);
/* As above. NULL gives NO_RULE. */
ps_status optimizer_from_public(const ps_optimizer *given, struct optimizer *out, ps_error *err);

/* How many settings there are without the zeros at the end. */
size_t optimizer_settings_used(const struct optimizer *optimizer);
bool optimizer_equal(const struct optimizer *a, const struct optimizer *b);
/* Writes, for instance, "SGD(lr=0.1, momentum=0.9)", and returns `text`. */
const char *optimizer_describe(const struct optimizer *optimizer, char text[OPTIMIZER_TEXT_BYTES]);
/* The planes of state that its steps use. */
unsigned optimizer_slots(const struct optimizer *optimizer);
/* The largest magnitude of a scaled gradient that does not overflow the rule's arithmetic. */
double optimizer_gradient_limit(const struct optimizer *optimizer);
/* `state_steps` counts the earlier steps that used the optimizer's state. */
struct coefficients optimizer_coefficients(const struct optimizer *optimizer, uint64_t state_steps,
                                           float scale);
