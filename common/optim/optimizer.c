#include "common/optim/optimizer.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

#include "common/base.h"

#define USES(name) (1u << SETTING_##name)
#define ADAM_SETTINGS (USES(lr) | USES(weight_decay) | USES(beta1) | USES(beta2) | USES(eps))

static const struct {
    const char *name;
    unsigned settings;
    bool squares_gradient;
} rules[] = {
    [NO_RULE] = {"no optimizer", 0, false},
    [PS_RULE_SGD] = {"SGD", USES(lr) | USES(weight_decay) | USES(momentum) | USES(dampening) | USES(nesterov),
                     false},
    [PS_RULE_ADAM] = {"Adam", ADAM_SETTINGS, true},
    [PS_RULE_ADAMW] = {"AdamW", ADAM_SETTINGS, true},
};

static const struct {
    const char *name;
    double least, most;
    const char *range;
} limits[SETTING_COUNT] = {
    [SETTING_lr] = {"lr", 0, 1e18, "from 0 to 1e18"},
    [SETTING_weight_decay] = {"weight_decay", 0, 1e18, "from 0 to 1e18"},
    [SETTING_momentum] = {"momentum", 0, 1, "from 0 to 1"},
    [SETTING_dampening] = {"dampening", 0, 1, "from 0 to 1"},
    [SETTING_beta1] = {"beta1", 0, 1 - DBL_EPSILON, "at least 0 and below 1"},
    [SETTING_beta2] = {"beta2", 0, 1 - DBL_EPSILON, "at least 0 and below 1"},
    /* With an eps of zero, a gradient of zero would divide 0 by 0. */
    [SETTING_eps] = {"eps", 1e-37, 1e18, "from 1e-37 to 1e18"},
    [SETTING_nesterov] = {"nesterov", 0, 1, "false or true"},
};

static ps_status check_settings(const struct optimizer *optimizer, ps_error *err)
{
    const char *rule = rules[optimizer->rule].name;
    const double *s = optimizer->setting;
    for (unsigned i = 0; i < SETTING_COUNT; i++) {
        bool used = rules[optimizer->rule].settings >> i & 1;
        if (!used && s[i] != 0)
            return ps_fail(err, PS_INVALID, "%s has no %s: got %g, expected 0", rule, limits[i].name, s[i]);
        if (used && !(s[i] >= limits[i].least && s[i] <= limits[i].most))
            return ps_fail(err, PS_INVALID, "%s's %s is %g, expected a value %s", rule, limits[i].name, s[i],
                           limits[i].range);
    }
    if (s[SETTING_nesterov] != 0 && (s[SETTING_momentum] == 0 || s[SETTING_dampening] != 0))
        return ps_fail(err, PS_INVALID,
                       "nesterov came with momentum %g and dampening %g, expected momentum and no dampening",
                       s[SETTING_momentum], s[SETTING_dampening]);
    return PS_OK;
}

ps_status optimizer_from_settings(uint32_t rule, const double *settings, size_t count, struct optimizer *out,
                                  ps_error *err)
{
    if (rule >= COUNT_OF(rules))
        return ps_fail(err, PS_INVALID, "optimizer rule %u is unknown, expected SGD, Adam or AdamW", rule);
    *out = (struct optimizer){.rule = rule};
    for (size_t i = 0; i < count; i++) {
        if (i < SETTING_COUNT)
            out->setting[i] = settings[i];
        else if (settings[i] != 0)
            return ps_fail(err, PS_INVALID, "optimizer setting %zu is newer than pserver " PS_VERSION, i);
    }
    return check_settings(out, err);
}

ps_status optimizer_from_public(const ps_optimizer *given, struct optimizer *out, ps_error *err)
{
    if (!given) return optimizer_from_settings(NO_RULE, NULL, 0, out, err);
    if (given->size != sizeof *given || given->rule < PS_RULE_SGD)
        return ps_fail(err, PS_INVALID,
                       "the optimizer has size %zu and rule %d, expected one made by this library's "
                       "ps_sgd, ps_adam or ps_adamw",
                       given->size, (int)given->rule);
#define SETTING_VALUE(name) given->name,
    const double settings[] = {SETTINGS(SETTING_VALUE)};
    return optimizer_from_settings(given->rule, settings, SETTING_COUNT, out, err);
}

size_t optimizer_settings_used(const struct optimizer *optimizer)
{
    size_t count = SETTING_COUNT;
    while (count && optimizer->setting[count - 1] == 0) count--;
    return count;
}

bool optimizer_equal(const struct optimizer *a, const struct optimizer *b)
{
    bool equal = a->rule == b->rule;
    for (unsigned i = 0; i < SETTING_COUNT; i++) equal &= a->setting[i] == b->setting[i];
    return equal;
}

const char *optimizer_describe(const struct optimizer *optimizer, char text[OPTIMIZER_TEXT_BYTES])
{
    int at = snprintf(text, OPTIMIZER_TEXT_BYTES, "%s", rules[optimizer->rule].name);
    if (optimizer->rule == NO_RULE) return text;
    for (unsigned i = 0; i < SETTING_COUNT; i++)
        if (i == SETTING_lr || optimizer->setting[i] != 0)
            at += snprintf(text + at, OPTIMIZER_TEXT_BYTES - at, "%s%s=%.9g", i ? ", " : "(", limits[i].name,
                           optimizer->setting[i]);
    snprintf(text + at, OPTIMIZER_TEXT_BYTES - at, ")");
    return text;
}

static enum kernel kernel_of(const struct optimizer *optimizer)
{
    if (optimizer->rule == PS_RULE_ADAM || optimizer->rule == PS_RULE_ADAMW) return KERNEL_adam;
    return optimizer->setting[SETTING_momentum] != 0 ? KERNEL_momentum : KERNEL_sgd;
}

unsigned optimizer_slots(const struct optimizer *optimizer)
{
#define KERNEL_SLOTS(name, slots) slots,
    static const unsigned slots[] = {KERNELS(KERNEL_SLOTS)};
    return slots[kernel_of(optimizer)];
}

double optimizer_gradient_limit(const struct optimizer *optimizer)
{
    if (rules[optimizer->rule].squares_gradient) return 0x1.fffp63; /* Just under sqrt(FLT_MAX). */
    /* The velocity grows to 1 / (1 - momentum) times a steady gradient. The 2 is room for rounding. */
    const double *s = optimizer->setting;
    double gain = MAX(s[SETTING_lr], 1) / MAX(1 - s[SETTING_momentum], FLT_EPSILON);
    return gain > 1 ? FLT_MAX / (2 * gain) : FLT_MAX;
}

struct coefficients optimizer_coefficients(const struct optimizer *optimizer, uint64_t state_steps,
                                           float scale)
{
    const double *s = optimizer->setting;
    double lr = s[SETTING_lr], decay = s[SETTING_weight_decay];
    struct coefficients c = {
        .kernel = kernel_of(optimizer), .scale = scale, .l2 = (float)decay, .rate = (float)lr};
    if (c.kernel == KERNEL_momentum) {
        bool nesterov = s[SETTING_nesterov] != 0;
        c.momentum.keep = (float)s[SETTING_momentum];
        c.momentum.take = state_steps ? (float)(1 - s[SETTING_dampening]) : 1; /* As in PyTorch. */
        c.momentum.direct = nesterov ? 1 : 0;
        c.momentum.velocity = nesterov ? c.momentum.keep : 1;
    } else if (c.kernel == KERNEL_adam) {
        bool decoupled = optimizer->rule == PS_RULE_ADAMW;
        double t = (double)state_steps + 1;
        c.l2 = decoupled ? 0 : (float)decay;
        c.rate = (float)(lr / (1 - pow(s[SETTING_beta1], t)));
        c.adam.shrink = decoupled ? (float)(1 - lr * decay) : 1;
        c.adam.take1 = (float)(1 - s[SETTING_beta1]);
        c.adam.keep2 = (float)s[SETTING_beta2];
        c.adam.take2 = (float)(1 - s[SETTING_beta2]);
        c.adam.unbias2 = (float)(1 / sqrt(1 - pow(s[SETTING_beta2], t)));
        c.adam.eps = (float)s[SETTING_eps];
    }
    return c;
}
