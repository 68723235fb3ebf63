/* The thread that decides when to checkpoint, and the only one that writes to the archive. */
#pragma once

#include "store/checkpoint.h"

#define AUTOMATIC_INTERVAL (-1.0)

struct checkpointer_options {
    double interval_s; /* from a change to its checkpoint; 0 for no schedule; or AUTOMATIC_INTERVAL */
    size_t keep;       /* exactly this many; 0 for the newest two and some older ones */
};

struct checkpoint_report {
    uint64_t generation, step; /* of the newest checkpoint; the generation is 0 if there is none */
    int64_t unix_ms;
    size_t kept;
    uint64_t taken, failed; /* by this process */
    uint64_t last_bytes;
    double last_seconds;
    ps_error failure; /* of the latest attempt */
};

struct checkpointer;

/* The default schedule: from a change to its checkpoint, given how long the last one took. */
int64_t checkpoint_delay_ns(int64_t last_duration_ns);

/* Takes over `base`, also on failure. */
ps_status checkpointer_start(struct archive *archive, struct store *store, struct base base,
                             struct checkpointer_options options, struct checkpointer **out, ps_error *err);
/* Takes a last checkpoint, records the clean shutdown, and frees it. Nothing else may be using the store. */
ps_status checkpointer_stop(struct checkpointer *checkpointer, struct checkpoint_report *report,
                            ps_error *err);

/* Call after each change. It is cheap. */
void checkpointer_note_change(struct checkpointer *checkpointer);
/* Returns when a checkpoint holds `change`, or one that would have held it has failed. */
ps_status checkpointer_await(struct checkpointer *checkpointer, uint64_t change, struct waiter *waiter,
                             ps_error *err);
/* Keeps the model in a checkpoint, which *kept describes, then durably leaves the store without one. */
ps_status checkpointer_reset(struct checkpointer *checkpointer, struct waiter *waiter,
                             struct checkpoint_report *kept, ps_error *err);
void checkpointer_report(struct checkpointer *checkpointer, struct checkpoint_report *report);
