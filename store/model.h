/* A model in memory: its blocks and everything else that a checkpoint holds. It has no lock of its own. */
#pragma once

#include "common/optim/summary.h"
#include "store/block.h"
#include "store/catalog.h"
#include "store/ledger.h"

/* Where blocks come from. It outlives them all. */
struct block_source {
    struct backends backends;
    uint64_t capacity_bytes; /* of the host's memory that a model may take */
    _Atomic int64_t set_aside_bytes;
};

/* The store numbers its changes; a cell notes the last that touched it. */
enum { ALL_ZEROS = 0, LOADED = 1 };

struct cell {
    struct block *block; /* NULL if the row lacks this plane */
    struct block *fresh; /* what replaces a pinned block, while an update is being planned */
    uint64_t changed;
};

struct row {
    struct backend *backend;
    uint32_t bytes; /* in use, from the start of each block */
    struct cell planes[MAX_PLANES];
};

struct counters {
    uint64_t version;     /* pushes that included the parameter */
    uint64_t state_steps; /* those of them that used its optimizer state */
};

/* What a model holds besides its blocks, and a snapshot copies. */
struct model_facts {
    struct catalog *catalog;
    struct counters *counters; /* for each entry */
    struct ledger ledger;
    uint64_t step, samples;
    struct id creator; /* the handle whose declaration made it */
};

struct gradient_sample {
    struct summary summary;
    uint64_t version; /* that the gradient led to; 0 if none was sampled */
};

struct model {
    struct model_facts facts;
    struct block_source *source;
    struct row *rows;
    struct gradient_sample *gradients; /* for each entry */
    uint64_t *last_mention; /* for each entry: the number of the latest time that a request named it */
    uint64_t mentions;
    uint64_t gpu_bytes;
};

/* Refuses a model of `bytes`, with its state, that the machine cannot hold. The kernel would grant the
 * memory, and kill the server when it came to be used. */
ps_status block_source_check_fit(const struct block_source *source, uint64_t bytes, ps_error *err);

/* Takes over the caller's reference to the catalog, also on failure. Its blocks are allocated but unwritten.
 */
ps_status model_create(struct catalog *catalog, struct block_source *source, struct model **out,
                       ps_error *err);
/* Gives a new model its weights: values[i] is the whole of entry i. */
ps_status model_fill(struct model *model, const float *const *values, ps_error *err);
/* Moves to a catalog with the same layout and perhaps more slots, and takes over the reference to it, also on
 * failure, which changes nothing that can be observed. */
ps_status model_adopt(struct model *model, struct catalog *catalog, ps_error *err);
/* Accepts NULL. */
void model_free(struct model *model);
void model_facts_free(struct model_facts *facts);
