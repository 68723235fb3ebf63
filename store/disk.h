/* The LMDB file: numbered, checksummed segments and one head. One thread uses it at a time. */
#pragma once

#include <lmdb.h>

#include "store/folder.h"

struct segment {
    uint64_t id; /* 0 for none */
    uint64_t checksum;
    uint32_t bytes;
};

struct disk {
    const struct folder *folder;
    const char *file_name;
    MDB_env *env;
    bool read_only;
    MDB_txn *txn;
    MDB_dbi dbi;
    uint64_t txn_bytes;
};

/* LMDB trusts its file, and crashes on a damaged one, so a child process walks it first. Call this before
 * any thread starts. */
ps_status disk_probe(const struct folder *folder, ps_error *err);

/* The file is opened when first used, and again after this. Any open transaction is dropped. */
void disk_close(struct disk *disk);
/* Free space on the file system, and within the file. */
uint64_t disk_room(struct disk *disk);

/* Reads share a transaction, which lasts, like the memory that they point at, until disk_abort. */
ps_status disk_read_head(struct disk *disk, const void **data, size_t *bytes, ps_error *err);
/* Does not check the value, so that several threads can do that with segment_check. */
ps_status disk_find(struct disk *disk, const struct segment *segment, const void **data, ps_error *err);
ps_status segment_check(const struct segment *segment, const void *data, ps_error *err);

/* Writes open a transaction if there is none. After an error the caller calls disk_abort. */

/* Points at room for the segment, which the caller fills and then seals. May first commit earlier ones. */
ps_status disk_reserve(struct disk *disk, const struct segment *segment, void **room, ps_error *err);
void segment_seal(struct segment *segment, const void *data);
/* Deletes every segment whose id is not among `kept`, which is sorted. */
ps_status disk_sweep(struct disk *disk, const uint64_t *kept, size_t count, ps_error *err);
/* Writes the head, and commits and syncs. */
ps_status disk_commit_head(struct disk *disk, const void *data, size_t bytes, ps_error *err);
void disk_abort(struct disk *disk);
