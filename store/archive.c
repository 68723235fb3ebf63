#include "store/archive.h"

#include "common/message.h"

struct checkpoint *archive_newest(const struct archive *archive)
{
    return archive->checkpoints.count ? &archive->checkpoints.items[archive->checkpoints.count - 1] : NULL;
}

void checkpoint_free(struct checkpoint *checkpoint)
{
    array_free(&checkpoint->manifest);
    array_free(&checkpoint->segments);
}

static ps_status decode_head(struct archive *archive, const Stored__Head *head, ps_error *err)
{
    struct id id;
    if (!head || !id_from_field(head->store_id, &id))
        return ps_fail(err, PS_DAMAGED, "the list of checkpoints is malformed");
    if (!message_is_all_known(head))
        return ps_fail(err, PS_MISMATCH,
                       "store %.300s was written by a newer pserver than " PS_VERSION ". Use that one",
                       archive->folder.path);
    if (id_compare(&id, &archive->folder.id) != 0)
        return ps_fail(err, PS_DAMAGED, DATA_FILE " belongs to another store than store.json does");
    archive->epochs = (struct epochs){head->epoch, head->oldest_epoch};
    archive->running = head->running;
    archive->next_segment = head->next_segment;
    if (!array_reserve(&archive->checkpoints, head->n_checkpoints))
        return ps_fail_memory(err, "the checkpoints");
    for (size_t i = 0; i < head->n_checkpoints; i++) {
        const Stored__Checkpoint *stored = head->checkpoints[i];
        struct checkpoint checkpoint = {.generation = stored->generation,
                                        .step = stored->step,
                                        .unix_ms = stored->unix_ms,
                                        .replaced = stored->replaced};
        if (!array_reserve(&checkpoint.manifest, stored->n_manifest))
            return ps_fail_memory(err, "the checkpoints");
        for (size_t part = 0; part < stored->n_manifest; part++)
            array_append(&checkpoint.manifest, segment_from_message(stored->manifest[part]));
        array_append(&archive->checkpoints, checkpoint);
    }
    return PS_OK;
}

static ps_status read_head(struct archive *archive, ps_error *err)
{
    struct arena arena = ARENA_UNLIMITED;
    const void *data;
    size_t bytes;
    ps_status status = disk_probe(&archive->folder, err);
    if (!status) status = disk_read_head(&archive->disk, &data, &bytes, err);
    if (!status)
        status = decode_head(archive, arena_unpack(&arena, &stored__head__descriptor, data, bytes), err);
    disk_abort(&archive->disk);
    arena_free(&arena);
    if (status != PS_DAMAGED) return status;
    return ps_fail(err, status, "store %.300s is damaged: %s. " DAMAGE_ADVICE, archive->folder.path,
                   err->text);
}

static ps_status create(struct archive *archive, ps_error *err)
{
    archive->disk.file_name = NEW_DATA_FILE;
    archive->next_segment = 1;
    ps_status status = archive_commit(archive, NULL, (struct epochs){1, 1}, err);
    disk_close(&archive->disk);
    archive->disk.file_name = DATA_FILE;
    return status ? status : folder_publish(&archive->folder, err);
}

ps_status archive_open(const char *path, bool may_create, struct archive *archive, ps_error *err)
{
    *archive = (struct archive){.disk = {.folder = &archive->folder, .file_name = DATA_FILE}};
    ps_status status = folder_open(path, may_create, &archive->folder, err);
    if (status) return status;
    return archive->folder.is_new ? create(archive, err) : read_head(archive, err);
}

void archive_close(struct archive *archive)
{
    for (size_t i = 0; i < archive->checkpoints.count; i++) checkpoint_free(&archive->checkpoints.items[i]);
    array_free(&archive->checkpoints);
    disk_close(&archive->disk);
    folder_close(&archive->folder);
}

ps_status archive_read_manifest(struct archive *archive, const struct checkpoint *checkpoint,
                                struct manifest *manifest, ps_error *err)
{
    *manifest = (struct manifest){0};
    ARRAY(uint8_t) joined = {0};
    ps_status status = PS_OK;
    for (size_t i = 0; i < checkpoint->manifest.count && !status; i++) {
        const struct segment *part = &checkpoint->manifest.items[i];
        const void *data;
        status = disk_find(&archive->disk, part, &data, err);
        if (!status) status = segment_check(part, data, err);
        if (!status && !array_reserve(&joined, part->bytes)) status = ps_fail_memory(err, "a manifest");
        if (!status && part->bytes) memcpy(joined.items + joined.count, data, part->bytes);
        joined.count += part->bytes;
    }
    disk_abort(&archive->disk);
    if (!status) status = manifest_decode((ProtobufCBinaryData){joined.count, joined.items}, manifest, err);
    array_free(&joined);
    return status;
}

ps_status checkpoint_list_segments(struct checkpoint *checkpoint, const struct manifest *manifest,
                                   ps_error *err)
{
    checkpoint->segments.count = 0;
    if (!array_reserve(&checkpoint->segments, checkpoint->manifest.count + manifest->cell_count))
        return ps_fail_memory(err, "a list of segments");
    for (size_t i = 0; i < checkpoint->manifest.count; i++)
        array_append(&checkpoint->segments, checkpoint->manifest.items[i].id);
    for (size_t i = 0; i < manifest->cell_count; i++)
        if (manifest->cells[i].id) array_append(&checkpoint->segments, manifest->cells[i].id);
    return PS_OK;
}

static int ascending(const void *a, const void *b)
{
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static ps_status sweep(struct archive *archive, ps_error *err)
{
    ARRAY(uint64_t) kept = {0};
    bool fits = array_reserve(&kept, 1);
    for (size_t i = 0; i < archive->checkpoints.count && fits; i++) {
        const struct checkpoint *checkpoint = &archive->checkpoints.items[i];
        if (checkpoint->pruned) continue;
        assert(checkpoint->segments.count); /* Or its segments would be deleted from under it. */
        fits = array_reserve(&kept, checkpoint->segments.count);
        for (size_t k = 0; fits && k < checkpoint->segments.count; k++)
            array_append(&kept, checkpoint->segments.items[k]);
    }
    if (fits) qsort(kept.items, kept.count, sizeof *kept.items, ascending);
    ps_status status = fits ? disk_sweep(&archive->disk, kept.items, kept.count, err)
                            : ps_fail_memory(err, "a list of segments");
    array_free(&kept);
    return status;
}

static bool encode_head(const struct archive *archive, struct epochs epochs, struct arena *arena,
                        ProtobufCBinaryData *out)
{
    Stored__Head head = STORED__HEAD__INIT;
    head.store_id = id_to_field(&archive->folder.id);
    head.epoch = epochs.current;
    head.oldest_epoch = epochs.oldest;
    head.running = archive->running;
    head.next_segment = archive->next_segment;
    Stored__Checkpoint *messages = repeated_messages(arena, &head, checkpoints, archive->checkpoints.count);
    if (!messages) return false;
    head.n_checkpoints = 0;
    for (size_t i = 0; i < archive->checkpoints.count; i++) {
        const struct checkpoint *checkpoint = &archive->checkpoints.items[i];
        if (checkpoint->pruned) continue;
        Stored__Checkpoint *message = &messages[head.n_checkpoints++];
        stored__checkpoint__init(message);
        message->generation = checkpoint->generation;
        message->step = checkpoint->step;
        message->unix_ms = checkpoint->unix_ms;
        message->replaced = checkpoint->replaced;
        Stored__Segment *parts = repeated_messages(arena, message, manifest, checkpoint->manifest.count);
        if (!parts) return false;
        for (size_t k = 0; k < checkpoint->manifest.count; k++)
            parts[k] = segment_to_message(&checkpoint->manifest.items[k]);
    }
    return arena_pack(arena, &head, out);
}

static ps_status write_head(struct archive *archive, struct epochs epochs, ps_error *err)
{
    struct arena arena = ARENA_UNLIMITED;
    ProtobufCBinaryData head;
    ps_status status = encode_head(archive, epochs, &arena, &head)
                           ? disk_commit_head(&archive->disk, head.data, head.len, err)
                           : ps_fail_memory(err, "the checkpoints");
    /* That has settled the outcome. A commit can land and still report failure, so nothing is deleted until
     * one has succeeded. This second one also makes LMDB's two roots agree: it falls back to the older if the
     * newer is damaged. */
    if (!status && sweep(archive, NULL) == PS_OK) disk_commit_head(&archive->disk, head.data, head.len, NULL);
    disk_close(&archive->disk); /* The pages that the sweep read would stay in our resident memory. */
    arena_free(&arena);
    return status;
}

ps_status archive_commit(struct archive *archive, struct checkpoint *added, struct epochs epochs,
                         ps_error *err)
{
    size_t old_count = archive->checkpoints.count, kept = 0;
    ps_status status =
        array_reserve(&archive->checkpoints, 1) ? PS_OK : ps_fail_memory(err, "the checkpoints");
    if (added && status) checkpoint_free(added);
    if (added && !status) {
        added->generation = old_count ? archive_newest(archive)->generation + 1 : 1;
        added->unix_ms = unix_ms();
        array_append(&archive->checkpoints, *added);
    }
    if (!status) status = write_head(archive, epochs, err);
    if (!status) archive->epochs = epochs;
    for (size_t i = 0; i < archive->checkpoints.count; i++) {
        struct checkpoint *checkpoint = &archive->checkpoints.items[i];
        bool dropped = status ? i >= old_count : checkpoint->pruned;
        checkpoint->pruned = false;
        if (dropped)
            checkpoint_free(checkpoint);
        else
            archive->checkpoints.items[kept++] = *checkpoint;
    }
    archive->checkpoints.count = kept;
    return status;
}
