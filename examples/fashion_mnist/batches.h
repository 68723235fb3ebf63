/* One trainer's batches. A batch's number alone decides what is in it, so that number is all the state
 * that a restarted trainer needs. */
#pragma once

#include "dataset.h"

enum { BATCH_SIZE = 100 };

struct batches {
    const struct dataset *dataset;
    size_t per_pass;
    size_t first, count; /* this trainer's share of `order` */
    size_t *order;       /* the whole data set, shuffled alike by every trainer */
    uint64_t shuffled_pass;
};

struct batches batches_create(const struct dataset *dataset, unsigned trainer_id, unsigned trainers);
void batches_free(struct batches *batches);
/* `number` counts from 0 through all passes. Returns how many samples it gave: a pass may end short. */
size_t batches_get(struct batches *batches, uint64_t number, struct sample batch[BATCH_SIZE]);
