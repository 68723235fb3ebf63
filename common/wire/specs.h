/* Lists of parameters and of tensors, to and from the wire. */
#pragma once

#include "common/model/spec.h"
#include "common/wire/wire.pb-c.h"

ps_status specs_check_count(size_t count, ps_error *err);
/* Fills model->parameters, which point into the specs and the arena. `stride` is the distance in bytes
 * from one spec to the next. */
ps_status specs_to_wire(const struct spec *first, size_t count, size_t stride, struct arena *arena,
                        Wire__Model *model, ps_error *err);
/* Checks them too. They point into the message and the arena. */
ps_status specs_from_wire(const Wire__Model *model, struct arena *arena, struct spec **specs, ps_error *err);

/* Whether it pulls just what it pushes, in the same order and types. */
bool exchange_is_mirrored(const Wire__Exchange *exchange);
