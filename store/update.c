#include "store/update.h"

#include "common/optim/dtype.h"

struct planner {
    struct plan *plan;
    struct model *model;
    int64_t pin_room;
    uint64_t change;
};

static enum plan_result replace(struct planner *planner, struct row *row, struct cell *cell, bool whole)
{
    if (block_is_in_snapshot(cell->block) && (planner->pin_room -= (int64_t)BLOCK_BYTES) < 0)
        return PLAN_NEEDS_PINS_RELEASED;
    if (!array_reserve(&planner->plan->replacements, 1)) return PLAN_NO_MEMORY;
    cell->fresh = block_create(row->backend, &planner->model->source->set_aside_bytes);
    if (!cell->fresh) return PLAN_NEEDS_PINS_RELEASED; /* Once the reader is done, none is needed. */
    array_append(&planner->plan->replacements, (struct replacement){cell, whole ? 0 : row->bytes});
    return PLAN_READY;
}

static enum plan_result plan_span(struct planner *planner, struct span span, unsigned slots,
                                  struct update *update)
{
    struct row *row = &planner->model->rows[span.row];
    bool whole = span.bytes == row->bytes;
    for (unsigned plane = 0; plane <= slots; plane++) {
        struct cell *cell = &row->planes[plane];
        if (!cell->fresh && block_is_pinned(cell->block)) {
            enum plan_result result = replace(planner, row, cell, whole);
            if (result != PLAN_READY) return result;
        }
        struct block *to = cell->fresh ? cell->fresh : cell->block, *from = whole ? cell->block : to;
        update->from[plane] = (const float *)(from->memory + span.offset);
        update->to[plane] = (float *)(to->memory + span.offset);
        cell->changed = planner->change; /* If the plan is dropped, this costs only a needless write. */
    }
    return PLAN_READY;
}

/* The pull that the update can serve while the new weights are in a register. A parameter has one back end.
 */
static struct tensor *echo_of(const struct model *model, const struct tensor *gradient)
{
    if (!gradient->pulled_as || !gradient->count) return NULL;
    return model->rows[entry_span(gradient->entry, 0).row].backend->host_memory ? gradient->pulled_as : NULL;
}

static enum plan_result plan_gradient(struct planner *planner, const struct tensor *gradient,
                                      const struct coefficients *coefficients)
{
    unsigned slots = optimizer_slots(&gradient->entry->spec.optimizer);
    const struct tensor *echo = echo_of(planner->model, gradient);
    FOR_EACH_SPAN (span, gradient->entry) {
        struct plan *plan = planner->plan;
        typeof(plan->on_cpu) *updates =
            planner->model->rows[span.row].backend->host_memory ? &plan->on_cpu : &plan->on_gpu;
        if (!array_reserve(updates, 1)) return PLAN_NO_MEMORY;
        struct update *update = &updates->items[updates->count++];
        uint64_t first = span.done / sizeof(float);
        *update =
            (struct update){.coefficients = *coefficients,
                            .count = span.bytes / sizeof(float),
                            .gradient = (const char *)gradient->values + first * dtype_bytes(gradient->dtype),
                            .gradient_dtype = gradient->dtype};
        if (echo) {
            update->echo = (char *)echo->values + first * dtype_bytes(echo->dtype);
            update->echo_dtype = echo->dtype;
        }
        enum plan_result result = plan_span(planner, span, slots, update);
        if (result != PLAN_READY) return result;
    }
    return PLAN_READY;
}

static struct counters *counters_of(const struct model *model, const struct entry *entry)
{
    return &model->facts.counters[entry - model->facts.catalog->entries];
}

enum plan_result plan_make(struct plan *plan, struct model *model, struct tensors gradients, float scale,
                           int64_t pin_room, uint64_t change)
{
    struct planner planner = {plan, model, pin_room, change};
    plan->on_cpu.count = plan->on_gpu.count = plan->replacements.count = 0;
    enum plan_result result = PLAN_READY;
    struct coefficients coefficients;
    const struct entry *previous = NULL;
    for (size_t i = 0; i < gradients.count && result == PLAN_READY; i++) {
        const struct entry *entry = gradients.items[i].entry;
        uint64_t state_steps = counters_of(model, entry)->state_steps;
        /* Neighbours nearly always share their coefficients, which cost more than a small update. */
        if (!previous || counters_of(model, previous)->state_steps != state_steps ||
            !optimizer_equal(&previous->spec.optimizer, &entry->spec.optimizer))
            coefficients = optimizer_coefficients(&entry->spec.optimizer, state_steps, scale);
        previous = entry;
        result = plan_gradient(&planner, &gradients.items[i], &coefficients);
    }
    for (size_t i = 0; result != PLAN_READY && i < plan->replacements.count; i++) {
        block_release(plan->replacements.items[i].cell->fresh, HOLD_MODEL);
        plan->replacements.items[i].cell->fresh = NULL;
    }
    return result;
}

static ps_status run_on_cpu(const struct plan *plan, struct backend *cpu, struct onlooker *onlooker,
                            ps_error *err)
{
    const struct update *next = plan->on_cpu.items, *end = next + plan->on_cpu.count;
    for (bool looking = onlooker != NULL; looking && next != end; next++) {
        ps_status status = cpu->update(cpu, next, 1, err);
        if (status) return status;
        looking = onlooker->look(onlooker, next->to[0], next->count, next->gradient_dtype);
    }
    return cpu->update(cpu, next, (size_t)(end - next), err);
}

ps_status plan_run(struct plan *plan, struct model *model, struct tensors gradients,
                   struct onlooker *onlooker, ps_error *err)
{
    const struct backends *backends = &model->source->backends;
    ps_status status = PS_OK;
    for (size_t i = 0; i < plan->replacements.count && !status; i++) {
        const struct replacement *replacement = &plan->replacements.items[i];
        struct block *old = replacement->cell->block;
        if (replacement->bytes_to_copy)
            status = old->backend->copy(old->backend, replacement->cell->fresh->memory, old->memory,
                                        replacement->bytes_to_copy, err);
    }
    /* The GPU first, so that it works while the CPU does. */
    if (!status && plan->on_gpu.count)
        status = backends->gpu->update(backends->gpu, plan->on_gpu.items, plan->on_gpu.count, err);
    if (!status) status = run_on_cpu(plan, backends->cpu, onlooker, err);

    for (size_t i = 0; i < plan->replacements.count; i++) {
        struct cell *cell = plan->replacements.items[i].cell;
        block_release(cell->block, HOLD_MODEL);
        cell->block = cell->fresh;
        cell->fresh = NULL;
    }
    for (size_t i = 0; i < gradients.count; i++) {
        const struct entry *entry = gradients.items[i].entry;
        struct tensor *echo = echo_of(model, &gradients.items[i]);
        if (echo) echo->echoed = true;
        counters_of(model, entry)->version++;
        counters_of(model, entry)->state_steps += optimizer_slots(&entry->spec.optimizer) != 0;
    }
    return status;
}

void plan_free(struct plan *plan)
{
    array_free(&plan->on_cpu);
    array_free(&plan->on_gpu);
    array_free(&plan->replacements);
}
