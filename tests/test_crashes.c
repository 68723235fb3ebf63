/* Servers that are killed, or whose disk fails, at any moment. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base.h"
#include "tests/preload/faults.h"
#include "tests/support/workload.h"

static void *map_shared(const char *path, size_t bytes)
{
    int fd = open(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_int_equal(ftruncate(fd, (off_t)bytes), 0);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_true(memory != MAP_FAILED);
    close(fd);
    return memory;
}

/* A process, since a thread could not be ended while it waits for its server to come back. */
struct trainer {
    pid_t pid;
    atomic_bool initialised, finished;
    _Atomic uint64_t durable_step, sent_step;
};

static struct trainer *start_trainer(const struct workload *workload, const struct fixture *server,
                                     uint64_t until)
{
    struct trainer *trainer = map_shared(scratch_path("trainer"), sizeof *trainer);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid) {
        trainer->pid = pid;
        return trainer;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ps_client *client;
    ps_init_result model = {0};
    trainer->initialised = !ps_connect(server->address, NULL, &client, NULL) &&
                           !workload_declare(workload, client, &model, NULL);
    for (uint64_t step = model.step; trainer->initialised && step < until; step++) {
        bool durable = step % 7 == 6;
        trainer->sent_step = step + 1;
        if (workload_push(workload, client, step, durable, NULL)) break;
        if (durable) trainer->durable_step = step + 1;
    }
    trainer->finished = true;
    _exit(0);
}

static struct trainer end_trainer(struct trainer *trainer)
{
    kill(trainer->pid, SIGKILL);
    assert_int_equal(waitpid(trainer->pid, NULL, 0), trainer->pid);
    struct trainer last = *trainer;
    munmap(trainer, sizeof *trainer);
    return last;
}

/* Each round goes on from the last, so a torn optimizer state shows in the next round's weights. */
static void kill_under_load(size_t elements, unsigned rounds, unsigned longest_us)
{
    struct workload workload = workload_new(elements, ps_adam(0.01));
    struct fixture server = {0};
    const char *const *flags = LIST("--checkpoint_interval=0.001", "--keep_checkpoints=1");
    fixture_start(&server, flags);
    workload_train(&workload, &server, 0);
    uint64_t seed = 20, step = 0;
    for (unsigned round = 0; round < rounds; round++) {
        struct trainer *running = start_trainer(&workload, &server, UINT64_MAX);
        EVENTUALLY(running->sent_step > step + 1 + round % 3);
        usleep(random_next(&seed) % longest_us); /* Any moment will do. */
        uint64_t reported = (uint64_t)stat_of(&server, "checkpoint.step");
        assert_false(running->finished);
        fixture_kill(&server);
        struct trainer trainer = end_trainer(running);
        fixture_start(&server, flags);
        uint64_t least = MAX(step, MAX(reported, trainer.durable_step));
        step = workload_check(&workload, &server);
        assert_in_range(step, least, trainer.sent_step);
    }
    workload_train(&workload, &server, step + 1);
    workload_check(&workload, &server);
    fixture_stop(&server);
    run_pserver(0, LIST("verify", server.data_dir));
}

static void random_kills_never_tear_or_empty_the_store(void **state)
{
    (void)state;
    kill_under_load(140001, ROUNDS(100, 15), 20000);
}

static void kills_between_the_transactions_of_a_checkpoint_leave_the_last_one(void **state)
{
    (void)state;
    kill_under_load(3200001, ROUNDS(6, 2), 200000);
}

/* One operation on a new store, with a fault at its Nth call. */
struct trial {
    struct fixture server;
    struct workload workload;
    struct faults *faults;
    enum fault fault;
    int nth;
};

/* With one checkpoint kept, pruning too early would leave none. */
#define TRIAL_FLAGS "--checkpoint_interval=0", "--keep_checkpoints=1"

static void arm(struct trial *trial)
{
    trial->faults->unsynced = 0;
    trial->faults->commits_too_soon = 0;
    trial->faults->calls_left = trial->nth;
    trial->faults->fault = trial->fault;
}

static void heal(struct trial *trial)
{
    trial->faults->fault = FAULT_NONE;
}

static bool has_struck(const struct trial *trial)
{
    return trial->faults->calls_left <= 0;
}

/* A kill loses nothing from the page cache, so what a power cut would do is checked here. */
static bool acknowledged_if(const struct trial *trial, bool acknowledged)
{
    if (has_struck(trial)) return acknowledged;
    assert_true(acknowledged);
    assert_int_equal(trial->faults->unsynced, 0);
    assert_int_equal(trial->faults->commits_too_soon, 0);
    return true;
}

static void restart(struct trial *trial)
{
    if (trial->server.process.pid) fixture_kill(&trial->server);
    heal(trial);
    fixture_start(&trial->server, LIST(TRIAL_FLAGS));
}

/* Leaves step 2 on disk and step 4 in memory. */
static void start_and_train(struct trial *trial)
{
    fixture_start(&trial->server, LIST(TRIAL_FLAGS));
    workload_train(&trial->workload, &trial->server, 2);
    post_ok(&trial->server, "/checkpoint");
    workload_train(&trial->workload, &trial->server, 4);
}

/* Unlike http_request, it puts up with a server that dies. */
static bool post_with_fault(struct trial *trial, const char *path, const char *body)
{
    const char *request = text_of("POST %s HTTP/1.0\r\nHost: localhost:%u\r\nContent-Length: %zu\r\n\r\n%s",
                                  path, trial->server.http_port, strlen(body), body);
    char answer[2048] = "";
    int fd = dial_loopback(trial->server.http_port);
    arm(trial);
    assert_int_equal(send(fd, request, strlen(request), MSG_NOSIGNAL), strlen(request));
    recv(fd, answer, sizeof answer - 1, MSG_WAITALL);
    close(fd);
    bool acknowledged = strstr(answer, " 200 OK");
    if (!acknowledged && trial->fault != FAULT_KILL) assert_contains(answer, "\"io\"");
    return acknowledged_if(trial, acknowledged);
}

static void check_that_training_goes_on(struct trial *trial)
{
    workload_train(&trial->workload, &trial->server, 5);
    assert_int_equal(workload_check(&trial->workload, &trial->server), 5);
    post_ok(&trial->server, "/checkpoint");
}

static struct trial new_trial(void)
{
    static const char *environment[4] = {"ASAN_OPTIONS=verify_asan_link_order=0"};
    environment[1] = text_of("LD_PRELOAD=%s", built("tests/preload/faults.so"));
    environment[2] = text_of(FAULTS_VARIABLE "=%s", scratch_path("faults"));
    return (struct trial){.server = {.environment = environment},
                          .workload = workload_new(2001, ps_adam(0.01)),
                          .faults = map_shared(scratch_path("faults"), sizeof(struct faults))};
}

static void for_every_call(void (*operation)(struct trial *trial))
{
    struct trial trial = new_trial();
    for (trial.fault = FAULT_KILL; trial.fault <= FAULT_FAIL_LATER; trial.fault++) {
        for (trial.nth = ROUNDS(1, (int)trial.fault);; trial.nth += ROUNDS(1, 4)) {
            trial.server.data_dir = scratch_path(text_of("store-%d-%d", trial.fault, trial.nth));
            operation(&trial);
            heal(&trial);
            if (trial.server.process.pid) fixture_kill(&trial.server);
            if (!has_struck(&trial)) break;
        }
        assert_true(trial.nth > 3); /* Or the library saw none of the calls. */
    }
}

static void start_with_fault(struct trial *trial)
{
    struct process *process = &trial->server.process;
    arm(trial);
    bool serves = try_to_serve(&trial->server,
                               LIST("--port=0", "--use_gpu=false", "--data_dir", trial->server.data_dir));
    if (serves || trial->fault == FAULT_KILL) return;
    assert_int_equal(process_wait(process), 1);
    assert_contains(process_output(process), trial->server.data_dir);
}

static void create(struct trial *trial)
{
    start_with_fault(trial);
    restart(trial);
    assert_contains(process_output(&trial->server.process), ": new,");
    check_that_training_goes_on(trial);
}

static void resume(struct trial *trial)
{
    start_and_train(trial);
    fixture_kill(&trial->server);
    start_with_fault(trial);
    restart(trial);
    assert_int_equal(workload_check(&trial->workload, &trial->server), 2);
}

static void initialise(struct trial *trial)
{
    fixture_start(&trial->server, LIST(TRIAL_FLAGS));
    arm(trial);
    struct trainer *trainer = start_trainer(&trial->workload, &trial->server, 0);
    EVENTUALLY(trainer->finished || process_has_ended(&trial->server.process));
    struct trainer ended = end_trainer(trainer);
    bool acknowledged = acknowledged_if(trial, ended.initialised);
    restart(trial);
    if (acknowledged || stat_of(&trial->server, "parameters"))
        assert_int_equal(workload_check(&trial->workload, &trial->server), 0);
    check_that_training_goes_on(trial);
}

static void checkpoint(struct trial *trial)
{
    start_and_train(trial);
    bool acknowledged = post_with_fault(trial, "/checkpoint", "");
    if (trial->fault != FAULT_KILL)
        assert_int_equal(http_request(&trial->server, "GET", "/readyz", NULL, NULL).status,
                         acknowledged ? 200 : 503);
    restart(trial);
    uint64_t step = workload_check(&trial->workload, &trial->server);
    assert_true(step == 4 || (step == 2 && !acknowledged));
    check_that_training_goes_on(trial);
}

static void reset(struct trial *trial)
{
    start_and_train(trial);
    bool acknowledged = post_with_fault(trial, "/reset", "");
    bool refused = !acknowledged && trial->fault != FAULT_KILL;
    if (refused) {
        heal(trial);
        post_ok(&trial->server, "/checkpoint"); /* Though nothing has changed, the disk may hold the reset. */
        workload_train(&trial->workload, &trial->server, 5);
    }
    restart(trial);
    if (refused) {
        assert_int_equal(workload_check(&trial->workload, &trial->server), 4);
    } else if (stat_of(&trial->server, "parameters")) {
        assert_false(acknowledged);
        assert_in_range(workload_check(&trial->workload, &trial->server), 2, 4);
    } else {
        fixture_kill(&trial->server);
        assert_contains(run_pserver(0, LIST("restore", "--checkpoint=3", trial->server.data_dir)), "step 4");
    }
}

static void save(struct trial *trial)
{
    static const char body[] = "{\"path\": \"m\", \"overwrite\": true}";
    const char *path = store_path(&trial->server, "models/m/model.safetensors");
    fixture_start(&trial->server, LIST(TRIAL_FLAGS));
    workload_train(&trial->workload, &trial->server, 1);
    json_decref(http_json(&trial->server, "POST", "/save_model", body));
    size_t bytes, weight_bytes = trial->workload.elements * sizeof(float), old_bytes;
    const char *old = read_file(path, &old_bytes);
    workload_train(&trial->workload, &trial->server, 2);
    bool acknowledged = post_with_fault(trial, "/save_model", body);
    const char *now = read_file(path, &bytes);
    assert_int_equal(bytes, old_bytes);
    workload_replay(&trial->workload, 2);
    if (acknowledged || memcmp(now, old, bytes) != 0)
        assert_memory_equal(now + bytes - weight_bytes, trial->workload.planes[0], weight_bytes);

    if (trial->fault == FAULT_KILL) restart(trial);
    heal(trial);
    json_decref(http_json(&trial->server, "POST", "/save_model", body));
    const char *files;
    run_program(LIST("find", store_path(&trial->server, "models/m"), "-type", "f", "-size", "+0"), NULL,
                &files);
    assert_string_equal(files, text_of("%s\n", path));
}

static void shut_down(struct trial *trial)
{
    start_and_train(trial);
    arm(trial);
    assert_int_equal(kill(trial->server.process.pid, SIGTERM), 0);
    int code = process_wait(&trial->server.process);
    bool acknowledged = acknowledged_if(trial, code == 0);
    const char *log = process_output(&trial->server.process);
    restart(trial);
    uint64_t step = workload_check(&trial->workload, &trial->server);
    assert_true(step == 4 || (step == 2 && !acknowledged));
    /* A commit that reported failure may have landed all the same. */
    if (code == 1 && !strstr(log, "steps after 2 may be lost"))
        assert_contains(log, text_of("steps after %d may", (int)step));
}

#define FAULT_TEST(name, operation) \
    static void name(void **state)  \
    {                               \
        (void)state;                \
        for_every_call(operation);  \
    }

FAULT_TEST(a_fault_in_the_first_start_leaves_a_usable_folder, create)
FAULT_TEST(a_fault_while_resuming_loses_nothing, resume)
FAULT_TEST(a_fault_in_initialisation_leaves_the_whole_model_or_none, initialise)
FAULT_TEST(a_fault_in_a_checkpoint_leaves_it_or_the_last_one, checkpoint)
FAULT_TEST(a_fault_in_a_reset_never_loses_the_model, reset)
FAULT_TEST(a_fault_in_a_save_leaves_the_old_file_or_the_new, save)
FAULT_TEST(a_fault_in_the_shutdown_is_reported, shut_down)

static void a_full_disk_is_reported_and_checkpoints_resume_after_it(void **state)
{
    (void)state;
    struct trial trial = new_trial();
    struct fixture *server = &trial.server;
    trial.fault = FAULT_FAIL_LATER;
    start_and_train(&trial);
    arm(&trial);
    ps_client *client = fixture_connect(server, NULL);
    assert_status(ps_checkpoint(client, &err), PS_IO, "No space left");
    assert_status(workload_push(&trial.workload, client, 4, true, &err), PS_IO, "applied");
    assert_ok(workload_push(&trial.workload, client, 5, false, &err));
    assert_contains(http_request(server, "GET", "/readyz", NULL, NULL).body, "No space left");
    assert_int_equal(http_request(server, "GET", "/healthz", NULL, NULL).status, 200);
    assert_int_equal(stat_of(server, "checkpoint.steps_not_durable"), 4);

    heal(&trial);
    assert_ok(ps_checkpoint(client, &err));
    ps_close(client);
    EVENTUALLY(http_request(server, "GET", "/readyz", NULL, NULL).status == 200);
    assert_contains(process_output(&server->process), "checkpoints work again");
    restart(&trial);
    assert_int_equal(workload_check(&trial.workload, server), 6);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(random_kills_never_tear_or_empty_the_store),
        TEST(kills_between_the_transactions_of_a_checkpoint_leave_the_last_one),
        TEST(a_fault_in_the_first_start_leaves_a_usable_folder),
        TEST(a_fault_while_resuming_loses_nothing),
        TEST(a_fault_in_initialisation_leaves_the_whole_model_or_none),
        TEST(a_fault_in_a_checkpoint_leaves_it_or_the_last_one),
        TEST(a_fault_in_a_reset_never_loses_the_model),
        TEST(a_fault_in_a_save_leaves_the_old_file_or_the_new),
        TEST(a_fault_in_the_shutdown_is_reported),
        TEST(a_full_disk_is_reported_and_checkpoints_resume_after_it),
    };
    return cmocka_run_group_tests_name("crashes", tests, NULL, NULL);
}
