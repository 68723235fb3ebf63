/* A model to push at, whose gradient never changes, so that the right weights after any number of steps, from
 * any number of trainers, can be worked out and compared bit for bit. */
#pragma once

#include "common/array.h"
#include "common/error.h"

enum model_kind { MODEL_EVEN, MODEL_TINY, MODEL_RESNET50 };

struct model_plan {
    enum model_kind kind;
    uint64_t bytes, tensors; /* for MODEL_EVEN */
    bool adam;
};

struct bench_tensor {
    char name[16];
    size_t first, count; /* in an array of all of them */
};

struct bench_model {
    ARRAY(struct bench_tensor) tensors;
    size_t elements, bytes; /* of that array, with its gaps; of the tensors alone */
    ps_optimizer optimizer;
};

/* bench_model_free follows whatever the result. */
ps_status bench_model_create(struct model_plan plan, struct bench_model *model, ps_error *err);
void bench_model_free(struct bench_model *model);
/* An array for all of the tensors; NULL on failure. */
float *bench_model_array(const struct bench_model *model);
void bench_model_free_array(const struct bench_model *model, float *array);

ps_status bench_model_declare(const struct bench_model *model, ps_client *client, ps_error *err);
void bench_model_gradient(const struct bench_model *model, float *array);
/* Checks weights that came as `dtype`, after each tensor has had `steps` pushes. */
ps_status bench_model_check(const struct bench_model *model, const float *array, ps_dtype dtype,
                            uint64_t steps, ps_error *err);
/* Pulls them first. */
ps_status bench_model_check_server(const struct bench_model *model, ps_client *client, uint64_t steps,
                                   ps_error *err);
