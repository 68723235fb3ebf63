#include "cli/bench/steps.h"

#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/bench/children.h"
#include "client/control.h"
#include "common/base.h"
#include "common/memory.h"

enum { TIMES_KEPT = 1 << 20, WARM_UP_STEPS = 2, LEAST_STEPS = 3 };

struct tally {
    uint64_t steps; /* timed ones */
    int64_t end_ns;
    char transport[8];
    ps_error err;
};

/* One round, shared with the trainers' processes. */
struct round {
    atomic_uint ready;
    _Atomic int64_t start_ns;
    double times[TIMES_KEPT]; /* each trainer's latest, in a share of its own */
    struct tally tallies[];
};

struct run {
    const struct workload *workload;
    const struct bench_settings *settings;
    struct bench_model model;
    struct target target;
    float *gradient;
    uint64_t steps; /* that the model has taken */
    char transport[8];
};

static ps_status train(const struct run *run, struct round *round, size_t number, ps_error *err)
{
    static struct trainer trainer;
    struct tally *tally = &round->tallies[number];
    size_t share = TIMES_KEPT / run->settings->trainers;
    double *times = memset(round->times + number * share, 0, share * sizeof *times);
    ps_status status =
        trainer_open(&trainer, &run->model, run->workload->trainer, run->target, run->gradient, err);
    for (int i = 0; i < WARM_UP_STEPS && !status; i++) status = trainer_step(&trainer, err);
    if (status) return status;
    round->ready++;
    while (!round->start_ns) usleep(1000);

    int64_t now = now_ns(), end = round->start_ns + (int64_t)(run->settings->seconds * 1e9);
    uint64_t steps = 0;
    for (; !status && (now < end || steps < LEAST_STEPS); steps++) {
        int64_t before = now;
        status = trainer_step(&trainer, err);
        now = now_ns();
        times[steps % share] = to_seconds(now - before);
    }
    *tally = (struct tally){steps, now, "", *err};
    snprintf(tally->transport, sizeof tally->transport, "%s", ps_transport(trainer.client));
    if (status || run->settings->trainers > 1) return status;
    return bench_model_check(&run->model, trainer.weights, trainer.plan.wire_dtype,
                             run->steps + WARM_UP_STEPS + steps, err);
}

static bool has_ended(pid_t pid)
{
    siginfo_t info = {0};
    return pid < 0 || waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid;
}

static ps_status run_trainers(const struct run *run, struct round *round, ps_error *err)
{
    size_t count = run->settings->trainers;
    pid_t *pids = calloc(count, sizeof *pids);
    if (!pids) return ps_fail_memory(err, "the trainers");
    for (size_t i = 0; i < count; i++)
        if ((pids[i] = child_fork()) == 0) _exit(train(run, round, i, &round->tallies[i].err) != PS_OK);
    for (bool waiting = true; waiting && round->ready < count; usleep(1000))
        for (size_t i = 0; i < count; i++) waiting &= !has_ended(pids[i]);
    round->start_ns = now_ns();
    ps_status status = PS_OK;
    for (size_t i = 0; i < count; i++) {
        if (child_end(pids[i], status ? SIGKILL : 0) || status) continue;
        const ps_error *cause = &round->tallies[i].err;
        status = cause->code ? (*err = *cause).code
                             : ps_fail(err, PS_IO, "trainer %zu died or could not start", i);
    }
    free(pids);
    return status;
}

static ps_status run_round(struct run *run, struct result *result, ps_error *err)
{
    size_t trainers = run->settings->trainers, bytes = sizeof(struct round) + trainers * sizeof(struct tally);
    struct round *round = child_shared_memory(bytes);
    if (!round) return ps_fail_memory(err, "the trainers");
    ps_status status = run_trainers(run, round, err);
    uint64_t steps = 0;
    int64_t end_ns = 0;
    size_t kept = 0;
    for (size_t i = 0; i < trainers; i++) {
        steps += round->tallies[i].steps;
        end_ns = MAX(end_ns, round->tallies[i].end_ns);
    }
    for (size_t i = 0; i < TIMES_KEPT; i++)
        if (round->times[i] > 0) round->times[kept++] = round->times[i];
    run->steps += steps + trainers * WARM_UP_STEPS;
    result->values[result->rounds] = quantile(round->times, kept, 0.5);
    result->p99s[result->rounds] = quantile(round->times, kept, 0.99);
    result->steps_per_second[result->rounds] = (double)steps / to_seconds(end_ns - round->start_ns);
    memcpy(run->transport, round->tallies[0].transport, sizeof run->transport);
    memory_unmap(round, bytes);
    return status;
}

/* It is of one trainer on this host. A Paddle step is two round trips, which costs double only while the
 * tensors are small. */
static double measure_ceiling(const struct run *run)
{
    const struct trainer_plan *plan = &run->workload->trainer;
    if (run->settings->server || run->settings->trainers > 1) return 0;
    enum ceiling ceiling = strcmp(run->transport, "tcp") != 0 ? CEILING_SHM
                           : plan->calls == CALLS_PIPELINED   ? CEILING_TCP_PIPELINED
                                                              : CEILING_TCP;
    int trips = plan->calls == CALLS_PADDLE && run->workload->model.kind == MODEL_TINY ? 2 : 1;
    return trips * ceiling_measure(ceiling, run->model.bytes, run->settings->seconds / 2);
}

static ps_status run_rounds(struct run *run, struct report *report, ps_error *err)
{
    const struct bench_settings *settings = run->settings;
    struct result result = {.name = run->workload->name,
                            .unit = "s",
                            .trainers = settings->trainers,
                            .step_bytes = 2 * run->model.bytes,
                            .transport = run->transport};
    ps_client *client;
    ps_status status = client_connect(run->target.address, NULL, run->target.scratch, &client, err);
    if (status) return status;
    status = bench_model_declare(&run->model, client, err);
    for (; result.rounds < settings->rounds && !status; result.rounds++) {
        status = run_round(run, &result, err);
        if (!status) result.ceilings[result.rounds] = measure_ceiling(run);
    }
    if (!status) status = bench_model_check_server(&run->model, client, run->steps, err);
    if (!status) report_add(report, &result);
    ps_close(client);
    return status;
}

ps_status steps_measure(const struct workload *workload, const struct bench_settings *settings,
                        struct report *report, ps_error *err)
{
    struct run run = {.workload = workload, .settings = settings};
    struct own_server server = {.log = -1};
    struct id scratch;
    char data_dir[PATH_MAX];
    snprintf(data_dir, sizeof data_dir, "%s/store", settings->folder);
    run.target = settings->server ? (struct target){settings->server, &scratch}
                                  : (struct target){server.address, NULL};
    ps_status status = bench_model_create(workload->model, &run.model, err);
    if (!status && !(run.gradient = bench_model_array(&run.model)))
        status = ps_fail_memory(err, "the gradient");
    if (!status) bench_model_gradient(&run.model, run.gradient);
    if (!status)
        status = settings->server ? id_random(&scratch, err) : own_server_start(data_dir, &server, err);
    if (!status) status = run_rounds(&run, report, err);
    own_server_stop(&server);
    remove_folder(data_dir);
    bench_model_free_array(&run.model, run.gradient);
    bench_model_free(&run.model);
    return status;
}
