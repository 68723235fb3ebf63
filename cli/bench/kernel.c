#include "cli/bench/kernel.h"

#include "common/memory.h"
#include "store/cpu.h"
#include "store/store.h"

enum { STEPS = 15 };

static ps_status time_pushes(struct store *store, struct tensor *gradient, struct result *result,
                             ps_error *err)
{
    double times[STEPS];
    ps_status status = PS_OK;
    for (size_t step = 0; step < STEPS && !status; step++) {
        struct exchange push = {
            .push = {gradient, 1}, .origin = {.sequence = result->rounds * STEPS + step + 1}, .scale = 1};
        int64_t start = now_ns();
        status = store_exchange(store, &push, NULL, &(slice_list){0}, &(struct receipt){0}, err);
        times[step] = to_seconds(now_ns() - start);
    }
    if (!status) result->values[result->rounds++] = quantile(times, STEPS, 0.5);
    return status;
}

static ps_status measure(unsigned threads, struct tensor *values, size_t rounds, struct result *result,
                         ps_error *err)
{
    struct workers *workers = NULL;
    struct block_source source = {.capacity_bytes = memory_limit()};
    struct store *store = NULL;
    struct spec spec = {.name = values->name, .count = values->count};
    ps_optimizer adam = ps_adam(0.001);
    ps_status status = optimizer_from_public(&adam, &spec.optimizer, err);
    if (!status) status = workers_start(threads, &workers, err);
    if (!status) status = cpu_backend_open(workers, 1, &source.backends.cpu, err);
    if (!status) status = store_create(&source, NULL, (struct epochs){0}, AUTOMATIC_BUDGET, &store, err);
    if (!status)
        status = store_declare(store, &(struct declaration){&spec, 1, values, {{0}}}, NULL,
                               &(struct declared){0}, err);
    while (!status && result->rounds < rounds) status = time_pushes(store, values, result, err);
    store_free(store);
    if (source.backends.cpu) source.backends.cpu->close(source.backends.cpu);
    workers_stop(workers);
    return status;
}

ps_status kernel_measure(uint64_t bytes, const struct bench_settings *settings, struct report *report,
                         ps_error *err)
{
    struct result results[] = {{.name = "adam-1-thread", .unit = "s"},
                               {.name = "adam-2-threads", .unit = "s"}};
    struct bench_model model;
    float *gradient = NULL;
    ps_status status = bench_model_create((struct model_plan){MODEL_EVEN, bytes, 1, true}, &model, err);
    if (!status && !(gradient = bench_model_array(&model))) status = ps_fail_memory(err, "the gradient");
    if (!status) bench_model_gradient(&model, gradient);
    for (unsigned i = 0; i < COUNT_OF(results) && !status; i++) {
        struct tensor values = {
            .name = "t", .name_length = 1, .count = bytes / sizeof(float), .values = gradient};
        status = measure(i + 1, &values, settings->rounds, &results[i], err);
        if (!status) report_add(report, &results[i]);
    }
    bench_model_free_array(&model, gradient);
    bench_model_free(&model);
    return status;
}
