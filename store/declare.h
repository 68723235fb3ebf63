/* Declarations: making a model from the first one, and holding later ones against it. */
#pragma once

#include "store/tensors.h"

struct declaration {
    const struct spec *specs;
    size_t count;
    const struct tensor *values; /* one for each spec, or NULL */
    struct id handle;
};

/* What can be checked without a model or values. */
ps_status declaration_check(const struct declaration *declaration, const struct block_source *source,
                            ps_error *err);
ps_status declaration_build(const struct declaration *declaration, struct block_source *source,
                            struct model **out, ps_error *err);

struct revision {
    size_t parameters; /* whose optimizer or shape changed */
    char example[2 * OPTIMIZER_TEXT_BYTES + 256];
};

/* Takes on whatever the declaration changes, or nothing if any of it does not fit the model. */
ps_status declaration_merge(const struct declaration *declaration, struct model *model,
                            struct revision *revision, ps_error *err);
