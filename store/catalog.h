/* The model's parameters by name, and where each one lies. A catalog never changes once it is shared: a new
 * declaration makes a new one, so readers need no lock.
 *
 * Parameters lie end to end in one range of bytes that is cut into rows of BLOCK_BYTES. A row has a block
 * for each plane, and a parameter's slices are its parts of the rows that it crosses. */
#pragma once

#include <stdatomic.h>

#include "common/base.h"
#include "common/model/spec.h"
#include "store/backend.h"

/* From this size on a parameter shares no row, so that it can move to a GPU by itself. */
#define LARGE_PARAMETER_BYTES (8 * MIB)

struct entry {
    struct spec spec;
    uint64_t position; /* of its first byte */
    uint32_t slots;    /* of state that it has; state outlives the setting that needed it */
    uint32_t name_length;
};

struct catalog {
    atomic_size_t references;
    struct entry *entries;
    size_t count, row_count;
    uint64_t weight_bytes, state_bytes;
    uint32_t *index; /* open addressing: an entry's number plus one */
    size_t index_mask;
    struct arena arena;
};

/* Gives each entry its position and slots. */
void catalog_lay_out(struct entry *entries, size_t count);
/* Copies the entries, with their names and shapes. A name that comes twice is an error. */
ps_status catalog_create(const struct entry *entries, size_t count, struct catalog **out, ps_error *err);
struct catalog *catalog_hold(struct catalog *catalog);
/* Accepts NULL. */
void catalog_release(struct catalog *catalog);
/* `previous`, which may be NULL, is the last entry found: callers tend to keep the declared order. */
const struct entry *catalog_find(const struct catalog *catalog, const char *name, size_t length,
                                 const struct entry *previous);

/* One slice of an entry: `bytes` at `offset` in `row`, which are those from `done` on of the parameter. */
struct span {
    size_t row;
    uint32_t offset, bytes;
    uint64_t done;
};

/* Past the entry's end, `bytes` is 0. */
static inline struct span entry_span(const struct entry *entry, uint64_t done)
{
    uint64_t at = entry->position + done, left = entry->spec.count * sizeof(float) - done;
    uint32_t offset = at % BLOCK_BYTES;
    return (struct span){at / BLOCK_BYTES, offset, (uint32_t)MIN(left, BLOCK_BYTES - offset), done};
}

#define FOR_EACH_SPAN(name, entry)                              \
    for (struct span name = entry_span(entry, 0); (name).bytes; \
         (name) = entry_span(entry, (name).done + (name).bytes))

/* At least the number of its spans. */
static inline size_t entry_span_bound(const struct entry *entry)
{
    return entry->spec.count * sizeof(float) / BLOCK_BYTES + 2;
}
