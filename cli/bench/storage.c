#include "cli/bench/storage.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "cli/bench/children.h"
#include "common/base.h"
#include "server/checkpointer.h"

/* The load is a push-and-pull of one tensor after another, so that a stall shows in a single call. */
#define TENSOR_BYTES MIB
#define COPY_CEILING_BYTES 100000000

struct rig {
    char data_dir[PATH_MAX];
    struct own_server server;
    struct bench_model model;
    ps_client *client;
    float *gradient, *weights;
    uint64_t steps;
};

static ps_status rig_connect(struct rig *rig, ps_error *err)
{
    ps_status status = own_server_start(rig->data_dir, &rig->server, err);
    return status ? status : ps_connect(rig->server.address, NULL, &rig->client, err);
}

static void rig_disconnect(struct rig *rig)
{
    ps_close(rig->client);
    rig->client = NULL;
    own_server_stop(&rig->server);
}

static ps_status rig_open(struct rig *rig, uint64_t weight_bytes, bool adam, const char *folder,
                          ps_error *err)
{
    *rig = (struct rig){.server.log = -1};
    snprintf(rig->data_dir, sizeof rig->data_dir, "%s/store", folder);
    struct model_plan plan = {MODEL_EVEN, weight_bytes, divide_up(weight_bytes, TENSOR_BYTES), adam};
    ps_status status = bench_model_create(plan, &rig->model, err);
    if (!status) status = rig_connect(rig, err);
    if (!status) status = bench_model_declare(&rig->model, rig->client, err);
    if (status || !adam) return status;
    rig->gradient = bench_model_array(&rig->model);
    rig->weights = bench_model_array(&rig->model);
    if (!rig->gradient || !rig->weights) return ps_fail_memory(err, "the gradient");
    bench_model_gradient(&rig->model, rig->gradient);
    return PS_OK;
}

static void rig_close(struct rig *rig)
{
    rig_disconnect(rig);
    remove_folder(rig->data_dir);
    bench_model_free_array(&rig->model, rig->gradient);
    bench_model_free_array(&rig->model, rig->weights);
    bench_model_free(&rig->model);
}

/* One push to each tensor. Raises *longest_ns to the longest call. */
static ps_status sweep(struct rig *rig, int64_t *longest_ns, ps_error *err)
{
    ps_status status = PS_OK;
    for (size_t i = 0; i < rig->model.tensors.count && !status; i++) {
        const struct bench_tensor *t = &rig->model.tensors.items[i];
        int64_t start = now_ns();
        status = ps_push_pull(
            rig->client, &(ps_gradient){t->name, rig->gradient + t->first, t->count, PS_FLOAT32}, 1,
            &(ps_tensor){t->name, rig->weights + t->first, t->count, PS_FLOAT32}, 1, NULL, err);
        int64_t took = now_ns() - start;
        *longest_ns = MAX(*longest_ns, took);
    }
    rig->steps++;
    return status;
}

struct background {
    const struct own_server *server;
    _Atomic int64_t took_ns;
    ps_error err;
};

static void *checkpoint_in_background(void *argument)
{
    struct background *background = argument;
    int64_t start = now_ns();
    own_server_post(background->server, "/checkpoint", "", &background->err);
    background->took_ns = now_ns() - start;
    return NULL;
}

enum { IDLE, LOADED_TIME, STALL, LOST, MEMORY, RESTART, FIGURES };

static ps_status checkpoint_under_load(struct rig *rig, struct result *results, size_t round,
                                       uint64_t resident, ps_error *err)
{
    enum { QUIET_SWEEPS = 8 };
    ps_status status = PS_OK;
    int64_t start = now_ns(), longest_ns = 0;
    for (int i = 0; i < QUIET_SWEEPS && !status; i++) status = sweep(rig, &(int64_t){0}, err);
    int64_t sweep_ns = (now_ns() - start) / QUIET_SWEEPS, lost_ns = -now_ns();

    struct background background = {.server = &rig->server};
    pthread_t thread;
    if (pthread_create(&thread, NULL, checkpoint_in_background, &background))
        return ps_fail_memory(err, "a thread");
    for (; !background.took_ns && !status; lost_ns -= sweep_ns) status = sweep(rig, &longest_ns, err);
    lost_ns += now_ns();
    pthread_join(thread, NULL);
    int64_t took_ns = background.took_ns;
    results[LOADED_TIME].values[round] = to_seconds(took_ns);
    results[STALL].values[round] = to_seconds(longest_ns);
    results[LOST].values[round] =
        100 * (double)MAX(lost_ns, 0) / (double)MAX(took_ns, checkpoint_delay_ns(took_ns));
    /* The pool of blocks never shrinks, so it still has the most that was pinned. */
    results[MEMORY].values[round] = ((double)own_server_memory(&rig->server) - (double)resident) / MIB;
    return status || !background.err.code ? status : (*err = background.err).code;
}

static ps_status checkpoint_round(struct rig *rig, uint64_t bytes, const struct bench_settings *settings,
                                  struct result *results, size_t round, ps_error *err)
{
    ps_status status = sweep(rig, &(int64_t){0}, err);
    uint64_t resident = own_server_memory(&rig->server);
    int64_t start = now_ns();
    if (!status) status = ps_checkpoint(rig->client, err);
    results[IDLE].values[round] = to_seconds(now_ns() - start);
    results[IDLE].ceilings[round] = ceiling_write(settings->folder, bytes);
    if (!status) status = checkpoint_under_load(rig, results, round, resident, err);
    if (!status) status = ps_checkpoint(rig->client, err);
    if (status) return status;

    rig_disconnect(rig);
    start = now_ns();
    status = rig_connect(rig, err);
    results[RESTART].values[round] = to_seconds(now_ns() - start);
    results[RESTART].ceilings[round] =
        ceiling_measure(CEILING_COPY, COPY_CEILING_BYTES, 0) * (double)bytes / COPY_CEILING_BYTES;
    return status;
}

ps_status storage_measure_checkpoints(uint64_t bytes, const struct bench_settings *settings,
                                      struct report *report, ps_error *err)
{
    struct result results[FIGURES] = {
        [IDLE] = {.name = "checkpoint", .unit = "s"},
        [LOADED_TIME] = {.name = "checkpoint-under-load", .unit = "s"},
        [STALL] = {.name = "checkpoint-longest-call", .unit = "s"},
        [LOST] = {.name = "checkpoint-lost-throughput", .unit = "%"},
        [MEMORY] = {.name = "checkpoint-extra-memory", .unit = "MiB"},
        [RESTART] = {.name = "restart", .unit = "s"},
    };
    struct rig rig;
    ps_status status = rig_open(&rig, bytes / MAX_PLANES, true, settings->folder, err);
    for (size_t round = 0; round < settings->rounds && !status; round++)
        status = checkpoint_round(&rig, bytes, settings, results, round, err);
    if (!status) status = bench_model_check_server(&rig.model, rig.client, rig.steps, err);
    for (size_t i = 0; i < FIGURES && !status; i++) {
        results[i].rounds = settings->rounds;
        report_add(report, &results[i]);
    }
    rig_close(&rig);
    return status;
}

ps_status storage_measure_saves(uint64_t bytes, const struct bench_settings *settings, struct report *report,
                                ps_error *err)
{
    struct result results[] = {{.name = "save-by-server", .unit = "s"},
                               {.name = "save-by-client", .unit = "s"}};
    struct rig rig;
    char saved[PATH_MAX + 16];
    ps_status status = rig_open(&rig, bytes, false, settings->folder, err);
    snprintf(saved, sizeof saved, "%s/models/saved", rig.data_dir);
    for (size_t turn = 0; turn < 2 * settings->rounds && !status; turn++) {
        struct result *result = &results[turn % 2];
        int64_t start = now_ns();
        status = turn % 2 ? ps_save_model(rig.client, saved, err)
                          : own_server_post(&rig.server, "/save_model", "{\"path\": \"saved\"}", err);
        result->values[result->rounds] = to_seconds(now_ns() - start);
        remove_folder(saved);
        result->ceilings[result->rounds++] = ceiling_write(settings->folder, bytes);
    }
    for (size_t i = 0; i < COUNT_OF(results) && !status; i++) report_add(report, &results[i]);
    rig_close(&rig);
    return status;
}
