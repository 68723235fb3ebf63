#include "common/model/spec.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/bounds.h"
#include "common/optim/dtype.h"
#include "common/text.h"

ps_status tensor_check(const char *name, uint32_t dtype, uint64_t count, ps_error *err)
{
    if (!dtype_is_known(dtype))
        return ps_fail(err, PS_INVALID, "'%.200s' has element type %u, expected a ps_dtype", name, dtype);
    if (count > MAX_TENSOR_ELEMENTS)
        return ps_fail(err, PS_TOO_LARGE, "'%.200s' has %" PRIu64 " values, expected at most %" PRIu64, name,
                       count, MAX_TENSOR_ELEMENTS);
    return PS_OK;
}

static ps_status check_name(const char *name, size_t length, ps_error *err)
{
    if (!length || length > MAX_NAME_BYTES)
        return ps_fail(err, PS_INVALID, "the name '%.60s' has %zu bytes, expected 1 to %d", name, length,
                       MAX_NAME_BYTES);
    bool plain = text_is_utf8(name, length);
    for (size_t i = 0; i < length; i++) plain &= (unsigned char)name[i] >= ' ' && name[i] != 0x7f;
    if (!plain)
        return ps_fail(err, PS_INVALID, "the name '%.100s' is not UTF-8 without control characters", name);
    if (strcmp(name, "__metadata__") == 0)
        return ps_fail(err, PS_INVALID, "the name '__metadata__' is reserved by the safetensors format");
    return PS_OK;
}

static ps_status check_shape(const struct spec *spec, ps_error *err)
{
    if (spec->rank > MAX_RANK)
        return ps_fail(err, PS_TOO_LARGE, "'%.200s' has %zu dimensions, expected at most %d", spec->name,
                       spec->rank, MAX_RANK);
    if (!spec->dims && !spec->rank) return PS_OK;
    if (!spec->dims)
        return ps_fail(err, PS_INVALID, "'%.200s' has rank %zu but no shape", spec->name, spec->rank);
    uint64_t product = 1;
    bool overflow = false;
    for (size_t i = 0; i < spec->rank; i++)
        overflow |=
            spec->dims[i] > MAX_TENSOR_ELEMENTS || __builtin_mul_overflow(product, spec->dims[i], &product);
    if (!overflow && product == spec->count) return PS_OK;
    char shape[SHAPE_TEXT_BYTES];
    spec_shape_text(spec, shape);
    if (overflow) return ps_fail(err, PS_TOO_LARGE, "the shape %s of '%.200s' overflows", shape, spec->name);
    return ps_fail(err, PS_INVALID, "'%.200s' has %" PRIu64 " values, expected %" PRIu64 " for its shape %s",
                   spec->name, spec->count, product, shape);
}

ps_status spec_check(const struct spec *spec, ps_error *err)
{
    ps_status status = check_name(spec->name, strlen(spec->name), err);
    if (!status) status = tensor_check(spec->name, spec->dtype, spec->count, err);
    return status ? status : check_shape(spec, err);
}

uint64_t spec_bytes(const struct spec *spec)
{
    return spec->count * dtype_bytes(spec->dtype);
}

bool spec_shapes_match(const struct spec *a, const struct spec *b)
{
    if (!a->dims || !b->dims) return a->count == b->count;
    return a->rank == b->rank && memcmp(a->dims, b->dims, a->rank * sizeof *a->dims) == 0;
}

const char *spec_shape_text(const struct spec *spec, char text[SHAPE_TEXT_BYTES])
{
    if (!spec->dims) {
        snprintf(text, SHAPE_TEXT_BYTES, "%" PRIu64 " values", spec->count);
        return text;
    }
    size_t at = 1, shown = 0;
    text[0] = '[';
    for (; shown < spec->rank && at + 32 < SHAPE_TEXT_BYTES; shown++)
        at += snprintf(text + at, SHAPE_TEXT_BYTES - at, "%s%" PRIu64, shown ? ", " : "", spec->dims[shown]);
    snprintf(text + at, SHAPE_TEXT_BYTES - at, "%s]", shown < spec->rank ? ", ..." : "");
    return text;
}

json_t *spec_shape_json(const struct spec *spec)
{
    const uint64_t *dims = spec->dims ? spec->dims : &spec->count;
    json_t *shape = json_array();
    for (size_t i = 0; i < (spec->dims ? spec->rank : 1); i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)dims[i])) == 0) continue;
        json_decref(shape);
        return NULL;
    }
    return shape;
}

ps_status spec_from_fields(const struct spec_fields *fields, struct arena *arena, struct spec *spec,
                           ps_error *err)
{
    static const uint64_t no_dims[1];
    const char *name = arena_copy(arena, fields->name.data, fields->name.len);
    if (!name) return ps_fail_memory(err, "a parameter's name");
    if (strlen(name) != fields->name.len) return check_name(name, fields->name.len, err);
    *spec = (struct spec){.name = name, .rank = fields->rank, .count = fields->count, .dtype = fields->dtype};
    if (fields->shaped) spec->dims = fields->rank ? fields->dims : no_dims;
    ps_status status = spec_check(spec, err);
    if (status) return status;
    ps_error cause;
    status = optimizer_from_settings(fields->rule, fields->settings, fields->setting_count, &spec->optimizer,
                                     &cause);
    return status ? ps_fail(err, status, "'%.200s': %s", name, cause.text) : PS_OK;
}
