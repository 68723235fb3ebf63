#include "cli/bench/model.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base.h"
#include "common/memory.h"
#include "common/optim/loops.h"
#include "common/optim/optimizer.h"

/* The values repeat with an odd period, so a slice in the wrong place shows. */
enum { WEIGHT_PERIOD = 11, GRADIENT_PERIOD = 7, PERIOD = WEIGHT_PERIOD * GRADIENT_PERIOD };
#define RATE 0x1p-8

static float first_weight(size_t i)
{
    return (float)(i % WEIGHT_PERIOD);
}

/* Exact in 16 bits too. */
static float gradient(size_t i)
{
    return (float)(i % GRADIENT_PERIOD) - 3.5f;
}

static bool add_tensor(struct bench_model *model, size_t count)
{
    if (!array_reserve(&model->tensors, 1)) return false;
    struct bench_tensor tensor = {.first = model->elements, .count = count};
    snprintf(tensor.name, sizeof tensor.name, "t%u", (unsigned)model->tensors.count);
    array_append(&model->tensors, tensor);
    model->elements += round_up(count, 16); /* As allocators align them. */
    model->bytes += count * sizeof(float);
    return true;
}

/* With its batch norm's weight and bias. */
static bool add_convolution(struct bench_model *model, size_t in, size_t out, size_t side)
{
    return add_tensor(model, out * in * side * side) && add_tensor(model, out) && add_tensor(model, out);
}

static bool add_resnet50(struct bench_model *model)
{
    static const size_t blocks[] = {3, 4, 6, 3};
    bool fits = add_convolution(model, 3, 64, 7);
    size_t channels = 64;
    for (size_t stage = 0, width = 64; stage < COUNT_OF(blocks); stage++, width *= 2) {
        for (size_t block = 0; block < blocks[stage]; block++, channels = 4 * width)
            fits = fits && add_convolution(model, channels, width, 1) &&
                   add_convolution(model, width, width, 3) && add_convolution(model, width, 4 * width, 1) &&
                   (block || add_convolution(model, channels, 4 * width, 1));
    }
    return fits && add_tensor(model, 1000 * channels) && add_tensor(model, 1000);
}

ps_status bench_model_create(struct model_plan plan, struct bench_model *model, ps_error *err)
{
    *model = (struct bench_model){.optimizer = plan.adam ? ps_adam(RATE) : ps_sgd(RATE)};
    bool fits = true;
    if (plan.kind == MODEL_TINY) fits = add_tensor(model, 500) && add_tensor(model, 750);
    if (plan.kind == MODEL_RESNET50) fits = add_resnet50(model);
    uint64_t elements = plan.bytes / sizeof(float);
    for (uint64_t i = 0; plan.kind == MODEL_EVEN && i < plan.tensors && fits; i++)
        fits = add_tensor(model, elements / plan.tensors + (i < elements % plan.tensors));
    return fits ? PS_OK : ps_fail_memory(err, "the benchmark's model");
}

void bench_model_free(struct bench_model *model)
{
    array_free(&model->tensors);
}

static size_t array_bytes(const struct bench_model *model)
{
    return round_up(model->elements * sizeof(float), 64 * KIB);
}

float *bench_model_array(const struct bench_model *model)
{
    return memory_map(array_bytes(model));
}

void bench_model_free_array(const struct bench_model *model, float *array)
{
    memory_unmap(array, array_bytes(model));
}

ps_status bench_model_declare(const struct bench_model *model, ps_client *client, ps_error *err)
{
    float *values = bench_model_array(model);
    ps_parameter *parameters = calloc(model->tensors.count, sizeof *parameters);
    ps_status status = values && parameters ? PS_OK : ps_fail_memory(err, "the benchmark's model");
    for (size_t i = 0; i < model->elements && !status; i++) values[i] = first_weight(i);
    for (size_t i = 0; i < model->tensors.count && !status; i++) {
        const struct bench_tensor *tensor = &model->tensors.items[i];
        parameters[i] = (ps_parameter){.name = tensor->name,
                                       .values = values + tensor->first,
                                       .count = tensor->count,
                                       .optimizer = &model->optimizer};
    }
    if (!status) status = ps_init(client, parameters, model->tensors.count, NULL, err);
    free(parameters);
    bench_model_free_array(model, values);
    return status;
}

void bench_model_gradient(const struct bench_model *model, float *array)
{
    for (size_t i = 0; i < model->elements; i++) array[i] = gradient(i);
}

static void replay(const struct bench_model *model, uint64_t steps, float weights[PERIOD])
{
    float gradients[PERIOD], state[MAX_SLOTS][PERIOD] = {0};
    for (size_t i = 0; i < PERIOD; i++) weights[i] = first_weight(i), gradients[i] = gradient(i);
    struct optimizer optimizer;
    optimizer_from_public(&model->optimizer, &optimizer, NULL);
    struct update update = {.count = PERIOD,
                            .gradient = gradients,
                            .from = {weights, state[0], state[1]},
                            .to = {weights, state[0], state[1]}};
    for (uint64_t step = 0; step < steps; step++) {
        update.coefficients = optimizer_coefficients(&optimizer, step, 1);
        loops_best()->update(&update);
    }
}

ps_status bench_model_check(const struct bench_model *model, const float *array, ps_dtype dtype,
                            uint64_t steps, ps_error *err)
{
    float expected[PERIOD], narrowed[PERIOD];
    replay(model, steps, expected);
    loops_best()->narrow(narrowed, expected, dtype, PERIOD);
    loops_best()->widen(expected, narrowed, dtype, PERIOD);
    for (size_t t = 0; t < model->tensors.count; t++) {
        const struct bench_tensor *tensor = &model->tensors.items[t];
        for (size_t i = tensor->first; i < tensor->first + tensor->count; i++)
            if (array[i] != expected[i % PERIOD])
                return ps_fail(err, PS_MISMATCH,
                               "wrong result: after %" PRIu64
                               " steps, element %zu of '%s' is %.9g, expected %.9g",
                               steps, i - tensor->first, tensor->name, array[i], expected[i % PERIOD]);
    }
    return PS_OK;
}

ps_status bench_model_check_server(const struct bench_model *model, ps_client *client, uint64_t steps,
                                   ps_error *err)
{
    float *values = bench_model_array(model);
    ps_tensor *tensors = calloc(model->tensors.count, sizeof *tensors);
    ps_status status = values && tensors ? PS_OK : ps_fail_memory(err, "the benchmark's model");
    for (size_t i = 0; i < model->tensors.count && !status; i++) {
        const struct bench_tensor *tensor = &model->tensors.items[i];
        tensors[i] = (ps_tensor){tensor->name, values + tensor->first, tensor->count, PS_FLOAT32};
    }
    if (!status) status = ps_pull(client, tensors, model->tensors.count, err);
    if (!status) status = bench_model_check(model, values, PS_FLOAT32, steps, err);
    free(tensors);
    bench_model_free_array(model, values);
    return status;
}
