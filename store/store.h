/* The live model behind its lock: every change and every pin goes through here, from any thread. */
#pragma once

#include "common/waiter.h"
#include "store/declare.h"
#include "store/snapshot.h"
#include "store/update.h"

#define AUTOMATIC_BUDGET UINT64_MAX

struct epochs {
    uint64_t current;
    uint64_t oldest; /* pushes from before it are refused: an operator has replaced the model since */
};

/* The PS_ROLLED_BACK for a request from a `stale` epoch. */
ps_status epochs_refuse(struct epochs epochs, uint64_t stale, const char *outcome, ps_error *err);

struct store;

/* Takes over `model`, which is NULL for a new store, also on failure. */
ps_status store_create(struct block_source *source, struct model *model, struct epochs epochs,
                       uint64_t pin_budget, struct store **out, ps_error *err);
/* Accepts NULL. */
void store_free(struct store *store);

struct store_info {
    struct epochs epochs;
    uint64_t change;   /* grows with everything that a checkpoint would have to hold */
    size_t parameters; /* 0 if there is no model */
    uint64_t step, samples, weight_bytes, state_bytes, gpu_bytes, pinned_bytes, pin_budget;
    ps_error failure; /* of the GPU; it is final */
};

void store_info(struct store *store, struct store_info *info);
uint64_t store_epoch(const struct store *store);
/* Readers of snapshots count their work here, so that those who wait for them can see it go on. */
_Atomic uint64_t *store_work_done(struct store *store);
/* Stops all use of the model after its GPU has failed. */
void store_fail(struct store *store, const ps_error *cause);

struct declared {
    bool needs_values; /* there is no model, and the declaration has no values: nothing was done */
    bool created, created_by_handle;
    uint64_t step, epoch;
    uint64_t change; /* a checkpoint that holds this change holds the declaration */
    struct revision revision;
};

ps_status store_declare(struct store *store, const struct declaration *declaration, struct waiter *waiter,
                        struct declared *result, ps_error *err);
ps_status store_await_model(struct store *store, struct waiter *waiter, ps_error *err);

/* A push, a pull, or a push and then a pull. */
struct exchange {
    struct tensors push, pull;
    struct origin origin;
    float scale;
    uint64_t samples;
    const struct blob *blob; /* or NULL */
    /* Or NULL. It is used only once nothing can fail, and then *receipt is already final. It runs under the
     * store's lock, so it must not wait. */
    struct onlooker *onlooker;
};

struct receipt {
    struct epochs epochs;
    uint64_t step, change;
    uint64_t pushes_applied, forgotten_step; /* from the ledger */
    bool applied_now;
};

/* Slices held with HOLD_REPLY, in the order of their tensors. */
typedef ARRAY(struct slice) slice_list;

struct preview {
    bool push_is_new;
    uint64_t pinned_bytes; /* about what the pull would hold */
};

/* Checks all but the values, so that a large request that is wrong need not be stored first. */
ps_status store_preview(struct store *store, const struct exchange *exchange, struct preview *preview,
                        ps_error *err);
/* Applies all of the push or none of it, then pins the pull. PS_UNINITIALIZED if there is no model. */
ps_status store_exchange(struct store *store, const struct exchange *exchange, struct waiter *waiter,
                         slice_list *pulled, struct receipt *receipt, ps_error *err);
/* Pins every parameter, in the order of *catalog, which the caller releases. */
ps_status store_pull_all(struct store *store, slice_list *pulled, struct catalog **catalog, uint64_t *step,
                         ps_error *err);
void store_receipt(struct store *store, const struct id *handle, struct receipt *receipt);
/* `blob->data` has room for PS_MAX_BLOB_BYTES. */
void store_read_blob(struct store *store, struct blob *blob, uint64_t *step);

/* The snapshot is freed by the caller whatever the result. */
ps_status store_snapshot(struct store *store, enum snapshot_kind kind, uint64_t since, struct waiter *waiter,
                         struct snapshot *snapshot, ps_error *err);
/* Counts as a change, so that no earlier checkpoint is taken to hold the model. */
void store_touch(struct store *store);
/* While it is frozen, changes wait. */
void store_freeze(struct store *store, bool frozen);
/* Drops the model and moves to the new epochs. */
void store_clear(struct store *store, struct epochs epochs);
