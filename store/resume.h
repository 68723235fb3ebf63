/* Reading checkpoints back: to serve one, to check one, or to go back to one. */
#pragma once

#include "store/checkpoint.h"
#include "store/workers.h"

struct resumed {
    struct model *model; /* NULL if the store has none */
    struct base base;
    bool after_crash;
    size_t damaged_dropped; /* older checkpoints whose manifests could not be read */
};

/* Loads the newest checkpoint, checking all of it, and records that a server is running. If that one is
 * damaged, the error names the newest that is not. */
ps_status resume_newest(struct archive *archive, struct block_source *source, struct workers *workers,
                        struct resumed *resumed, ps_error *err);
/* Checks every byte of a checkpoint. */
ps_status resume_verify(struct archive *archive, const struct checkpoint *checkpoint, ps_error *err);
/* Makes a copy of an intact checkpoint the newest, in a new epoch, and keeps the one that it replaces. */
ps_status resume_go_back(struct archive *archive, uint64_t generation, ps_error *err);
