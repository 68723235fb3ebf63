#include "store/tensors.h"

#include <float.h>
#include <inttypes.h>

#include "common/optim/dtype.h"

static ps_status check_against(const struct tensor *tensor, const struct spec *spec, bool pushed,
                               ps_error *err)
{
    const char *action = pushed ? "push to" : "pull of";
    char shape[SHAPE_TEXT_BYTES];
    if (tensor->dtype != spec->dtype)
        return ps_fail(err, PS_MISMATCH, "%s '%.200s': got %s, expected %s", action, spec->name,
                       dtype_name(tensor->dtype), dtype_name(spec->dtype));
    if (tensor->count != spec->count)
        return ps_fail(err, PS_MISMATCH, "%s '%.200s': got %" PRIu64 " values, expected %" PRIu64 "%s%s",
                       action, spec->name, tensor->count, spec->count, spec->dims ? " for its shape " : "",
                       spec->dims ? spec_shape_text(spec, shape) : "");
    if (pushed && spec->optimizer.rule == NO_RULE)
        return ps_fail(err, PS_MISMATCH, "push to '%.200s': it has no optimizer; declare it again with one",
                       spec->name);
    return PS_OK;
}

ps_status tensors_resolve(struct model *model, struct tensors tensors, bool pushed, ps_error *err)
{
    const char *action = pushed ? "push to" : "pull of";
    const struct catalog *catalog = model->facts.catalog;
    const struct entry *entry = NULL;
    uint64_t list = ++model->lists_seen;
    for (struct tensor *tensor = tensors.items; tensor != tensors.items + tensors.count; tensor++) {
        entry = tensor->entry = catalog_find(catalog, tensor->name, tensor->name_length, entry);
        if (!entry)
            return ps_fail(err, PS_NOT_FOUND,
                           "%s '%.200s': no such parameter; the model has %zu, such as '%.200s'", action,
                           tensor->name, catalog->count, catalog->entries[0].spec.name);
        uint64_t *seen_in = &model->seen_in[entry - catalog->entries];
        if (*seen_in == list)
            return ps_fail(err, PS_INVALID, "%s '%.200s': it is named twice in one call, expected once",
                           action, tensor->name);
        *seen_in = list;
        ps_status status = check_against(tensor, &entry->spec, pushed, err);
        if (status) return status;
    }
    return PS_OK;
}

ps_status tensor_refuse_value(const struct tensor *tensor, const char *action, double limit, ps_error *err)
{
    const float *values = tensor->values;
    uint64_t at = 0;
    while (at + 1 < tensor->count && fabsf(values[at]) <= limit) at++;
    if (!isfinite(values[at]))
        return ps_fail(err, PS_BAD_VALUE, "%s '%.200s': element %" PRIu64 " is %s, expected a finite number",
                       action, tensor->name, at, isnan(values[at]) ? "NaN" : "infinite");
    return ps_fail(err, PS_BAD_VALUE,
                   "%s '%.200s': element %" PRIu64 " is %g, expected at most %g in magnitude, past which the "
                   "optimizer overflows",
                   action, tensor->name, at, values[at], limit);
}

ps_status tensors_check_values(struct tensors gradients, float scale, ps_error *err)
{
    for (const struct tensor *gradient = gradients.items; gradient != gradients.items + gradients.count;
         gradient++) {
        double limit = optimizer_gradient_limit(&gradient->entry->spec.optimizer);
        if (gradient->peak * (double)scale <= limit) continue;
        return tensor_refuse_value(gradient, "push to", MIN(limit / scale, FLT_MAX), err);
    }
    return PS_OK;
}
