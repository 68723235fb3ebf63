/* pserver bench as a tool: what it reports, checks and leaves behind. Its timings are not judged. */
#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/bench/model.h"
#include "client/control.h"
#include "common/base.h"
#include "tests/support/fixture.h"

static void start_bench(struct process *process, const char *const *flags)
{
    mkdir(scratch_path("bench"), 0700);
    const char *argv[16] = {built("bin/pserver"), "bench",      "--rounds=1",
                            "--seconds=0.02",     "--data_dir", scratch_path("bench")};
    for (size_t at = 6; *flags; flags++) argv[at++] = *flags;
    process_start(process, argv, NULL);
}

static int files_left(void)
{
    DIR *folder = opendir(scratch_path("bench"));
    assert_non_null(folder);
    int count = -2;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static const char *bench(const char *const *flags, int exit_code)
{
    struct process process;
    start_bench(&process, flags);
    int code = process_wait(&process);
    if (code != exit_code) fail_msg("it exited with %d: %s", code, process_output(&process));
    assert_int_equal(files_left(), 0);
    return process_output(&process);
}

static void it_reports_each_workload_as_json(void **state)
{
    (void)state;
    json_t *report =
        json_loads(bench(LIST("--json", "--workloads", "tiny-tcp, TINY-shm,tiny-paddle-tcp,"), 0), 0, NULL);
    static const char *const names[] = {"tiny-tcp", "tiny-shm", "tiny-paddle-tcp"}, *const transports[] = {
                                                                                        "tcp", "shm", "tcp"};
    json_t *results = json_object_get(report, "results");
    assert_int_equal(json_array_size(results), COUNT_OF(names));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *name, *transport;
        double p50, p99, ceiling;
        assert_int_equal(json_unpack(json_array_get(results, i), "{s:s, s:s, s:f, s:f, s:f}", "name", &name,
                                     "transport", &transport, "p50", &p50, "p99", &p99, "ceiling", &ceiling),
                         0);
        assert_string_equal(name, names[i]);
        assert_string_equal(transport, transports[i]);
        assert_true(p50 > 0 && p99 >= p50 && ceiling > 0);
    }
    json_decref(report);
}

static void models_of_any_shape_come_out_right(void **state)
{
    (void)state;
    assert_contains(bench(LIST("--size=3000001", "--tensors=7", "--trainers=3", "--optimizer=adam"), 0),
                    "custom");
    bench(
        LIST("--size=1MB", "--tensors=1001", "--calls=pipelined", "--wire_dtype=float16", "--transport=tcp"),
        0);
    bench(LIST("--size=9MB", "--tensors=3", "--calls=pipelined", "--allocated"), 0);
    bench(LIST("--size=9000028", "--tensors=7", "--calls=pipelined", "--wire_dtype=bfloat16"), 0);
    bench(LIST("--size=30000012", "--tensors=3", "--transport=tcp"), 0);
    bench(LIST("--size=30000012", "--tensors=3", "--transport=tcp", "--wire_dtype=bfloat16"), 0);
    const char *output = bench(LIST("--size=6MiB", "--workloads=adam,checkpoint,save"), 0);
    assert_contains(output, "checkpoint-longest-call");
    assert_contains(output, "save-by-client");
}

static void it_leaves_a_running_server_as_it_was(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_client *client = fixture_connect(&server, NULL);
    float weights[500] = {7};
    ps_optimizer sgd = ps_sgd(1);
    assert_ok(ps_init(client,
                      &(ps_parameter){.name = "t0", .values = weights, .count = 500, .optimizer = &sgd}, 1,
                      NULL, &err));
    assert_contains(
        bench(LIST("--server", server.address, "--workloads=tiny-tcp,tiny-shm", "--trainers=2"), 0),
        "tiny-shm");
    assert_ok(ps_pull(client, &(ps_tensor){"t0", weights, 500, PS_FLOAT32}, 1, &err));
    assert_true(weights[0] == 7 && weights[1] == 0);
    assert_true(stat_of(&server, "step") == 0 && stat_of(&server, "pushes") == 0 &&
                stat_of(&server, "parameters") == 1);
    assert_int_equal(stat_of(&server, "checkpoint.taken"), 1);
    assert_contains(bench(LIST("--server", server.address, "--workloads=save"), 2), "leave out --server");
    ps_close(client);
    fixture_stop(&server);
}

static void a_scratch_model_cannot_crowd_out_the_real_one(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_client *client, *other;
    ps_options options = PS_OPTIONS_INIT;
    options.timeout_ms = 300;
    assert_ok(client_connect(server.address, NULL, &(struct id){{1}}, &client, &err));
    assert_status(client_connect(server.address, &options, &(struct id){{2}}, &other, &err), PS_TIMEOUT,
                  "another benchmark");
    /* The budget for requests is an eighth of the memory, so this is half. */
    size_t count = (size_t)stat_of(&server, "memory.request_budget_bytes");
    assert_status(ps_init(client, &(ps_parameter){.name = "w", .count = count}, 1, NULL, &err), PS_NO_MEMORY,
                  "the server has");
    ps_close(client);
}

static void lost_pushes_make_it_fail(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    struct process process;
    start_bench(&process, LIST("--server", server.address, "--workloads=tiny-tcp", "--seconds=60"));
    EVENTUALLY(stat_of(&server, "connections") >= 2 &&
               strstr(process_output(&server.process), "scratch model"));
    fixture_kill(&server);
    fixture_start(&server, NULL);
    assert_int_equal(process_wait(&process), 1);
    assert_contains(process_output(&process), "tiny-tcp: ");
}

static void the_final_check_notices_one_push_too_many(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_client *client = fixture_connect(&server, NULL);
    struct bench_model model;
    assert_ok(bench_model_create((struct model_plan){.kind = MODEL_TINY}, &model, &err));
    assert_ok(bench_model_declare(&model, client, &err));
    assert_ok(bench_model_check_server(&model, client, 0, &err));
    float gradient[750] = {[749] = 1};
    assert_ok(ps_push(client, &(ps_gradient){"t1", gradient, 750, PS_FLOAT32}, 1, NULL, &err));
    assert_status(bench_model_check_server(&model, client, 0, &err), PS_MISMATCH, "element 749 of 't1'");
    bench_model_free(&model);
    assert_ok(bench_model_create((struct model_plan){.kind = MODEL_RESNET50}, &model, &err));
    assert_true(model.tensors.count == 161 && model.bytes == 25557032 * sizeof(float));
    bench_model_free(&model);
    ps_close(client);
}

static void an_interrupt_leaves_nothing_behind(void **state)
{
    (void)state;
    struct process process;
    start_bench(&process, LIST("--workloads=tiny-shm", "--seconds=60"));
    EVENTUALLY(files_left() == 1);
    kill(process.pid, SIGINT);
    assert_int_equal(process_wait(&process), 128 + SIGINT);
    assert_int_equal(files_left(), 0);
}

static void flags_that_do_not_fit_together_are_refused(void **state)
{
    (void)state;
    assert_contains(bench(LIST("--workloads=tiny"), 2), "no workload 'tiny'");
    assert_contains(bench(LIST("--tensors=5"), 2), "give --size");
    assert_contains(bench(LIST("--size=1MB", "--workloads=tiny-tcp"), 2), "size of its own");
    assert_contains(bench(LIST("--size=20", "--tensors=6"), 2), "4 for each tensor");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(it_reports_each_workload_as_json),
        TEST(models_of_any_shape_come_out_right),
        TEST(it_leaves_a_running_server_as_it_was),
        TEST(a_scratch_model_cannot_crowd_out_the_real_one),
        TEST(lost_pushes_make_it_fail),
        TEST(the_final_check_notices_one_push_too_many),
        TEST(an_interrupt_leaves_nothing_behind),
        TEST(flags_that_do_not_fit_together_are_refused),
    };
    unsetenv("PSERVER_TRANSPORT");
    return cmocka_run_group_tests_name("bench", tests, NULL, NULL);
}
