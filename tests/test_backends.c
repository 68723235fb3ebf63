/* Whole servers on the GPU back end against ones on the CPU's. PSERVER_TEST_GPU_SERVER names a server that
 * runs on a real card; otherwise it is the one built on the test double of the CUDA runtime. */
#include <stdlib.h>
#include <string.h>

#include "common/base.h"
#include "tests/support/fixture.h"

enum { PARAMETERS = 6, LARGE = (2 << 20) + 3 };

static const char *const names[PARAMETERS] = {"sgd", "momentum", "adam", "adamw", "one", "large"};
static const size_t counts[PARAMETERS] = {1001, 70001, 65536, 333, 1, LARGE};

static const char *real_server(void)
{
    return getenv("PSERVER_TEST_GPU_SERVER");
}

static struct fixture new_server(void)
{
    return (struct fixture){.program = real_server() ? real_server() : built("tests/pserver-gpu-double")};
}

static ps_client *start_and_declare(struct fixture *server, const char *use_gpu)
{
    fixture_start(server, LIST("--use_gpu", use_gpu, "--checkpoint_interval=0.01"));
    ps_optimizer optimizers[PARAMETERS] = {ps_sgd(0.1),    ps_sgd(0.1),  ps_adam(0.01),
                                           ps_adamw(0.01), ps_adam(0.1), ps_adam(0.01)};
    optimizers[1].momentum = 0.9;
    ps_parameter parameters[PARAMETERS];
    uint64_t seed = 1;
    for (size_t i = 0; i < PARAMETERS; i++)
        parameters[i] = (ps_parameter){.name = names[i],
                                       .values = random_floats(&seed, counts[i]),
                                       .count = counts[i],
                                       .optimizer = &optimizers[i]};
    ps_client *client = fixture_connect(server, NULL);
    assert_ok(ps_init(client, parameters, PARAMETERS, NULL, &err));
    return client;
}

/* The large parameter, which is slow on the double, joins every tenth step. */
static ps_status push_step(ps_client *client, uint64_t step, ps_error *err)
{
    static float values[LARGE + 1];
    size_t count = step % 10 ? PARAMETERS - 1 : PARAMETERS;
    random_fill(&step, values, count == PARAMETERS ? LARGE : 80000);
    ps_gradient gradients[PARAMETERS];
    for (size_t i = 0; i < count; i++)
        gradients[i] = (ps_gradient){names[i], values + i % 2, counts[i], PS_FLOAT32};
    return ps_push(client, gradients, count, NULL, err);
}

static void train(ps_client *client, uint64_t from, uint64_t to)
{
    for (uint64_t step = from; step < to; step++) assert_ok(push_step(client, step, &err));
}

static void assert_same_weights(ps_client *a, ps_client *b)
{
    for (size_t i = 0; i < PARAMETERS; i++) {
        float *x = scratch_memory(counts[i] * sizeof *x), *y = scratch_memory(counts[i] * sizeof *y);
        assert_ok(ps_pull(a, &(ps_tensor){names[i], x, counts[i], PS_FLOAT32}, 1, &err));
        assert_ok(ps_pull(b, &(ps_tensor){names[i], y, counts[i], PS_FLOAT32}, 1, &err));
        if (memcmp(x, y, counts[i] * sizeof *x) != 0) fail_msg("'%s' differs between the servers", names[i]);
    }
}

static const char *saved_model(const struct fixture *server, size_t *bytes)
{
    json_decref(http_json(server, "POST", "/save_model", "{\"path\": \"saved\"}"));
    return read_file(text_of("%s/models/saved/model.safetensors", server->data_dir), bytes);
}

static void a_killed_gpu_run_equals_an_unbroken_cpu_run(void **state)
{
    (void)state;
    struct fixture cpu = new_server(), gpu = new_server();
    ps_client *reference = start_and_declare(&cpu, "false"), *client = start_and_declare(&gpu, "true");
    assert_true(stat_of(&gpu, "backend.gpu_bytes") >= 3.0 * LARGE * sizeof(float) + 70001 * 8);
    train(reference, 0, 100);
    train(client, 0, 50);
    assert_ok(ps_checkpoint(client, &err));
    fixture_kill(&gpu);
    fixture_start(&gpu, LIST("--use_gpu"));
    assert_contains(process_output(&gpu.process), "resumed at step 50");
    train(client, 50, 100);
    assert_same_weights(reference, client);

    size_t cpu_bytes, gpu_bytes;
    const char *from_cpu = saved_model(&cpu, &cpu_bytes), *from_gpu = saved_model(&gpu, &gpu_bytes);
    assert_true(cpu_bytes == gpu_bytes && memcmp(from_cpu, from_gpu, cpu_bytes) == 0);
    ps_close(reference);
    ps_close(client);
    fixture_stop(&gpu);
}

static void checkpoints_move_between_back_ends(void **state)
{
    (void)state;
    static const char *const later[] = {"true", "auto", "false"};
    struct fixture cpu = new_server(), moving = new_server();
    ps_client *reference = start_and_declare(&cpu, "false"), *client = start_and_declare(&moving, "false");
    train(reference, 0, 40);
    train(client, 0, 10);
    for (size_t i = 0; i < COUNT_OF(later); i++) {
        fixture_stop(&moving);
        fixture_start(&moving, LIST("--use_gpu", later[i]));
        train(client, 10 * (i + 1), 10 * (i + 2));
    }
    assert_same_weights(reference, client);
    ps_close(reference);
    ps_close(client);
}

static void auto_takes_only_the_large_parameter(void **state)
{
    (void)state;
    struct fixture server = new_server();
    ps_close(start_and_declare(&server, "auto"));
    assert_contains(process_output(&server.process), "for large parameters");
    assert_int_equal(stat_of(&server, "backend.gpu_bytes"), 3 * sizeof(float) * LARGE);
    fixture_stop(&server);
}

static void a_card_that_is_not_there_is_an_error_only_when_demanded(void **state)
{
    (void)state;
    struct fixture server = new_server();
    assert_contains(fixture_refuses_to_start(&server, LIST("--use_gpu=true", "--gpu_id=77"), 1), "77");
    ps_close(start_and_declare(&server, "false"));
    fixture_stop(&server);
    fixture_start(&server, LIST("--use_gpu=auto", "--gpu_id=77"));
    assert_contains(process_output(&server.process), "not using a GPU");
    assert_int_equal(stat_of(&server, "backend.gpu_bytes"), 0);
}

static void need_the_double(void)
{
    if (!real_server()) return;
    print_message("skipped: only the test double can inject faults\n");
    skip();
}

static void a_card_that_computes_wrongly_is_not_used(void **state)
{
    (void)state;
    need_the_double();
    struct fixture server = new_server();
    server.environment = LIST("CUDA_DOUBLE_WRONG_LAUNCH=1");
    assert_contains(fixture_refuses_to_start(&server, LIST("--use_gpu=true"), 1), "self-test");
    ps_close(start_and_declare(&server, "auto"));
    assert_int_equal(stat_of(&server, "backend.gpu_bytes"), 0);
}

static void a_failed_card_stops_updates_and_reaches_no_checkpoint(void **state)
{
    (void)state;
    need_the_double();
    struct fixture cpu = new_server(), gpu = new_server();
    gpu.environment = LIST("CUDA_DOUBLE_FAIL_LAUNCH=100");
    ps_client *reference = start_and_declare(&cpu, "false"), *client = start_and_declare(&gpu, "true");
    ps_error failure;
    uint64_t step = 0;
    while (push_step(client, step, &failure) == PS_OK) assert_true(++step < 200);
    assert_int_equal(failure.code, PS_DEVICE);
    assert_contains(failure.text, "restart the server");
    assert_int_equal(http_request(&gpu, "GET", "/readyz", NULL, NULL).status, 503);
    assert_status(ps_checkpoint(client, &err), PS_DEVICE, "checkpoint failed");

    fixture_kill(&gpu);
    gpu.environment = NULL;
    fixture_start(&gpu, NULL);
    train(reference, 0, (uint64_t)stat_of(&gpu, "step"));
    assert_same_weights(reference, client);
    ps_close(reference);
    ps_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_killed_gpu_run_equals_an_unbroken_cpu_run),
        TEST(checkpoints_move_between_back_ends),
        TEST(auto_takes_only_the_large_parameter),
        TEST(a_card_that_is_not_there_is_an_error_only_when_demanded),
        TEST(a_card_that_computes_wrongly_is_not_used),
        TEST(a_failed_card_stops_updates_and_reaches_no_checkpoint),
    };
    return cmocka_run_group_tests_name("back ends", tests, NULL, NULL);
}
