/* What a restart brings back, and which checkpoints a store takes and keeps. */
#include <ftw.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base.h"
#include "store/backend.h"
#include "tests/support/workload.h"

enum { SMALL = 1000, SEVERAL_BLOCKS = 140001 };

#define NO_SCHEDULE "--checkpoint_interval=0"

static ps_optimizer with_momentum(double lr, double momentum)
{
    ps_optimizer optimizer = ps_sgd(lr);
    optimizer.momentum = momentum;
    return optimizer;
}

static void crash_and_restart(struct fixture *server)
{
    fixture_kill(server);
    fixture_start(server, LIST(NO_SCHEDULE));
}

static void a_resumed_run_equals_an_unbroken_one(void **state)
{
    (void)state;
    static const int signals[] = {SIGTERM, SIGINT, SIGKILL};
    ps_optimizer optimizers[] = {ps_sgd(0.1), with_momentum(0.1, 0.9), ps_adam(0.01), ps_adamw(0.01)};
    optimizers[1].dampening = 0.25; /* Its first step differs from the others. */
    for (size_t i = 0; i < COUNT_OF(optimizers); i++) {
        struct workload workload = workload_new(ROUNDS(SEVERAL_BLOCKS, SMALL), optimizers[i]);
        for (size_t k = 0; k < COUNT_OF(signals); k++) {
            struct fixture server = {.data_dir = scratch_path(text_of("store-%zu-%zu", i, k))};
            fixture_start(&server, LIST(NO_SCHEDULE));
            workload_train(&workload, &server, 50);
            if (signals[k] == SIGKILL) post_ok(&server, "/checkpoint");
            assert_int_equal(kill(server.process.pid, signals[k]), 0);
            assert_int_equal(process_wait(&server.process), signals[k] == SIGKILL ? 128 + SIGKILL : 0);
            fixture_start(&server, NULL);
            const char *log = process_output(&server.process);
            assert_contains(log, "resumed at step 50");
            assert_int_equal(strstr(log, "did not shut down cleanly") != NULL, signals[k] == SIGKILL);
            workload_train(&workload, &server, 100);
            assert_int_equal(workload_check(&workload, &server), 100);
            fixture_kill(&server);
        }
    }
}

static void what_is_acknowledged_as_durable_survives_a_kill(void **state)
{
    (void)state;
    struct workload workload = workload_new(SEVERAL_BLOCKS, ps_adam(0.01));
    struct fixture server = {0};
    fixture_start(&server, LIST(NO_SCHEDULE));
    workload_train(&workload, &server, 3);
    crash_and_restart(&server);
    assert_int_equal(workload_check(&workload, &server), 0);

    ps_client *client = fixture_connect(&server, NULL);
    workload_train(&workload, &server, 4);
    assert_ok(ps_checkpoint(client, &err));
    workload_train(&workload, &server, 6);
    crash_and_restart(&server);
    assert_int_equal(workload_check(&workload, &server), 4);

    assert_ok(workload_push(&workload, client, 4, true, &err));
    crash_and_restart(&server);
    assert_int_equal(workload_check(&workload, &server), 5);
    ps_close(client);
}

static void the_schedule_checkpoints_by_itself(void **state)
{
    (void)state;
    struct workload workload = workload_new(SMALL, ps_adam(0.01));
    struct fixture server = {0};
    fixture_start(&server, LIST("--checkpoint_interval=0.01"));
    for (uint64_t step = 1; step <= 3; step++) {
        workload_train(&workload, &server, step);
        EVENTUALLY(stat_of(&server, "checkpoint.steps_not_durable") == 0);
    }
    fixture_kill(&server);
    fixture_start(&server, NULL);
    workload_train(&workload, &server, 4);
    EVENTUALLY(stat_of(&server, "checkpoint.step") == 4);
    crash_and_restart(&server);
    assert_int_equal(workload_check(&workload, &server), 4);
}

static void a_checkpoint_writes_only_what_changed(void **state)
{
    (void)state;
    enum { ELEMENTS = 1 << 20, MANIFEST = 4096 };
    struct workload workload = workload_new(ELEMENTS, ps_adam(0.01));
    struct fixture server = {0};
    fixture_start(&server, LIST(NO_SCHEDULE, "--keep_checkpoints=1"));
    workload_train(&workload, &server, 1);
    assert_in_range(stat_of(&server, "checkpoint.last_bytes"), 4 * ELEMENTS, 4 * ELEMENTS + MANIFEST);
    post_ok(&server, "/checkpoint");
    assert_in_range(stat_of(&server, "checkpoint.last_bytes"), 12 * ELEMENTS, 12 * ELEMENTS + MANIFEST);
    post_ok(&server, "/checkpoint");
    assert_int_equal(stat_of(&server, "checkpoint.taken"), 2);

    ps_client *client = fixture_connect(&server, NULL);
    float before[7], after[7];
    ps_gradient gradient = {"first", workload.random, COUNT_OF(before), PS_FLOAT32};
    for (int round = 0; round < 2; round++) { /* The second builds on a checkpoint that was loaded. */
        assert_ok(
            ps_push_pull(client, &gradient, 1, &(ps_tensor){"first", before, 7, PS_FLOAT32}, 1, NULL, &err));
        assert_ok(ps_checkpoint(client, &err));
        assert_in_range(stat_of(&server, "checkpoint.last_bytes"), 1, MAX_PLANES * BLOCK_BYTES + MANIFEST);
        crash_and_restart(&server);
        assert_ok(ps_pull(client, &(ps_tensor){"first", after, 7, PS_FLOAT32}, 1, &err));
        assert_memory_equal(before, after, sizeof before);
    }
    workload_replay(&workload, 1);
    assert_ok(ps_pull(client, &(ps_tensor){"bulk", workload.pulled, ELEMENTS - 40, PS_FLOAT32}, 1, &err));
    assert_memory_equal(workload.pulled, workload.planes[0] + 7, (ELEMENTS - 40) * sizeof(float));
    ps_close(client);
}

static void the_store_keeps_what_was_asked_and_stops_growing(void **state)
{
    (void)state;
    enum { KEPT = 3, STEPS = ROUNDS(300, 60) };
    struct workload workload = workload_new(70001, ps_adam(0.01));
    struct fixture server = {0};
    fixture_start(&server, LIST(NO_SCHEDULE, "--keep_checkpoints=3"));
    for (uint64_t step = 1; step <= STEPS; step++) { /* Each new client makes the manifest longer. */
        workload_train(&workload, &server, step);
        post_ok(&server, "/checkpoint");
        assert_int_equal(stat_of(&server, "checkpoint.kept"), MIN(step + 1, KEPT));
    }
    fixture_stop(&server);
    struct stat data;
    assert_int_equal(stat(store_path(&server, "data.mdb"), &data), 0);
    assert_in_range(data.st_size, 1, workload.elements * sizeof(float) * MAX_PLANES * (KEPT + 1) * 2);

    run_pserver(0, LIST("verify", server.data_dir));
    run_pserver(0, LIST("restore", text_of("--checkpoint=%d", STEPS - 1), server.data_dir));
    fixture_start(&server, NULL);
    assert_int_equal(workload_check(&workload, &server), STEPS - 2);
}

static void changed_settings_survive_a_kill_and_keep_the_state(void **state)
{
    (void)state;
    const ps_optimizer stages[] = {ps_sgd(0.1), with_momentum(0.1, 0.9), with_momentum(0, 0.9), ps_sgd(0.2),
                                   with_momentum(0.05, 0.5)};
    struct workload workload = workload_new(SEVERAL_BLOCKS, (ps_optimizer){0});
    struct fixture server = {0};
    fixture_start(&server, LIST(NO_SCHEDULE));
    workload_train(&workload, &server, 0);
    float *before = scratch_memory(SEVERAL_BLOCKS * sizeof *before);
    for (size_t stage = 0; stage < COUNT_OF(stages); stage++) {
        workload_check(&workload, &server);
        memcpy(before, workload.pulled, SEVERAL_BLOCKS * sizeof *before);
        workload.optimizer = stages[stage];
        workload_train(&workload, &server, 0);
        crash_and_restart(&server);
        ps_client *client = fixture_connect(&server, NULL); /* It declares nothing. */
        for (uint64_t step = 3 * stage; step < 3 * stage + 3; step++)
            assert_ok(workload_push(&workload, client, step, false, &err));
        ps_close(client);
        assert_int_equal(workload_check(&workload, &server), 3 * stage + 3);
        bool moved = false;
        for (size_t i = 0; i < SEVERAL_BLOCKS; i++) moved |= before[i] != workload.pulled[i];
        assert_int_equal(moved, stages[stage].lr != 0);
    }
}

/* Trainer t pushes -(t + 1) everywhere, and its count of pushes as its blob. All the sums are exact. */
enum { TRAINERS = 4, MOST_PUSHES = 600, WIDE = 100001 };

struct pusher {
    pthread_t thread;
    ps_client *client;
    float *gradient;
    atomic_bool *stop;
    ps_status status;
};

static ps_client *connect_as(const struct fixture *server, uint32_t trainer_id)
{
    ps_options options = PS_OPTIONS_INIT;
    options.trainer_id = (int32_t)trainer_id;
    return fixture_connect(server, &options);
}

static void *push_until_stopped(void *argument)
{
    struct pusher *pusher = argument;
    const ps_gradient gradients[] = {{"sum", pusher->gradient, WIDE, PS_FLOAT32},
                                     {"moving", pusher->gradient, WIDE, PS_FLOAT32}};
    ps_push_options options = PS_PUSH_OPTIONS_INIT;
    for (uint32_t pushes = 1; pushes <= MOST_PUSHES && !*pusher->stop && !pusher->status; pushes++) {
        options.samples = (uint64_t)-pusher->gradient[0];
        options.blob = &pushes;
        options.blob_bytes = sizeof pushes;
        pusher->status = ps_push(pusher->client, gradients, 2, &options, NULL);
    }
    return NULL;
}

static void checkpoint_while_trainers_push(const struct fixture *server)
{
    static atomic_bool stop;
    static struct pusher pushers[TRAINERS];
    stop = false;
    for (uint32_t t = 0; t < TRAINERS; t++) {
        pushers[t] = (struct pusher){
            .client = connect_as(server, t), .gradient = scratch_memory(WIDE * sizeof(float)), .stop = &stop};
        for (size_t i = 0; i < WIDE; i++) pushers[t].gradient[i] = -(float)(t + 1);
        assert_int_equal(pthread_create(&pushers[t].thread, NULL, push_until_stopped, &pushers[t]), 0);
    }
    for (int step = 10; step <= 50; step += 10) {
        EVENTUALLY(stat_of(server, "step") >= step);
        post_ok(server, "/checkpoint");
    }
    stop = true;
    for (size_t t = 0; t < TRAINERS; t++) {
        pthread_join(pushers[t].thread, NULL);
        ps_close(pushers[t].client);
        assert_int_equal(pushers[t].status, PS_OK);
    }
}

static void check_cut_under_load(const char *const *flags)
{
    struct fixture server = {0};
    fixture_start(&server, flags);
    float *zeros = memset(scratch_memory(WIDE * sizeof(float)), 0, WIDE * sizeof(float));
    ps_optimizer plain = ps_sgd(1), frictionless = with_momentum(1, 1); /* Its velocity is the sum. */
    const ps_parameter parameters[] = {{"sum", zeros, WIDE, .optimizer = &plain},
                                       {"moving", zeros, WIDE, .optimizer = &frictionless}};
    ps_client *client = fixture_connect(&server, NULL);
    assert_ok(ps_init(client, parameters, 2, NULL, &err));
    checkpoint_while_trainers_push(&server);
    EVENTUALLY(stat_of(&server, "memory.pinned_bytes") == 0);
    crash_and_restart(&server);

    uint32_t steps = 0, sum = 0;
    for (uint32_t t = 0; t < TRAINERS; t++) {
        uint32_t pushes = 0;
        ps_client *trainer = connect_as(&server, t);
        assert_ok(ps_read_blob(trainer, &pushes, sizeof pushes, &(size_t){0}, &err));
        ps_close(trainer);
        steps += pushes;
        sum += pushes * (t + 1);
    }
    assert_true(steps >= 50);
    assert_int_equal(stat_of(&server, "step"), steps);
    assert_int_equal(stat_of(&server, "samples"), sum);
    static float sums[WIDE], before[WIDE], after[WIDE];
    const ps_tensor both[] = {{"sum", sums, WIDE, PS_FLOAT32}, {"moving", before, WIDE, PS_FLOAT32}};
    assert_ok(ps_pull(client, both, 2, &err));
    assert_ok(ps_push_pull(client, &(ps_gradient){"moving", zeros, WIDE, PS_FLOAT32}, 1,
                           &(ps_tensor){"moving", after, WIDE, PS_FLOAT32}, 1, NULL, &err));
    for (size_t i = 0; i < WIDE; i++)
        assert_true(sums[i] == (float)sum && before[i] == before[0] && after[i] - before[i] == (float)sum);
    ps_close(client);
    fixture_stop(&server);
}

static void a_checkpoint_among_four_trainers_is_one_cut(void **state)
{
    (void)state;
    for (int round = 0; round < ROUNDS(8, 1); round++) check_cut_under_load(LIST(NO_SCHEDULE));
}

static void training_and_checkpoints_go_on_without_a_pin_budget(void **state)
{
    (void)state;
    check_cut_under_load(LIST(NO_SCHEDULE, "--pin_budget=0"));
}

static void a_reset_is_durable_and_restore_undoes_it(void **state)
{
    (void)state;
    struct workload old = workload_new(SEVERAL_BLOCKS, ps_adam(0.01)), new = workload_new(SMALL, ps_sgd(0.1));
    struct fixture server = {0};
    const char *const *flags = LIST(NO_SCHEDULE, "--keep_checkpoints=1");
    fixture_start(&server, flags);
    workload_train(&old, &server, 5);
    json_t *answer = http_json(&server, "POST", "/reset", NULL);
    json_int_t kept =
        json_integer_value(json_object_get(json_object_get(answer, "kept_checkpoint"), "generation"));
    json_decref(answer);
    fixture_kill(&server);
    fixture_start(&server, flags);
    assert_int_equal(stat_of(&server, "parameters"), 0);
    for (uint64_t step = 1; step <= 4; step++) {
        workload_train(&new, &server, step);
        post_ok(&server, "/checkpoint");
    }
    double newest = stat_of(&server, "checkpoint.generation");
    fixture_stop(&server);

    assert_contains(run_pserver(0, LIST("restore", text_of("--checkpoint=%lld", kept), server.data_dir)),
                    "step 5");
    fixture_start(&server, flags);
    assert_int_equal(workload_check(&old, &server), 5);
    workload_train(&old, &server, 8);
    assert_int_equal(workload_check(&old, &server), 8);
    fixture_stop(&server);

    run_pserver(0, LIST("restore", text_of("--checkpoint=%.0f", newest), server.data_dir));
    fixture_start(&server, flags);
    assert_int_equal(workload_check(&new, &server), 4);
}

static void a_model_that_follows_a_reset_takes_nothing_from_the_old_one(void **state)
{
    (void)state;
    struct workload workload = workload_new(SEVERAL_BLOCKS, ps_adam(0.01));
    struct fixture server = {0};
    fixture_start(&server, LIST(NO_SCHEDULE));
    workload_train(&workload, &server, 5);
    post_ok(&server, "/reset");
    workload_train(&workload, &server, 2);
    assert_int_equal(workload_check(&workload, &server), 2);
    crash_and_restart(&server);
    workload_train(&workload, &server, 3);
    assert_int_equal(workload_check(&workload, &server), 3);
}

static int is_open_to_others(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)path, (void)type;
    return place->level <= 1 && (status->st_mode & (S_IRWXG | S_IRWXO));
}

static void a_store_is_private_whatever_the_umask(void **state)
{
    (void)state;
    struct workload workload = workload_new(SMALL, ps_sgd(0.1));
    struct fixture server = {0};
    mode_t before = umask(0);
    fixture_start(&server, NULL);
    umask(before);
    workload_train(&workload, &server, 1);
    json_decref(http_json(&server, "POST", "/save_model", "{\"path\": \"saved\"}"));
    assert_int_equal(nftw(server.data_dir, is_open_to_others, 4, FTW_PHYS), 0);
}

static void a_second_server_on_the_folder_is_refused(void **state)
{
    (void)state;
    struct workload workload = workload_new(SMALL, ps_adam(0.01));
    struct fixture first = {0};
    fixture_start(&first, NULL);
    workload_train(&workload, &first, 2);
    struct fixture second = {.data_dir = text_of("%s/.", first.data_dir)};
    const char *refusal = fixture_refuses_to_start(&second, NULL, 1);
    assert_contains(refusal, text_of("in use by process %d", first.process.pid));
    assert_contains(refusal, "--data_dir");
    assert_contains(run_pserver(1, LIST("restore", "--checkpoint=1", first.data_dir)), "in use");
    fixture_stop(&first);
    fixture_start(&second, NULL);
    assert_int_equal(workload_check(&workload, &second), 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_resumed_run_equals_an_unbroken_one),
        TEST(what_is_acknowledged_as_durable_survives_a_kill),
        TEST(the_schedule_checkpoints_by_itself),
        TEST(a_checkpoint_writes_only_what_changed),
        TEST(the_store_keeps_what_was_asked_and_stops_growing),
        TEST(changed_settings_survive_a_kill_and_keep_the_state),
        TEST(a_checkpoint_among_four_trainers_is_one_cut),
        TEST(training_and_checkpoints_go_on_without_a_pin_budget),
        TEST(a_reset_is_durable_and_restore_undoes_it),
        TEST(a_model_that_follows_a_reset_takes_nothing_from_the_old_one),
        TEST(a_store_is_private_whatever_the_umask),
        TEST(a_second_server_on_the_folder_is_refused),
    };
    return cmocka_run_group_tests_name("durability", tests, NULL, NULL);
}
