#include "tests/support/workload.h"

#include <inttypes.h>
#include <string.h>

#include "common/optim/loops.h"
#include "common/optim/optimizer.h"

enum { PARAMETERS = 3, FIRST = 7, LAST = 33, OFFSETS = 10007, SAMPLES_PER_PUSH = 32 };

static ps_tensor part_of(const struct workload *workload, size_t number, const float *values)
{
    static const char *const names[PARAMETERS] = {"first", "bulk", "last"};
    const size_t starts[] = {0, FIRST, workload->elements - LAST, workload->elements};
    return (ps_tensor){names[number], (float *)values + starts[number], starts[number + 1] - starts[number],
                       PS_FLOAT32};
}

static const float *gradient_after(const struct workload *workload, uint64_t step)
{
    return workload->random + 1 + step % OFFSETS;
}

static void rewind_replay(struct workload *workload)
{
    size_t bytes = workload->elements * sizeof(float);
    memcpy(workload->planes[0], workload->random, bytes);
    for (size_t plane = 1; plane < MAX_PLANES; plane++) memset(workload->planes[plane], 0, bytes);
    workload->step = workload->state_steps = 0;
}

struct workload workload_new(size_t elements, ps_optimizer optimizer)
{
    struct workload workload = {.optimizer = optimizer,
                                .elements = elements,
                                .random = random_floats(&(uint64_t){1}, elements + OFFSETS),
                                .pulled = scratch_memory(elements * sizeof(float))};
    for (size_t plane = 0; plane < MAX_PLANES; plane++)
        workload.planes[plane] = scratch_memory(elements * sizeof(float));
    rewind_replay(&workload);
    return workload;
}

ps_status workload_declare(const struct workload *workload, ps_client *client, ps_init_result *result,
                           ps_error *err)
{
    ps_parameter parameters[PARAMETERS];
    for (size_t i = 0; i < PARAMETERS; i++) {
        ps_tensor part = part_of(workload, i, workload->random);
        parameters[i] = (ps_parameter){.name = part.name,
                                       .values = part.values,
                                       .count = part.count,
                                       .optimizer = workload->optimizer.size ? &workload->optimizer : NULL};
    }
    return ps_init(client, parameters, PARAMETERS, result, err);
}

ps_status workload_push(const struct workload *workload, ps_client *client, uint64_t step, bool durable,
                        ps_error *err)
{
    ps_gradient gradients[PARAMETERS];
    for (size_t i = 0; i < PARAMETERS; i++) {
        ps_tensor part = part_of(workload, i, gradient_after(workload, step));
        gradients[i] = (ps_gradient){part.name, part.values, part.count, PS_FLOAT32};
    }
    uint64_t cursor = step + 1;
    ps_push_options options = PS_PUSH_OPTIONS_INIT;
    options.samples = SAMPLES_PER_PUSH;
    options.blob = &cursor;
    options.blob_bytes = sizeof cursor;
    options.durable = durable;
    return ps_push(client, gradients, PARAMETERS, &options, err);
}

void workload_train(const struct workload *workload, const struct fixture *server, uint64_t until)
{
    ps_client *client = fixture_connect(server, NULL);
    ps_init_result model;
    assert_ok(workload_declare(workload, client, &model, &err));
    for (uint64_t step = model.step; step < until; step++)
        assert_ok(workload_push(workload, client, step, false, &err));
    ps_close(client);
}

void workload_replay(struct workload *workload, uint64_t step)
{
    if (step < workload->step) rewind_replay(workload);
    for (; workload->step < step; workload->step++) {
        struct optimizer optimizer;
        assert_ok(optimizer_from_public(&workload->optimizer, &optimizer, &err));
        struct update update = {.coefficients = optimizer_coefficients(&optimizer, workload->state_steps, 1),
                                .count = (uint32_t)workload->elements,
                                .gradient = gradient_after(workload, workload->step)};
        for (size_t plane = 0; plane < MAX_PLANES; plane++)
            update.from[plane] = update.to[plane] = workload->planes[plane];
        loops_best()->update(&update);
        workload->state_steps += optimizer_slots(&optimizer) != 0;
    }
}

uint64_t workload_check(struct workload *workload, const struct fixture *server)
{
    assert_int_equal(stat_of(server, "parameters"), PARAMETERS);
    ps_client *client = fixture_connect(server, NULL);
    ps_tensor tensors[PARAMETERS];
    for (size_t i = 0; i < PARAMETERS; i++) tensors[i] = part_of(workload, i, workload->pulled);
    assert_ok(ps_pull(client, tensors, PARAMETERS, &err));
    uint64_t step = ps_step(client), cursor = 0;
    assert_ok(ps_read_blob(client, &cursor, sizeof cursor, &(size_t){0}, &err));
    ps_close(client);
    workload_replay(workload, step);
    size_t bytes = workload->elements * sizeof(float);
    if (memcmp(workload->pulled, workload->planes[0], bytes) != 0)
        fail_msg("the weights at step %" PRIu64 " differ from a replay", step);
    assert_int_equal(cursor, step);
    assert_int_equal(stat_of(server, "samples"), step * SAMPLES_PER_PUSH);
    return step;
}

void post_ok(const struct fixture *server, const char *path)
{
    json_decref(http_json(server, "POST", path, NULL));
}

const char *store_path(const struct fixture *server, const char *name)
{
    return text_of("%s/%s", server->data_dir, name);
}

static void start_pserver(struct process *process, const char *command, const char *const *arguments,
                          const char *const *environment)
{
    const char *argv[16] = {built("bin/pserver"), command};
    for (size_t at = command ? 2 : 1; *arguments; arguments++) argv[at++] = *arguments;
    process_start(process, argv, environment);
}

bool try_to_serve(struct fixture *server, const char *const *flags)
{
    struct process *process = &server->process;
    start_pserver(process, "serve", flags, server->environment);
    EVENTUALLY(process_has_ended(process) || strstr(process_output(process), "listening on"));
    return !process_has_ended(process);
}

const char *run_pserver(int exit_code, const char *const *arguments)
{
    struct process process;
    start_pserver(&process, NULL, arguments, NULL);
    int code = process_wait(&process);
    const char *output = process_output(&process);
    if (code != exit_code) fail_msg("pserver exited with %d, expected %d: %s", code, exit_code, output);
    return output;
}
