/* What the model remembers of its trainers: which pushes it holds, and their blobs. Starts zeroed. */
#pragma once

#include "common/array.h"
#include "common/bounds.h"
#include "common/id.h"

/* Past this many handles, the one that pushed longest ago is forgotten. */
enum { MAX_RECORDS = 16384, WINDOW_WORDS = RETRY_WINDOW / 64 };

struct record {
    struct id handle;
    uint64_t newest_sequence, last_step, pushes_applied;
    uint64_t window[WINDOW_WORDS]; /* bit (s % RETRY_WINDOW): push s, one of the latest, was applied */
};

struct blob {
    uint32_t trainer_id, bytes;
    uint8_t *data;
};

struct ledger {
    ARRAY(struct record) records; /* by handle */
    ARRAY(struct blob) blobs;     /* by trainer_id */
    uint64_t forgotten_step;      /* the latest last_step of a forgotten record */
};

/* Who sent a push, and which of theirs it is. */
struct origin {
    struct id handle;
    uint32_t trainer_id;
    uint64_t sequence, epoch;
    bool resent;
    uint64_t resent_since_step; /* a step from before it was first sent */
};

/* NULL if there is none. */
const struct record *ledger_record(const struct ledger *ledger, const struct id *handle);
const struct blob *ledger_blob(const struct ledger *ledger, uint32_t trainer_id);
/* Whether the push was applied already; PS_EXPIRED if that can no longer be told. */
ps_status ledger_look_up(const struct ledger *ledger, const struct origin *origin, bool *applied,
                         ps_error *err);
/* Secures the memory that ledger_enter needs. `blob` may be NULL; its data is not read. */
ps_status ledger_prepare(struct ledger *ledger, const struct blob *blob, ps_error *err);
void ledger_enter(struct ledger *ledger, const struct origin *origin, uint64_t step);
/* After ledger_prepare with the same blob. */
void ledger_set_blob(struct ledger *ledger, const struct blob *blob);
/* `to` is zeroed, and is freed by the caller whatever the result. */
ps_status ledger_copy(struct ledger *to, const struct ledger *from, ps_error *err);
void ledger_free(struct ledger *ledger);
