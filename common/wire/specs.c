#include "common/wire/specs.h"

#include <string.h>

#include "common/bounds.h"

ps_status specs_check_count(size_t count, ps_error *err)
{
    if (count && count <= MAX_PARAMETERS) return PS_OK;
    ps_status status = count ? PS_TOO_LARGE : PS_INVALID;
    return ps_fail(err, status, "the model has %zu parameters, expected 1 to %d", count, MAX_PARAMETERS);
}

ps_status specs_to_wire(const struct spec *first, size_t count, size_t stride, struct arena *arena,
                        Wire__Model *model, ps_error *err)
{
    ps_status status = specs_check_count(count, err);
    if (status) return status;
    Wire__Parameter *messages = arena_array(arena, count, sizeof *messages);
    model->parameters = arena_array(arena, count, sizeof(Wire__Parameter *));
    if (!messages || !model->parameters) return ps_fail_memory(err, "the list of parameters");
    model->n_parameters = count;
    for (size_t i = 0; i < count; i++) {
        const struct spec *spec = (const struct spec *)((const char *)first + i * stride);
        wire__parameter__init(&messages[i]);
        spec_to_message(spec, &messages[i]);
        model->parameters[i] = &messages[i];
    }
    return PS_OK;
}

ps_status specs_from_wire(const Wire__Model *model, struct arena *arena, struct spec **specs, ps_error *err)
{
    ps_status status = specs_check_count(model->n_parameters, err);
    if (status) return status;
    *specs = arena_array(arena, model->n_parameters, sizeof **specs);
    if (!*specs) return ps_fail_memory(err, "the list of parameters");
    for (size_t i = 0; i < model->n_parameters && !status; i++)
        status = spec_from_message(model->parameters[i], arena, &(*specs)[i], err);
    return status;
}

bool exchange_is_mirrored(const Wire__Exchange *exchange)
{
    const Wire__Tensors *push = exchange->push, *pull = exchange->pull;
    return push && pull && push->n_counts && push->n_counts == pull->n_counts &&
           push->names.len == pull->names.len &&
           memcmp(push->names.data, pull->names.data, push->names.len) == 0 &&
           memcmp(push->counts, pull->counts, push->n_counts * sizeof *push->counts) == 0 &&
           memcmp(push->dtypes, pull->dtypes, push->n_counts * sizeof *push->dtypes) == 0;
}
