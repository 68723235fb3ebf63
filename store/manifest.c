#include "store/manifest.h"

#include "common/message.h"

Stored__Segment segment_to_message(const struct segment *segment)
{
    Stored__Segment message = STORED__SEGMENT__INIT;
    message.id = segment->id;
    message.bytes = segment->bytes;
    message.checksum = segment->checksum;
    return message;
}

struct segment segment_from_message(const Stored__Segment *message)
{
    return (struct segment){.id = message->id, .checksum = message->checksum, .bytes = message->bytes};
}

static bool encode_parameters(const struct model_facts *facts, struct arena *arena, Stored__Manifest *message)
{
    size_t count = facts->catalog ? facts->catalog->count : 0;
    Stored__Parameter *parameters = repeated_messages(arena, message, parameters, count);
    for (size_t i = 0; parameters && i < count; i++) {
        const struct entry *entry = &facts->catalog->entries[i];
        stored__parameter__init(&parameters[i]);
        spec_to_message(&entry->spec, &parameters[i]);
        parameters[i].position = entry->position;
        parameters[i].slots = entry->slots;
        parameters[i].version = facts->counters[i].version;
        parameters[i].state_steps = facts->counters[i].state_steps;
    }
    return parameters != NULL;
}

static bool encode_blocks(const struct manifest *manifest, struct arena *arena, Stored__Manifest *message)
{
    Stored__DenseBlock *blocks = repeated_messages(arena, message, dense_blocks, manifest->cell_count);
    Stored__Segment *segments = arena_array(arena, manifest->cell_count, sizeof *segments);
    if (!blocks || !segments) return false;
    message->n_dense_blocks = 0;
    for (size_t i = 0; i < manifest->cell_count; i++) {
        if (!manifest->cells[i].id) continue;
        Stored__DenseBlock *block = &blocks[message->n_dense_blocks++];
        stored__dense_block__init(block);
        segments[i] = segment_to_message(&manifest->cells[i]);
        block->row = i / MAX_PLANES;
        block->plane = i % MAX_PLANES;
        block->segment = &segments[i];
    }
    return true;
}

static bool encode_ledger(const struct ledger *ledger, struct arena *arena, Stored__Manifest *message)
{
    Stored__Record *records = repeated_messages(arena, message, records, ledger->records.count);
    Stored__Blob *blobs = repeated_messages(arena, message, blobs, ledger->blobs.count);
    if (!records || !blobs) return false;
    message->forgotten_step = ledger->forgotten_step;
    for (size_t i = 0; i < ledger->records.count; i++) {
        struct record *record = &ledger->records.items[i];
        stored__record__init(&records[i]);
        records[i].handle = id_to_field(&record->handle);
        records[i].newest_sequence = record->newest_sequence;
        records[i].last_step = record->last_step;
        records[i].pushes_applied = record->pushes_applied;
        records[i].window = record->window;
        records[i].n_window = WINDOW_WORDS;
    }
    for (size_t i = 0; i < ledger->blobs.count; i++) {
        const struct blob *blob = &ledger->blobs.items[i];
        stored__blob__init(&blobs[i]);
        blobs[i].trainer_id = blob->trainer_id;
        blobs[i].data = (ProtobufCBinaryData){blob->bytes, blob->data};
    }
    return true;
}

ps_status manifest_encode(const struct manifest *manifest, struct arena *arena, ProtobufCBinaryData *out,
                          ps_error *err)
{
    Stored__Manifest message = STORED__MANIFEST__INIT;
    message.has_model = manifest->facts.catalog != NULL;
    message.step = manifest->facts.step;
    message.samples = manifest->facts.samples;
    message.creator = id_to_field(&manifest->facts.creator);
    if (encode_parameters(&manifest->facts, arena, &message) && encode_blocks(manifest, arena, &message) &&
        encode_ledger(&manifest->facts.ledger, arena, &message) && arena_pack(arena, &message, out))
        return PS_OK;
    return ps_fail_memory(err, "a manifest");
}

/* It has passed its checksum, so it is as it was written, and must not be dropped as damaged. */
static ps_status not_understood(const char *part, ps_error *err)
{
    return ps_fail(err, PS_MISMATCH,
                   "a checkpoint has %s that pserver " PS_VERSION
                   " does not understand. Use the pserver that wrote it",
                   part);
}

static ps_status decode_parameters(const Stored__Manifest *message, struct arena *arena,
                                   struct model_facts *facts, ps_error *err)
{
    struct entry *entries = arena_array(arena, message->n_parameters, sizeof *entries);
    facts->counters = calloc(message->n_parameters, sizeof *facts->counters);
    if (!message->n_parameters) return not_understood("parameters", err);
    if (!entries || !facts->counters) return ps_fail_memory(err, "a manifest");
    for (size_t i = 0; i < message->n_parameters; i++) {
        const Stored__Parameter *parameter = message->parameters[i];
        struct entry *entry = &entries[i];
        ps_status status = spec_from_message(parameter, arena, &entry->spec, err);
        if (status) return status;
        if (entry->spec.dtype != PS_FLOAT32 || parameter->slots > MAX_SLOTS ||
            parameter->slots < optimizer_slots(&entry->spec.optimizer) ||
            parameter->position % sizeof(float) || parameter->position > INT64_MAX)
            return not_understood("parameters", err);
        entry->position = parameter->position;
        entry->slots = parameter->slots;
        facts->counters[i] = (struct counters){parameter->version, parameter->state_steps};
    }
    return catalog_create(entries, message->n_parameters, &facts->catalog, err);
}

static ps_status decode_blocks(const Stored__Manifest *message, struct manifest *manifest, ps_error *err)
{
    size_t row_count = manifest->facts.catalog->row_count;
    manifest->cells = calloc(row_count * MAX_PLANES + 1, sizeof *manifest->cells);
    if (!manifest->cells) return ps_fail_memory(err, "a manifest");
    manifest->cell_count = row_count * MAX_PLANES;
    for (size_t i = 0; i < message->n_dense_blocks; i++) {
        const Stored__DenseBlock *block = message->dense_blocks[i];
        if (block->row >= row_count || block->plane >= MAX_PLANES) return not_understood("blocks", err);
        manifest->cells[block->row * MAX_PLANES + block->plane] = segment_from_message(block->segment);
    }
    return PS_OK;
}

static ps_status decode_ledger(const Stored__Manifest *message, struct ledger *ledger, ps_error *err)
{
    ledger->forgotten_step = message->forgotten_step;
    if (!array_reserve(&ledger->records, message->n_records)) return ps_fail_memory(err, "a manifest");
    for (size_t i = 0; i < message->n_records; i++) {
        const Stored__Record *stored = message->records[i];
        struct record record = {.newest_sequence = stored->newest_sequence,
                                .last_step = stored->last_step,
                                .pushes_applied = stored->pushes_applied};
        if (!id_from_field(stored->handle, &record.handle) || stored->n_window != WINDOW_WORDS)
            return not_understood("retry records", err);
        memcpy(record.window, stored->window, sizeof record.window);
        array_append(&ledger->records, record);
    }
    for (size_t i = 0; i < message->n_blobs; i++) {
        const Stored__Blob *stored = message->blobs[i];
        if (stored->data.len > PS_MAX_BLOB_BYTES) return not_understood("blobs", err);
        struct blob blob = {stored->trainer_id, (uint32_t)stored->data.len, stored->data.data};
        ps_status status = ledger_prepare(ledger, &blob, err);
        if (status) return status;
        ledger_set_blob(ledger, &blob);
    }
    return PS_OK;
}

ps_status manifest_decode(ProtobufCBinaryData data, struct manifest *manifest, ps_error *err)
{
    *manifest = (struct manifest){0};
    struct model_facts *facts = &manifest->facts;
    struct arena arena = ARENA_UNLIMITED;
    const Stored__Manifest *message =
        arena_unpack(&arena, &stored__manifest__descriptor, data.data, data.len);
    ps_status status =
        message && message_is_all_known(message) && id_from_field(message->creator, &facts->creator)
            ? PS_OK
            : not_understood("data", err);
    if (!status && message->has_model) {
        facts->step = message->step;
        facts->samples = message->samples;
        status = decode_parameters(message, &arena, facts, err);
        if (!status) status = decode_blocks(message, manifest, err);
        if (!status) status = decode_ledger(message, &facts->ledger, err);
    }
    arena_free(&arena);
    return status;
}

void manifest_free(struct manifest *manifest)
{
    model_facts_free(&manifest->facts);
    free(manifest->cells);
    *manifest = (struct manifest){0};
}
