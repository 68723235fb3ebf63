/* What a handle knows of the model's past: which of its pushes the server holds, and whether the model has
 * gone back without the caller having been told. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/wire/wire.pb-c.h"

/* Starts zeroed, but for `rewinds`. The atomic fields are for any thread; the others belong to the driver. */
struct history {
    bool rewinds;
    _Atomic uint64_t told_epoch; /* the latest that the caller knows of, which its requests carry */
    _Atomic uint64_t step, lost_pushes;

    uint64_t server_epoch; /* in which the next two hold */
    uint64_t pushes_applied, last_push_step;
    uint64_t rewound_epoch; /* with `rewinds`: the latest to begin with a crash that undid something known */
};

/* On each connection. True if a crash has undone something that this handle knew of, and *lost of its pushes.
 */
bool history_note_welcome(struct history *history, const Wire__Welcome *welcome, uint64_t epoch,
                          uint64_t *lost);
/* On each reply, before the next. */
void history_note_reply(struct history *history, uint64_t epoch);
void history_note_step(struct history *history, uint64_t step);
void history_note_applied(struct history *history, const Wire__Receipt *receipt, bool was_resent);

/* The epoch to send for a request that was made in `epoch`. */
uint64_t history_epoch_to_send(const struct history *history, uint64_t epoch);
/* When the caller itself has the news, and not before: until then it goes on making stale pushes. */
void history_tell(struct history *history, uint64_t epoch);
