/* Applying checked gradients: a plan that can fail and be dropped, then a run that changes the model. */
#pragma once

#include "store/tensors.h"

struct replacement {
    struct cell *cell;
    uint32_t bytes_to_copy; /* 0 if the update writes all of it */
};

/* Starts zeroed, and keeps its memory from one push to the next. */
struct plan {
    ARRAY(struct update) on_cpu, on_gpu;
    ARRAY(struct replacement) replacements;
};

enum plan_result { PLAN_READY, PLAN_NEEDS_PINS_RELEASED, PLAN_NO_MEMORY };

/* `pin_room` is how many more bytes may be set aside for snapshots. `change` numbers this push. */
enum plan_result plan_make(struct plan *plan, struct model *model, struct tensors gradients, float scale,
                           int64_t pin_room, uint64_t change);
/* Sees the new weights in the order of the push, while they are still in the cache. */
struct onlooker {
    bool (*look)(struct onlooker *onlooker, const float *weights, size_t count,
                 ps_dtype pushed_as); /* false: no more */
};

/* Follows PLAN_READY. It fails only if a GPU does, which leaves the model unusable. `onlooker` may be NULL.
 */
ps_status plan_run(struct plan *plan, struct model *model, struct tensors gradients,
                   struct onlooker *onlooker, ps_error *err);
void plan_free(struct plan *plan);
