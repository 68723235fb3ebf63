/* The tensors that a request names, held against the model. */
#pragma once

#include "store/model.h"

struct tensor {
    const char *name;
    size_t name_length;
    uint64_t count;
    ps_dtype dtype;
    void *values; /* a gradient's, once they have arrived; a pull's, if it is shared */
    float peak;   /* a gradient's largest magnitude, or NaN */
    bool shared;  /* it lies in the client's memory */
    bool echoed;  /* a pull that the update has written there, so it has no slices */

    /* Set by tensors_resolve, and valid under the store's lock. */
    const struct entry *entry;
    struct tensor *pulled_as; /* a gradient's parameter, if the same request pulls it into shared memory */
};

struct tensors {
    struct tensor *items;
    size_t count;
};

/* Checks names, sizes and types. */
ps_status tensors_resolve(struct model *model, struct tensors push, struct tensors pull, ps_error *err);
/* Checks the values of resolved gradients, as they will be once scaled. */
ps_status tensors_check_values(struct tensors gradients, float scale, ps_error *err);
/* Names the first of the values whose magnitude is not within `limit`. */
ps_status tensor_refuse_value(const struct tensor *tensor, const char *action, double limit, ps_error *err);
