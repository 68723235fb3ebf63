/* Writing a checkpoint: the blocks that changed, then a manifest that also names those that did not. */
#pragma once

#include "store/archive.h"

/* The newest checkpoint, as the next one builds on it. */
struct base {
    uint64_t change; /* the last one that it holds */
    struct segment *cells;
    size_t cell_count;
};

struct checkpoint_job {
    struct snapshot
        *snapshot; /* SNAPSHOT_CHANGES since the base; its blocks are let go as they are written */
    struct epochs epochs;
    bool replaced;
    _Atomic uint64_t *work_done;
    uint64_t bytes_written; /* the result */
};

/* Ends with archive_commit, so the checkpoints that are marked as pruned go only once this one is durable.
 * On success it becomes the base. */
ps_status checkpoint_write(struct archive *archive, struct base *base, struct checkpoint_job *job,
                           ps_error *err);
