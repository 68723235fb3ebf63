#include "store/tensors.h"

#include <float.h>
#include <inttypes.h>

#include "common/optim/dtype.h"
#include "common/optim/loops.h"

static ps_status check_against(const struct tensor *tensor, const struct spec *spec, bool pushed,
                               ps_error *err)
{
    const char *action = pushed ? "push to" : "pull of";
    char shape[SHAPE_TEXT_BYTES];
    if (!dtype_is_trained(tensor->dtype))
        return ps_fail(err, PS_MISMATCH, "%s '%.200s': got %s, expected %s, or float16 or bfloat16 for it",
                       action, spec->name, dtype_name(tensor->dtype), dtype_name(spec->dtype));
    if (tensor->count != spec->count)
        return ps_fail(err, PS_MISMATCH, "%s '%.200s': got %" PRIu64 " values, expected %" PRIu64 "%s%s",
                       action, spec->name, tensor->count, spec->count, spec->dims ? " for its shape " : "",
                       spec->dims ? spec_shape_text(spec, shape) : "");
    if (pushed && spec->optimizer.rule == NO_RULE)
        return ps_fail(err, PS_MISMATCH, "push to '%.200s': it has no optimizer; declare it again with one",
                       spec->name);
    return PS_OK;
}

/* Gives each mention of an entry a number of its own, which tells in which list, and where, it was last seen.
 */
static ps_status resolve_list(struct model *model, struct tensors tensors, const struct tensors *earlier_push,
                              ps_error *err)
{
    const char *action = earlier_push ? "pull of" : "push to";
    const struct catalog *catalog = model->facts.catalog;
    const struct entry *entry = NULL;
    uint64_t first = model->mentions + 1;
    for (struct tensor *tensor = tensors.items; tensor != tensors.items + tensors.count; tensor++) {
        entry = tensor->entry = catalog_find(catalog, tensor->name, tensor->name_length, entry);
        if (!entry)
            return ps_fail(err, PS_NOT_FOUND,
                           "%s '%.200s': no such parameter; the model has %zu, such as '%.200s'", action,
                           tensor->name, catalog->count, catalog->entries[0].spec.name);
        uint64_t *last = &model->last_mention[entry - catalog->entries];
        if (*last >= first)
            return ps_fail(err, PS_INVALID, "%s '%.200s': it is named twice in one call, expected once",
                           action, tensor->name);
        if (tensor->shared && earlier_push && *last + earlier_push->count >= first)
            earlier_push->items[*last + earlier_push->count - first].pulled_as = tensor;
        *last = ++model->mentions;
        ps_status status = check_against(tensor, &entry->spec, !earlier_push, err);
        if (status) return status;
    }
    return PS_OK;
}

ps_status tensors_resolve(struct model *model, struct tensors push, struct tensors pull, ps_error *err)
{
    ps_status status = resolve_list(model, push, NULL, err);
    return status ? status : resolve_list(model, pull, &push, err);
}

ps_status tensor_refuse_value(const struct tensor *tensor, const char *action, double limit, ps_error *err)
{
    float value = 0;
    uint64_t at = 0;
    for (; at < tensor->count; at++) {
        loops_best()->widen(&value, (const char *)tensor->values + at * dtype_bytes(tensor->dtype),
                            tensor->dtype, 1);
        if (!(fabsf(value) <= limit)) break;
    }
    if (!isfinite(value))
        return ps_fail(err, PS_BAD_VALUE,
                       "%s '%.200s': element %" PRIu64 " is %s, expected a finite number%s", action,
                       tensor->name, at, isnan(value) ? "NaN" : "infinite",
                       tensor->dtype == PS_FLOAT16 ? ", which in float16 is at most 65504" : "");
    return ps_fail(err, PS_BAD_VALUE,
                   "%s '%.200s': element %" PRIu64 " is %g, expected at most %g in magnitude, past which the "
                   "optimizer overflows",
                   action, tensor->name, at, value, limit);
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
