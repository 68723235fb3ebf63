#include "client/history.h"

#include "common/wire/frame.h"

bool history_note_welcome(struct history *history, const Wire__Welcome *welcome, uint64_t epoch,
                          uint64_t *lost)
{
    if (!history->server_epoch) history_tell(history, epoch);
    bool same_model = history->server_epoch >= welcome->oldest_epoch;
    bool forgotten = !welcome->pushes_applied && history->last_push_step <= welcome->forgotten_step;
    uint64_t kept = MIN(history->pushes_applied, welcome->pushes_applied);
    *lost = same_model && !forgotten ? history->pushes_applied - kept : 0;
    bool went_back = *lost || (same_model && history->rewinds && welcome->step < history->step);
    if (went_back && history->rewinds) history->rewound_epoch = epoch;
    history->lost_pushes += *lost;
    history->server_epoch = epoch;
    history->pushes_applied = same_model ? kept : 0;
    history->last_push_step = MIN(history->last_push_step, welcome->step);
    history->step = welcome->step;
    return went_back;
}

/* While a connection lasts, only a reset changes the epoch. */
void history_note_reply(struct history *history, uint64_t epoch)
{
    if (epoch <= history->server_epoch) return;
    history->server_epoch = epoch;
    history->pushes_applied = 0;
}

void history_note_step(struct history *history, uint64_t step)
{
    atomic_store_explicit(&history->step, step, memory_order_relaxed);
}

/* The count that answers a resent push may include later ones, which the caller has not been promised yet. */
void history_note_applied(struct history *history, const Wire__Receipt *receipt, bool was_resent)
{
    history->pushes_applied =
        MIN(receipt->pushes_applied, was_resent ? history->pushes_applied + 1 : UINT64_MAX);
    history->last_push_step = receipt->step;
}

uint64_t history_epoch_to_send(const struct history *history, uint64_t epoch)
{
    return epoch < history->rewound_epoch ? NO_EPOCH : epoch;
}

void history_tell(struct history *history, uint64_t epoch)
{
    for (uint64_t told = history->told_epoch; told < epoch;)
        if (atomic_compare_exchange_weak(&history->told_epoch, &told, epoch)) break;
}
