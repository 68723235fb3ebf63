#include "store/checkpoint.h"

static ps_status reserve(struct archive *archive, struct checkpoint_job *job, uint32_t bytes,
                         struct segment *segment, void **room, ps_error *err)
{
    *segment = (struct segment){.id = archive->next_segment++, .bytes = bytes};
    job->bytes_written += bytes;
    *job->work_done += bytes;
    return disk_reserve(&archive->disk, segment, room, err);
}

static ps_status write_blocks(struct archive *archive, const struct base *base, struct checkpoint_job *job,
                              struct segment *cells, ps_error *err)
{
    struct snapshot *snapshot = job->snapshot;
    for (size_t i = 0; i < snapshot->cell_count; i++) {
        const struct snapshot_cell *cell = &snapshot->cells[i];
        if (cell->all_zeros) continue;
        if (!cell->block) {
            assert(i < base->cell_count && base->cells[i].id);
            cells[i] = base->cells[i];
            continue;
        }
        struct backend *backend = cell->block->backend;
        void *room;
        ps_status status = reserve(archive, job, cell->bytes, &cells[i], &room, err);
        if (!status) status = backend->read(backend, room, cell->block->memory, cell->bytes, err);
        if (status) return status;
        segment_seal(&cells[i], room);
        snapshot_release_cell(snapshot, i);
    }
    return PS_OK;
}

/* In pieces no larger than a block: LMDB needs a run of free pages for each value. */
static ps_status write_manifest(struct archive *archive, const struct manifest *manifest,
                                struct checkpoint_job *job, struct checkpoint *checkpoint, ps_error *err)
{
    struct arena arena = ARENA_UNLIMITED;
    ProtobufCBinaryData encoded = {0};
    ps_status status = manifest_encode(manifest, &arena, &encoded, err);
    if (!status && !array_reserve(&checkpoint->manifest, divide_up(encoded.len, BLOCK_BYTES)))
        status = ps_fail_memory(err, "a manifest");
    for (size_t at = 0; !status && at < encoded.len; at += BLOCK_BYTES) {
        struct segment part;
        void *room;
        status = reserve(archive, job, (uint32_t)MIN(encoded.len - at, BLOCK_BYTES), &part, &room, err);
        if (!status) segment_seal(&part, memcpy(room, encoded.data + at, part.bytes));
        array_append(&checkpoint->manifest, part);
    }
    arena_free(&arena);
    return status ? status : checkpoint_list_segments(checkpoint, manifest, err);
}

/* Gives back the space of a checkpoint that was only partly written, if the disk lets it. */
static void abandon(struct archive *archive)
{
    disk_abort(&archive->disk);
    for (size_t i = 0; i < archive->checkpoints.count; i++) archive->checkpoints.items[i].pruned = false;
    archive_commit(archive, NULL, archive->epochs, NULL);
}

ps_status checkpoint_write(struct archive *archive, struct base *base, struct checkpoint_job *job,
                           ps_error *err)
{
    const struct snapshot *snapshot = job->snapshot;
    struct manifest manifest = {snapshot->facts, calloc(snapshot->cell_count + 1, sizeof *manifest.cells),
                                snapshot->cell_count};
    struct checkpoint checkpoint = {.step = snapshot->facts.step, .replaced = job->replaced};
    ps_status status = manifest.cells ? write_blocks(archive, base, job, manifest.cells, err)
                                      : ps_fail_memory(err, "a manifest");
    if (!status) status = write_manifest(archive, &manifest, job, &checkpoint, err);
    if (status)
        checkpoint_free(&checkpoint);
    else
        status = archive_commit(archive, &checkpoint, job->epochs, err);
    if (status) {
        abandon(archive);
        free(manifest.cells);
        return status;
    }
    free(base->cells);
    *base = (struct base){snapshot->change, manifest.cells, manifest.cell_count};
    return PS_OK;
}
