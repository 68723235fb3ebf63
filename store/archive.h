/* A store on disk: which checkpoints it keeps, and the commit that changes that. One thread at a time. */
#pragma once

#include "store/manifest.h"
#include "store/store.h"

struct checkpoint {
    uint64_t generation, step;
    int64_t unix_ms;
    bool replaced; /* it holds a state that a reset or restore replaced */
    ARRAY(struct segment) manifest;
    ARRAY(uint64_t) segments; /* the ids of all that it needs; empty until they are listed */
    bool pruned;              /* the next commit drops it */
};

struct archive {
    struct folder folder;
    struct disk disk;
    struct epochs epochs;
    bool running;
    uint64_t next_segment;
    ARRAY(struct checkpoint) checkpoints; /* oldest first */
};

/* Locks the folder and reads the head. It forks, so call it before any thread starts. archive_close follows
 * whatever the result. */
ps_status archive_open(const char *path, bool may_create, struct archive *archive, ps_error *err);
void archive_close(struct archive *archive);
/* NULL if there is none. */
struct checkpoint *archive_newest(const struct archive *archive);

/* The manifest is freed by the caller whatever the result. */
ps_status archive_read_manifest(struct archive *archive, const struct checkpoint *checkpoint,
                                struct manifest *manifest, ps_error *err);
ps_status checkpoint_list_segments(struct checkpoint *checkpoint, const struct manifest *manifest,
                                   ps_error *err);
void checkpoint_free(struct checkpoint *checkpoint);

/* In one durable step: adds `added` (unless it is NULL) as the newest checkpoint, moves to `epochs`, drops
 * the pruned checkpoints, and then deletes what no checkpoint needs. It takes over `added`.
 * Failure leaves the archive as it was, with none marked as pruned. */
ps_status archive_commit(struct archive *archive, struct checkpoint *added, struct epochs epochs,
                         ps_error *err);
