#include "store/snapshot.h"

static void *duplicate(const void *items, size_t count, size_t item_bytes)
{
    void *copy = reallocarray(NULL, count, item_bytes);
    return copy ? memcpy(copy, items, count * item_bytes) : NULL;
}

ps_status snapshot_take(struct snapshot *snapshot, const struct model *model, enum snapshot_kind kind,
                        uint64_t since, ps_error *err)
{
    if (!model) return PS_OK;
    struct catalog *catalog = model->facts.catalog;
    snapshot->facts = (struct model_facts){
        .catalog = catalog_hold(catalog),
        .counters = duplicate(model->facts.counters, catalog->count, sizeof(struct counters)),
        .step = model->facts.step,
        .samples = model->facts.samples,
        .creator = model->facts.creator,
    };
    snapshot->cells = calloc(catalog->row_count * MAX_PLANES + 1, sizeof *snapshot->cells);
    if (!snapshot->facts.counters || !snapshot->cells) return ps_fail_memory(err, "a snapshot");
    snapshot->cell_count = catalog->row_count * MAX_PLANES;
    for (size_t i = 0; i < snapshot->cell_count; i++) {
        const struct row *row = &model->rows[i / MAX_PLANES];
        const struct cell *cell = &row->planes[i % MAX_PLANES];
        bool wanted = cell->block && (kind == SNAPSHOT_WEIGHTS ? i % MAX_PLANES == 0 : cell->changed > since);
        snapshot->cells[i] = (struct snapshot_cell){wanted ? block_hold(cell->block, HOLD_SNAPSHOT) : NULL,
                                                    row->bytes, cell->changed == ALL_ZEROS};
    }
    if (kind == SNAPSHOT_CHANGES) return ledger_copy(&snapshot->facts.ledger, &model->facts.ledger, err);
    snapshot->gradients = duplicate(model->gradients, catalog->count, sizeof *model->gradients);
    return snapshot->gradients ? PS_OK : ps_fail_memory(err, "a snapshot");
}

void snapshot_release_cell(struct snapshot *snapshot, size_t cell)
{
    block_release(snapshot->cells[cell].block, HOLD_SNAPSHOT);
    snapshot->cells[cell].block = NULL;
}

ps_status snapshot_read_weights(struct snapshot *snapshot, const struct entry *entry,
                                ps_status (*visit)(void *context, const void *data, size_t bytes,
                                                   ps_error *err),
                                void *context, ps_error *err)
{
    FOR_EACH_SPAN (span, entry) {
        const struct snapshot_cell *cell = &snapshot->cells[span.row * MAX_PLANES];
        const void *data;
        ps_status status =
            slice_view((struct slice){cell->block, span.offset, span.bytes}, &snapshot->staging, &data, err);
        if (!status) status = visit(context, data, span.bytes, err);
        if (status) return status;
        if (span.bytes == cell->bytes) snapshot_release_cell(snapshot, span.row * MAX_PLANES);
    }
    return PS_OK;
}

void snapshot_free(struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->cell_count; i++) snapshot_release_cell(snapshot, i);
    free(snapshot->cells);
    free(snapshot->gradients);
    free(snapshot->staging);
    model_facts_free(&snapshot->facts);
    *snapshot = (struct snapshot){0};
}
