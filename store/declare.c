#include "store/declare.h"

#include <float.h>
#include <stdio.h>

#include "common/optim/dtype.h"

#define HOW_TO_START_OVER "; to start over, POST /reset on the admin port or use another --data_dir"

ps_status declaration_check(const struct declaration *declaration, const struct block_source *source,
                            ps_error *err)
{
    uint64_t bytes = 0;
    for (const struct spec *spec = declaration->specs; spec < declaration->specs + declaration->count;
         spec++) {
        if (spec->dtype != PS_FLOAT32)
            return ps_fail(err, PS_MISMATCH, "declaration of '%.200s': got %s, expected float32", spec->name,
                           dtype_name(spec->dtype));
        bytes += (1 + optimizer_slots(&spec->optimizer)) * spec_bytes(spec);
    }
    return block_source_check_fit(source, bytes, err);
}

ps_status declaration_build(const struct declaration *declaration, struct block_source *source,
                            struct model **out, ps_error *err)
{
    struct entry *entries = calloc(declaration->count, sizeof *entries);
    const float **values = calloc(declaration->count, sizeof *values);
    ps_status status = entries && values ? PS_OK : ps_fail_memory(err, "the list of parameters");
    for (size_t i = 0; i < declaration->count && !status; i++) {
        const struct tensor *first = &declaration->values[i];
        entries[i].spec = declaration->specs[i];
        values[i] = first->values;
        if (!(first->peak <= FLT_MAX)) status = tensor_refuse_value(first, "first values of", FLT_MAX, err);
    }
    struct catalog *catalog = NULL;
    struct model *model = NULL;
    if (!status) catalog_lay_out(entries, declaration->count);
    if (!status) status = catalog_create(entries, declaration->count, &catalog, err);
    if (!status) status = model_create(catalog, source, &model, err);
    if (!status) status = model_fill(model, values, err);
    free(entries);
    free(values);
    if (status) {
        model_free(model);
        return status;
    }
    model->facts.creator = declaration->handle;
    *out = model;
    return PS_OK;
}

static const struct entry *entry_for(const struct catalog *catalog, const struct spec *spec)
{
    return catalog_find(catalog, spec->name, strlen(spec->name), NULL);
}

static ps_status check_all_present(const struct declaration *declaration, const struct catalog *catalog,
                                   ps_error *err)
{
    char names[256] = "";
    size_t missing = 0, listed = 0, at = 0;
    for (const struct spec *spec = declaration->specs; spec < declaration->specs + declaration->count;
         spec++) {
        if (entry_for(catalog, spec)) continue;
        missing++;
        if (at + 110 < sizeof names)
            at += snprintf(names + at, sizeof names - at, "%s'%.100s'", listed++ ? ", " : "", spec->name);
    }
    if (!missing) return PS_OK;
    return ps_fail(err, PS_NOT_FOUND,
                   "the stored model lacks %zu of the declared parameters: %s%s" HOW_TO_START_OVER, missing,
                   names, listed < missing ? ", ..." : "");
}

static ps_status check_fits(const struct spec *declared, const struct spec *stored, ps_error *err)
{
    char came[OPTIMIZER_TEXT_BYTES], expected[OPTIMIZER_TEXT_BYTES];
    _Static_assert(sizeof came >= SHAPE_TEXT_BYTES, "holds either text");
    if (!spec_shapes_match(declared, stored)) {
        spec_shape_text(declared, came);
        spec_shape_text(stored, expected);
    } else if (declared->optimizer.rule != stored->optimizer.rule && declared->optimizer.rule != NO_RULE &&
               stored->optimizer.rule != NO_RULE) {
        optimizer_describe(&declared->optimizer, came);
        optimizer_describe(&stored->optimizer, expected);
    } else {
        return PS_OK;
    }
    return ps_fail(err, PS_MISMATCH, "'%.150s' is declared with %s, but is stored with %s" HOW_TO_START_OVER,
                   declared->name, came, expected);
}

/* Returns whether the entry changed. */
static bool revise(struct entry *entry, const struct spec *declared, struct revision *revision)
{
    struct spec *stored = &entry->spec;
    bool new_shape = declared->dims && !stored->dims;
    bool new_optimizer =
        declared->optimizer.rule != NO_RULE && !optimizer_equal(&declared->optimizer, &stored->optimizer);
    if (!new_shape && !new_optimizer) return false;
    char before[OPTIMIZER_TEXT_BYTES], after[OPTIMIZER_TEXT_BYTES];
    if (!revision->parameters)
        snprintf(revision->example, sizeof revision->example, "'%.200s' from %s to %s", stored->name,
                 new_optimizer ? optimizer_describe(&stored->optimizer, before)
                               : spec_shape_text(stored, before),
                 new_optimizer ? optimizer_describe(&declared->optimizer, after)
                               : spec_shape_text(declared, after));
    if (new_shape) stored->dims = declared->dims, stored->rank = declared->rank;
    if (new_optimizer) stored->optimizer = declared->optimizer;
    entry->slots = MAX(entry->slots, optimizer_slots(&stored->optimizer));
    return true;
}

ps_status declaration_merge(const struct declaration *declaration, struct model *model,
                            struct revision *revision, ps_error *err)
{
    const struct catalog *catalog = model->facts.catalog;
    ps_status status = check_all_present(declaration, catalog, err);
    if (status) return status;
    struct entry *entries = reallocarray(NULL, catalog->count, sizeof *entries);
    if (!entries) return ps_fail_memory(err, "the list of parameters");
    memcpy(entries, catalog->entries, catalog->count * sizeof *entries);
    uint64_t mention = ++model->mentions;
    for (size_t i = 0; i < declaration->count && !status; i++) {
        const struct spec *declared = &declaration->specs[i];
        size_t number = (size_t)(entry_for(catalog, declared) - catalog->entries);
        status = model->last_mention[number] == mention
                     ? ps_fail(err, PS_INVALID, "'%.200s' is declared twice, expected once", declared->name)
                     : check_fits(declared, &entries[number].spec, err);
        model->last_mention[number] = mention;
        if (!status) revision->parameters += revise(&entries[number], declared, revision);
    }
    if (!status && revision->parameters) {
        struct catalog *revised;
        status = catalog_create(entries, catalog->count, &revised, err);
        if (!status) status = model_adopt(model, revised, err);
    }
    free(entries);
    if (status) revision->parameters = 0;
    return status;
}
