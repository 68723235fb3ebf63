#include "store/resume.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

enum { SHELL_WORD_BYTES = 256 };

struct loader {
    const struct manifest *manifest;
    struct model *model; /* NULL to check only */
    const void **values; /* for each cell */
    pthread_mutex_t lock;
    ps_error failure;
};

static ps_status load_cell(const struct loader *loader, size_t number, ps_error *err)
{
    const struct segment *segment = &loader->manifest->cells[number];
    const void *value = loader->values[number];
    ps_status status = value ? segment_check(segment, value, err) : PS_OK;
    if (status || !loader->model) return status;
    struct row *row = &loader->model->rows[number / MAX_PLANES];
    struct cell *cell = &row->planes[number % MAX_PLANES];
    if (value && (!cell->block || segment->bytes != row->bytes))
        return ps_fail(err, PS_DAMAGED, "segment %" PRIu64 " does not fit its parameters", segment->id);
    cell->changed = value ? LOADED : ALL_ZEROS;
    return cell->block ? row->backend->write(row->backend, cell->block->memory, value, row->bytes, err)
                       : PS_OK;
}

static void load_cell_as_work(void *context, size_t number)
{
    struct loader *loader = context;
    ps_error err;
    if (load_cell(loader, number, &err) == PS_OK) return;
    pthread_mutex_lock(&loader->lock);
    loader->failure = err;
    pthread_mutex_unlock(&loader->lock);
}

/* `workers` may be NULL. */
static ps_status load_cells(struct archive *archive, const struct manifest *manifest, struct model *model,
                            struct workers *workers, ps_error *err)
{
    struct loader loader = {
        manifest, model, calloc(manifest->cell_count + 1, sizeof(void *)), PTHREAD_MUTEX_INITIALIZER, {0}};
    ps_status status = loader.values ? PS_OK : ps_fail_memory(err, "reading a checkpoint");
    for (size_t i = 0; i < manifest->cell_count && !status; i++)
        if (manifest->cells[i].id)
            status = disk_find(&archive->disk, &manifest->cells[i], &loader.values[i], err);
    if (!status && workers) workers_run(workers, manifest->cell_count, load_cell_as_work, &loader);
    for (size_t i = 0; i < manifest->cell_count && !status && !workers; i++)
        status = load_cell(&loader, i, err);
    if (loader.failure.code) status = (*err = loader.failure).code;
    free(loader.values);
    disk_close(&archive->disk); /* Unmapping the file takes its pages out of our resident memory. */
    return status;
}

ps_status resume_verify(struct archive *archive, const struct checkpoint *checkpoint, ps_error *err)
{
    struct manifest manifest;
    ps_status status = archive_read_manifest(archive, checkpoint, &manifest, err);
    if (!status) status = load_cells(archive, &manifest, NULL, NULL, err);
    manifest_free(&manifest);
    return status;
}

static ps_status load_newest(struct archive *archive, struct block_source *source, struct workers *workers,
                             struct resumed *resumed, ps_error *err)
{
    struct manifest manifest;
    ps_status status = archive_read_manifest(archive, archive_newest(archive), &manifest, err);
    if (!status) status = checkpoint_list_segments(archive_newest(archive), &manifest, err);
    if (!status && manifest.facts.catalog)
        status = model_create(catalog_hold(manifest.facts.catalog), source, &resumed->model, err);
    if (!status && resumed->model) status = load_cells(archive, &manifest, resumed->model, workers, err);
    if (!status && resumed->model) {
        model_facts_free(&resumed->model->facts);
        resumed->model->facts = manifest.facts;
        resumed->base.cells = manifest.cells;
        resumed->base.cell_count = manifest.cell_count;
        return PS_OK;
    }
    manifest_free(&manifest);
    return status;
}

/* The path as a word for a shell, or a placeholder if it would not fit in a message. */
static const char *shell_word(const char *path, char word[SHELL_WORD_BYTES])
{
    static const char quoted_quote[] = "'\\''";
    bool plain = true;
    char *at = stpcpy(word, "'");
    for (; *path; path++) {
        if (at + sizeof quoted_quote >= word + SHELL_WORD_BYTES) return "DATA_DIR";
        plain &= isalnum((unsigned char)*path) || strchr("/._-", *path);
        at = *path == '\'' ? stpcpy(at, quoted_quote) : (char *)mempcpy(at, path, 1);
    }
    snprintf(at, 2, "%s", plain ? "" : "'");
    return word + plain;
}

static ps_status explain_damage(struct archive *archive, ps_error *err)
{
    const struct checkpoint *newest = archive_newest(archive);
    error_set(err, PS_DAMAGED, "is damaged: in checkpoint %" PRIu64 " (step %" PRIu64 "), %.80s",
              newest->generation, newest->step, err->text);
    for (const struct checkpoint *older = newest; older != archive->checkpoints.items;) {
        if (resume_verify(archive, --older, &(ps_error){0}) != PS_OK) continue;
        char word[SHELL_WORD_BYTES];
        return ps_fail(err, PS_DAMAGED,
                       "the store %s. Checkpoint %" PRIu64 " (step %" PRIu64
                       ") is intact; go back to it with: "
                       "pserver restore --checkpoint %" PRIu64 " %s",
                       err->text, older->generation, older->step, older->generation,
                       shell_word(archive->folder.path, word));
    }
    return ps_fail(err, PS_DAMAGED, "store %.250s %s, and no older one is intact. " DAMAGE_ADVICE,
                   archive->folder.path, err->text);
}

/* A commit deletes what no checkpoint lists. One whose manifest is damaged can never be read again. */
static ps_status list_all_segments(struct archive *archive, size_t *damaged, ps_error *err)
{
    for (size_t i = 0; i < archive->checkpoints.count; i++) {
        struct checkpoint *checkpoint = &archive->checkpoints.items[i];
        if (checkpoint->segments.count) continue;
        struct manifest manifest;
        ps_status status = archive_read_manifest(archive, checkpoint, &manifest, err);
        if (!status) status = checkpoint_list_segments(checkpoint, &manifest, err);
        manifest_free(&manifest);
        if (status && status != PS_DAMAGED) return status;
        checkpoint->pruned = status == PS_DAMAGED;
        *damaged += checkpoint->pruned;
    }
    return PS_OK;
}

ps_status resume_newest(struct archive *archive, struct block_source *source, struct workers *workers,
                        struct resumed *resumed, ps_error *err)
{
    *resumed = (struct resumed){.base = {.change = LOADED}, .after_crash = archive->running};
    ps_status status = archive_newest(archive) ? load_newest(archive, source, workers, resumed, err) : PS_OK;
    if (status == PS_DAMAGED) status = explain_damage(archive, err);
    if (!status) status = list_all_segments(archive, &resumed->damaged_dropped, err);
    struct epochs epochs = {archive->epochs.current + resumed->after_crash, archive->epochs.oldest};
    archive->running = true;
    if (!status) status = archive_commit(archive, NULL, epochs, err);
    if (!status) return PS_OK;
    model_free(resumed->model);
    free(resumed->base.cells);
    *resumed = (struct resumed){0};
    return status;
}

ps_status resume_go_back(struct archive *archive, uint64_t generation, ps_error *err)
{
    const struct checkpoint *chosen = NULL;
    for (size_t i = 0; i < archive->checkpoints.count; i++)
        if (archive->checkpoints.items[i].generation == generation) chosen = &archive->checkpoints.items[i];
    if (!chosen)
        return ps_fail(err, PS_NOT_FOUND,
                       "store %.300s has no checkpoint %" PRIu64 "; pserver verify lists those it has",
                       archive->folder.path, generation);
    ps_status status = resume_verify(archive, chosen, err);
    if (status)
        return ps_fail(err, status, "checkpoint %" PRIu64 " cannot be restored: %s", generation, err->text);
    status = list_all_segments(archive, &(size_t){0}, err);
    if (status) return status;

    struct checkpoint copy = {.step = chosen->step};
    if (!array_reserve(&copy.manifest, chosen->manifest.count) ||
        !array_reserve(&copy.segments, chosen->segments.count)) {
        checkpoint_free(&copy);
        return ps_fail_memory(err, "a list of segments");
    }
    for (size_t i = 0; i < chosen->manifest.count; i++)
        array_append(&copy.manifest, chosen->manifest.items[i]);
    for (size_t i = 0; i < chosen->segments.count; i++)
        array_append(&copy.segments, chosen->segments.items[i]);
    /* A damaged one is left to age out. */
    archive_newest(archive)->replaced |=
        resume_verify(archive, archive_newest(archive), &(ps_error){0}) == PS_OK;
    archive->running = false;
    uint64_t epoch = archive->epochs.current + 1;
    return archive_commit(archive, &copy, (struct epochs){epoch, epoch}, err);
}
