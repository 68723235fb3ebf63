/* One cut of the model, which stays as it is while training goes on. */
#pragma once

#include "store/model.h"

enum snapshot_kind {
    SNAPSHOT_WEIGHTS, /* every block of weights, and the gradients' statistics */
    SNAPSHOT_CHANGES, /* the blocks of every plane that changed after `since`, and the ledger */
};

struct snapshot_cell {
    struct block *block; /* NULL if it was not wanted, or has been let go */
    uint32_t bytes;
    bool all_zeros; /* or absent */
};

struct snapshot {
    struct model_facts facts; /* its catalog is NULL if there is no model */
    struct gradient_sample *gradients;
    struct snapshot_cell *cells; /* [row * MAX_PLANES + plane] */
    size_t cell_count;
    uint64_t change; /* the last one that it holds */
    void *staging;
};

/* Under the store's lock. `model` may be NULL. The snapshot is zeroed, and is freed whatever the result. */
ps_status snapshot_take(struct snapshot *snapshot, const struct model *model, enum snapshot_kind kind,
                        uint64_t since, ps_error *err);
/* Lets go of a cell early, so that updates need not copy it. */
void snapshot_release_cell(struct snapshot *snapshot, size_t cell);
/* Hands the entry's weights to `visit`, slice by slice. Once for each entry: it lets go as it reads. */
ps_status snapshot_read_weights(struct snapshot *snapshot, const struct entry *entry,
                                ps_status (*visit)(void *context, const void *data, size_t bytes,
                                                   ps_error *err),
                                void *context, ps_error *err);
void snapshot_free(struct snapshot *snapshot);
