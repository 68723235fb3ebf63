#include "store/ledger.h"

#include <inttypes.h>

static size_t record_place(const struct ledger *ledger, const struct id *handle)
{
    return array_lower_bound(&ledger->records, record, id_compare(&record->handle, handle) < 0);
}

static size_t blob_place(const struct ledger *ledger, uint32_t trainer_id)
{
    return array_lower_bound(&ledger->blobs, blob, blob->trainer_id < trainer_id);
}

const struct record *ledger_record(const struct ledger *ledger, const struct id *handle)
{
    size_t at = record_place(ledger, handle);
    bool found = at < ledger->records.count && id_compare(&ledger->records.items[at].handle, handle) == 0;
    return found ? &ledger->records.items[at] : NULL;
}

const struct blob *ledger_blob(const struct ledger *ledger, uint32_t trainer_id)
{
    size_t at = blob_place(ledger, trainer_id);
    bool found = at < ledger->blobs.count && ledger->blobs.items[at].trainer_id == trainer_id;
    return found ? &ledger->blobs.items[at] : NULL;
}

static size_t word_of(uint64_t sequence)
{
    return sequence / 64 % WINDOW_WORDS;
}

static uint64_t bit_of(uint64_t sequence)
{
    return (uint64_t)1 << sequence % 64;
}

ps_status ledger_look_up(const struct ledger *ledger, const struct origin *origin, bool *applied,
                         ps_error *err)
{
    const struct record *record = ledger_record(ledger, &origin->handle);
    uint64_t sequence = origin->sequence;
    *applied = false;
    if (record && sequence > record->newest_sequence) return PS_OK;
    if (record && record->newest_sequence - sequence < RETRY_WINDOW) {
        *applied = record->window[word_of(sequence)] & bit_of(sequence);
        return PS_OK;
    }
    if (!record && (!origin->resent || ledger->forgotten_step <= origin->resent_since_step)) return PS_OK;
    return ps_fail(err, PS_EXPIRED,
                   "push %" PRIu64 " was resent after its retry record expired, so it is not applied now, "
                   "and may or may not have been before",
                   sequence);
}

ps_status ledger_prepare(struct ledger *ledger, const struct blob *blob, ps_error *err)
{
    if (!array_reserve(&ledger->records, 1)) return ps_fail_memory(err, "a retry record");
    if (!blob || ledger_blob(ledger, blob->trainer_id)) return PS_OK;
    uint8_t *data = array_reserve(&ledger->blobs, 1) ? malloc(PS_MAX_BLOB_BYTES) : NULL;
    if (!data) return ps_fail_memory(err, "a trainer's blob");
    size_t at = blob_place(ledger, blob->trainer_id);
    array_insert(&ledger->blobs, at, (struct blob){blob->trainer_id, 0, data});
    return PS_OK;
}

static void forget_oldest(struct ledger *ledger)
{
    struct record *records = ledger->records.items;
    size_t oldest = 0;
    for (size_t i = 1; i < ledger->records.count; i++)
        if (records[i].last_step < records[oldest].last_step) oldest = i;
    ledger->forgotten_step = records[oldest].last_step;
    array_remove(&ledger->records, oldest);
}

void ledger_enter(struct ledger *ledger, const struct origin *origin, uint64_t step)
{
    struct record *record = (struct record *)ledger_record(ledger, &origin->handle);
    uint64_t sequence = origin->sequence;
    assert(ledger->records.items);
    if (!record) {
        if (ledger->records.count >= MAX_RECORDS) forget_oldest(ledger);
        size_t at = record_place(ledger, &origin->handle);
        array_insert(&ledger->records, at,
                     (struct record){.handle = origin->handle, .newest_sequence = sequence});
        record = &ledger->records.items[at];
    }
    if (sequence > record->newest_sequence) {
        uint64_t skipped = MIN(sequence - record->newest_sequence, (uint64_t)RETRY_WINDOW);
        for (uint64_t back = 1; back < skipped; back++)
            record->window[word_of(sequence - back)] &= ~bit_of(sequence - back);
        record->newest_sequence = sequence;
    }
    record->window[word_of(sequence)] |= bit_of(sequence);
    record->last_step = step;
    record->pushes_applied++;
}

void ledger_set_blob(struct ledger *ledger, const struct blob *blob)
{
    assert(ledger->blobs.items);
    struct blob *kept = &ledger->blobs.items[blob_place(ledger, blob->trainer_id)];
    kept->bytes = blob->bytes;
    if (blob->bytes) memcpy(kept->data, blob->data, blob->bytes);
}

ps_status ledger_copy(struct ledger *to, const struct ledger *from, ps_error *err)
{
    to->forgotten_step = from->forgotten_step;
    if (!array_reserve(&to->records, from->records.count)) return ps_fail_memory(err, "the retry records");
    for (size_t i = 0; i < from->records.count; i++) array_append(&to->records, from->records.items[i]);
    for (size_t i = 0; i < from->blobs.count; i++) {
        ps_status status = ledger_prepare(to, &from->blobs.items[i], err);
        if (status) return status;
        ledger_set_blob(to, &from->blobs.items[i]);
    }
    return PS_OK;
}

void ledger_free(struct ledger *ledger)
{
    for (size_t i = 0; i < ledger->blobs.count; i++) free(ledger->blobs.items[i].data);
    array_free(&ledger->blobs);
    array_free(&ledger->records);
}
