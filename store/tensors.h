/* The tensors that a request names, held against the model. */
#pragma once

#include "store/model.h"

struct tensor {
    const char *name;
    size_t name_length;
    uint64_t count;
    ps_dtype dtype;
    const void *values;        /* a gradient's, once they have arrived */
    float peak;                /* their largest magnitude, or NaN */
    const struct entry *entry; /* set by tensors_resolve, and valid under the store's lock */
};

struct tensors {
    struct tensor *items;
    size_t count;
};

/* Checks names, sizes and types. */
ps_status tensors_resolve(struct model *model, struct tensors tensors, bool pushed, ps_error *err);
/* Checks the values of resolved gradients, as they will be once scaled. */
ps_status tensors_check_values(struct tensors gradients, float scale, ps_error *err);
/* Names the first of the values whose magnitude is not within `limit`. */
ps_status tensor_refuse_value(const struct tensor *tensor, const char *action, double limit, ps_error *err);
