#include "store/model.h"

#include <inttypes.h>

/* The rest of a card is left for the copies that a checkpoint pins. */
#define GPU_SHARE 0.45

/* Plain SGD never gains: its gradient and weights cross the bus, which is slower than the CPU's loop. */
static bool gains_from_gpu(const struct entry *entry)
{
    return entry->slots && spec_bytes(&entry->spec) >= LARGE_PARAMETER_BYTES;
}

static void place_rows(struct model *model)
{
    const struct backends *backends = &model->source->backends;
    const struct catalog *catalog = model->facts.catalog;
    uint64_t room = backends->gpu ? (uint64_t)(GPU_SHARE * (double)backends->gpu->capacity_bytes) : 0;
    for (const struct entry *entry = catalog->entries; entry < catalog->entries + catalog->count; entry++) {
        uint64_t bytes = (1 + entry->slots) * spec_bytes(&entry->spec);
        bool fits_and_gains = gains_from_gpu(entry) && bytes <= room;
        if (fits_and_gains) room -= bytes;
        FOR_EACH_SPAN (span, entry) {
            struct row *row = &model->rows[span.row];
            row->backend = backends->all_on_gpu || fits_and_gains ? backends->gpu : backends->cpu;
            row->bytes = MAX(row->bytes, span.offset + span.bytes);
        }
    }
}

ps_status block_source_check_fit(const struct block_source *source, uint64_t bytes, ps_error *err)
{
    uint64_t limit =
        source->capacity_bytes + (source->backends.gpu ? source->backends.gpu->capacity_bytes : 0);
    if (bytes <= limit) return PS_OK;
    return ps_fail(err, PS_NO_MEMORY,
                   "the model and its optimizer state need %" PRIu64 " MiB, and the server has %" PRIu64
                   " MiB",
                   bytes / MIB, limit / MIB);
}

static ps_status add_missing_blocks(struct model *model, const struct catalog *catalog, bool zeroed,
                                    ps_error *err)
{
    for (const struct entry *entry = catalog->entries; entry < catalog->entries + catalog->count; entry++) {
        FOR_EACH_SPAN (span, entry) {
            struct row *row = &model->rows[span.row];
            for (struct cell *cell = row->planes; cell <= row->planes + entry->slots; cell++) {
                if (cell->block) continue;
                cell->block = block_create(row->backend, &model->source->set_aside_bytes);
                if (!cell->block)
                    return ps_fail(err, PS_NO_MEMORY, "no memory is left for '%.200s' on %s",
                                   entry->spec.name, row->backend->name);
                if (!row->backend->host_memory) model->gpu_bytes += row->bytes;
                ps_status status =
                    zeroed ? row->backend->write(row->backend, cell->block->memory, NULL, row->bytes, err)
                           : PS_OK;
                if (status) return status;
            }
        }
    }
    return PS_OK;
}

ps_status model_create(struct catalog *catalog, struct block_source *source, struct model **out,
                       ps_error *err)
{
    struct model *model = calloc(1, sizeof *model);
    if (!model) {
        catalog_release(catalog);
        return ps_fail_memory(err, "the model");
    }
    model->facts.catalog = catalog;
    model->source = source;
    ps_status status =
        block_source_check_fit(model->source, catalog->weight_bytes + catalog->state_bytes, err);
    if (!status) {
        model->rows = calloc(catalog->row_count + 1, sizeof *model->rows);
        model->facts.counters = calloc(catalog->count, sizeof *model->facts.counters);
        model->gradients = calloc(catalog->count, sizeof *model->gradients);
        model->last_mention = calloc(catalog->count, sizeof *model->last_mention);
        if (!model->rows || !model->facts.counters || !model->gradients || !model->last_mention)
            status = ps_fail_memory(err, "the model");
    }
    if (!status) place_rows(model);
    if (!status) status = add_missing_blocks(model, catalog, false, err);
    if (status)
        model_free(model);
    else
        *out = model;
    return status;
}

static ps_status zero_the_rest(struct model *model, ps_error *err)
{
    ps_status status = PS_OK;
    for (struct row *row = model->rows; row < model->rows + model->facts.catalog->row_count; row++)
        for (struct cell *cell = row->planes; cell < row->planes + MAX_PLANES && !status; cell++)
            if (cell->block && cell->changed == ALL_ZEROS)
                status = row->backend->write(row->backend, cell->block->memory, NULL, row->bytes, err);
    return status;
}

ps_status model_fill(struct model *model, const float *const *values, ps_error *err)
{
    const struct catalog *catalog = model->facts.catalog;
    ps_status status = PS_OK;
    for (size_t i = 0; i < catalog->count; i++) {
        FOR_EACH_SPAN (span, &catalog->entries[i]) {
            struct row *row = &model->rows[span.row];
            struct cell *cell = &row->planes[0];
            struct backend *backend = row->backend;
            /* The gaps between the parameters of a shared row go to disk too. */
            if (cell->changed == ALL_ZEROS && span.bytes != row->bytes)
                status = backend->write(backend, cell->block->memory, NULL, row->bytes, err);
            cell->changed = LOADED;
            const char *from = (const char *)values[i] + span.done;
            if (!status)
                status = backend->write(backend, cell->block->memory + span.offset, from, span.bytes, err);
            if (status) return status;
        }
    }
    return zero_the_rest(model, err);
}

ps_status model_adopt(struct model *model, struct catalog *catalog, ps_error *err)
{
    ps_status status =
        block_source_check_fit(model->source, catalog->weight_bytes + catalog->state_bytes, err);
    if (!status) status = add_missing_blocks(model, catalog, true, err);
    catalog_release(status ? catalog : model->facts.catalog);
    if (!status) model->facts.catalog = catalog;
    return status;
}

void model_facts_free(struct model_facts *facts)
{
    catalog_release(facts->catalog);
    free(facts->counters);
    ledger_free(&facts->ledger);
}

void model_free(struct model *model)
{
    if (!model) return;
    for (size_t row = 0; model->rows && row < model->facts.catalog->row_count; row++)
        for (size_t plane = 0; plane < MAX_PLANES; plane++)
            block_release(model->rows[row].planes[plane].block, HOLD_MODEL);
    free(model->rows);
    free(model->gradients);
    free(model->last_mention);
    model_facts_free(&model->facts);
    free(model);
}
