/* What a parameter is, apart from its values. */
#pragma once

#include <jansson.h>

#include "common/arena.h"
#include "common/optim/optimizer.h"

struct spec {
    const char *name;
    const uint64_t *dims; /* NULL for a length with no shape */
    size_t rank;
    uint64_t count;
    ps_dtype dtype;
    struct optimizer optimizer;
};

enum { SHAPE_TEXT_BYTES = 96 };

/* Checks what every mention of a tensor has: that its size in bytes can be worked out. */
ps_status tensor_check(const char *name, uint32_t dtype, uint64_t count, ps_error *err);
/* Checks everything but the optimizer, which is checked when it is built. */
ps_status spec_check(const struct spec *spec, ps_error *err);
uint64_t spec_bytes(const struct spec *spec);
/* A length with no shape matches any shape of that many elements. */
bool spec_shapes_match(const struct spec *a, const struct spec *b);
/* Writes "[128, 784]" or "100352 values", and returns `text`. */
const char *spec_shape_text(const struct spec *spec, char text[SHAPE_TEXT_BYTES]);
/* A length with no shape gives [length]. NULL if memory ran out. */
json_t *spec_shape_json(const struct spec *spec);

/* Fills and checks a spec from a message that has the fields of the wire's Parameter. It points into the
 * message and the arena. */
#define spec_from_message(message, arena, spec, err)                                                     \
    spec_from_fields(&(struct spec_fields){(message)->name, (message)->dtype, (message)->count,          \
                                           (message)->shaped, (message)->dims, (message)->n_dims,        \
                                           (message)->rule, (message)->settings, (message)->n_settings}, \
                     arena, spec, err)

/* The reverse; the message points into the spec. */
#define spec_to_message(spec, message)                                                          \
    do {                                                                                        \
        (message)->name = (ProtobufCBinaryData){strlen((spec)->name), (uint8_t *)(spec)->name}; \
        (message)->dtype = (spec)->dtype;                                                       \
        (message)->count = (spec)->count;                                                       \
        (message)->shaped = (spec)->dims != NULL;                                               \
        (message)->dims = (uint64_t *)(spec)->dims;                                             \
        (message)->n_dims = (spec)->rank;                                                       \
        (message)->rule = (spec)->optimizer.rule;                                               \
        (message)->settings = (double *)(spec)->optimizer.setting;                              \
        (message)->n_settings = optimizer_settings_used(&(spec)->optimizer);                    \
    } while (0)

struct spec_fields {
    ProtobufCBinaryData name;
    uint32_t dtype;
    uint64_t count;
    bool shaped;
    const uint64_t *dims;
    size_t rank;
    uint32_t rule;
    const double *settings;
    size_t setting_count;
};

ps_status spec_from_fields(const struct spec_fields *fields, struct arena *arena, struct spec *spec,
                           ps_error *err);
