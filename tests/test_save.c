/* Saving the model, on the server's side and on the caller's. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base.h"
#include "libpaddle_pserver_cclient.h"
#include "tests/support/crew.h"
#include "tests/support/model_file.h"

#define REPLACE "{\"path\": \"saved\", \"overwrite\": true}"

static const char *server_folder(const struct fixture *server)
{
    return text_of("%s/models/saved", server->data_dir);
}

static void start_curl(struct process *curl, const struct fixture *server, const char *body)
{
    process_start(curl,
                  LIST("curl", "--disable", "--silent", "--show-error", "--fail", "--noproxy", "*", "--data",
                       body, text_of("http://127.0.0.1:%u/save_model", server->http_port)),
                  NULL);
}

static void assert_same_file(const char *folder, const char *other_folder)
{
    size_t bytes, other_bytes;
    const char *file = read_file(text_of("%s/model.safetensors", folder), &bytes);
    const char *other = read_file(text_of("%s/model.safetensors", other_folder), &other_bytes);
    assert_true(bytes == other_bytes && memcmp(file, other, bytes) == 0);
}

static void save_in_all_three_ways(struct tally *tally)
{
    struct fixture server = {0};
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 2);
    struct process curl;
    start_curl(&curl, &server, "{\"path\": \"saved\"}");
    assert_int_equal(process_wait(&curl), 0);
    assert_int_equal(model_file_step(server_folder(&server), tally), 2);

    const char *path;
    json_int_t step, tensors, bytes;
    struct stat file;
    json_t *answer = json_loads(process_output(&curl), 0, NULL);
    assert_int_equal(json_unpack(answer, "{s:s, s:I, s:I, s:I}", "path", &path, "step", &step, "tensors",
                                 &tensors, "bytes", &bytes),
                     0);
    assert_true(stat(path, &file) == 0 && file.st_size == bytes && step == 2 &&
                (size_t)tensors == tally->count);
    json_decref(answer);

    assert_ok(ps_save_model(client, scratch_path("new/nested/"), &err));
    assert_same_file(server_folder(&server), scratch_path("new/nested"));
    paddle_pserver_client paddle = paddle_new_pserver_client(server.address, 0);
    assert_int_equal(paddle_save_model(paddle, scratch_path("paddle")), PSERVER_OK);
    assert_same_file(server_folder(&server), scratch_path("paddle"));
    paddle_pserver_client_release(paddle);
    ps_close(client);
}

static void curl_and_both_libraries_write_the_same_valid_file(void **state)
{
    (void)state;
    struct tally *tally = TALLY(6, 1, 0, 262137, 3, 700001, 0);
    tally->parameters[0].shape = tally->parameters[1].shape = (const uint64_t[]){3, 1, 2};
    tally->parameters[0].rank = 3;
    tally->parameters[2].shape = (const uint64_t[]){0, 5};
    tally->parameters[2].rank = 2;
    tally->parameters[4].name = tally->gradients[4].name = "\"слой\"\\層/🙂";
    save_in_all_three_ways(tally);
    save_in_all_three_ways(TALLY(262144, 0));
    static size_t sizes[5000];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) sizes[i] = 1 + i % 150;
    save_in_all_three_ways(tally_new(sizes, COUNT_OF(sizes)));
}

static void a_save_replaces_only_its_own_file_and_over_http_only_when_asked(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_client *client = tally_serve(tally, &server, NULL);
    const char *folder = server_folder(&server), *config = text_of("%s/config.json", folder);
    assert_ok(ps_save_model(client, folder, &err));
    write_file(config, "{}", 2);
    write_file(text_of("%s/model.safetensors.partial", folder), "mine", 4);
    tally_train(tally, client, 1);
    struct http_answer refusal = http_request(&server, "POST", "/save_model", NULL, "{\"path\": \"saved\"}");
    assert_int_equal(refusal.status, 409);
    assert_contains(refusal.body, "overwrite");
    assert_int_equal(model_file_step(folder, tally), 0);
    json_decref(http_json(&server, "POST", "/save_model", REPLACE));
    assert_int_equal(model_file_step(folder, tally), 1);
    tally_train(tally, client, 1);
    assert_ok(ps_save_model(client, folder, &err));
    assert_int_equal(model_file_step(folder, tally), 2);
    assert_string_equal(model_folder_listing(folder),
                        "config.json model.safetensors model.safetensors.partial");

    assert_status(ps_save_model(client, config, &err), PS_IO, "Not a directory");
    assert_status(ps_save_model(client, "", &err), PS_INVALID, "empty");
    assert_string_equal(read_file(config, NULL), "{}");
    ps_close(client);
}

struct load {
    struct tally *tally;
    ps_client *client;
    atomic_bool done;
};

static ps_status keep_pushing(void *context, size_t member, ps_error *err)
{
    (void)member;
    struct load *load = context;
    ps_status status = PS_OK;
    while (!status && !load->done) status = tally_push(load->tally, load->client, err);
    return status;
}

static void a_save_under_load_holds_one_step(void **state)
{
    (void)state;
    struct fixture server = {0};
    static struct load load;
    load.tally = TALLY(5, 600001, 70001, 3);
    load.client = tally_serve(load.tally, &server, NULL);
    ps_client *saver = fixture_connect(&server, NULL);
    struct crew *crew = crew_start(2, keep_pushing, &load);
    enum { SAVES = 8 };
    for (uint64_t i = 0, step = 0; i < SAVES; i++, step = ps_step(load.client)) {
        EVENTUALLY(ps_step(load.client) > step);
        if (i % 2)
            assert_ok(ps_save_model(saver, text_of("%s/models/%d", server.data_dir, (int)i), &err));
        else
            json_decref(http_json(&server, "POST", "/save_model", text_of("{\"path\": \"%d\"}", (int)i)));
    }
    load.done = true;
    crew_finish(crew);
    for (int i = 0; i < SAVES; i++)
        assert_true(model_file_step(text_of("%s/models/%d", server.data_dir, i), load.tally) > i);
    ps_close(saver);
    ps_close(load.client);
}

static void training_and_the_other_routes_go_on_during_a_long_save(void **state)
{
    (void)state;
    const char *fifo = scratch_path("gate");
    struct fixture server = {
        .environment = LIST(text_of("LD_PRELOAD=%s", built("tests/preload/hold_save.so")),
                            text_of("HOLD_SAVE_FIFO=%s", fifo), "ASAN_OPTIONS=verify_asan_link_order=0")};
    struct tally *tally = TALLY(5, 600001);
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 1);
    struct process curl;
    assert_int_equal(mkfifo(fifo, 0600), 0);
    start_curl(&curl, &server, REPLACE);
    int gate;
    EVENTUALLY((gate = open(fifo, O_WRONLY | O_NONBLOCK | O_CLOEXEC)) >= 0);
    assert_int_equal(unlink(fifo), 0);

    tally_train(tally, client, 3);
    assert_int_equal(tally_read(tally, client), 4);
    assert_int_equal(stat_of(&server, "step"), 4);
    assert_true(stat_of(&server, "memory.pinned_bytes") > 0);
    const char *const routes[][2] = {{"GET", "/healthz"},
                                     {"GET", "/readyz"},
                                     {"GET", "/layer_stats"},
                                     {"POST", "/checkpoint"},
                                     {"POST", "/reset"}};
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        json_decref(http_json(&server, routes[i][0], routes[i][1], NULL));
    assert_false(process_has_ended(&curl));
    assert_int_equal(access(text_of("%s/model.safetensors", server_folder(&server)), F_OK), -1);

    close(gate);
    assert_int_equal(process_wait(&curl), 0);
    assert_int_equal(model_file_step(server_folder(&server), tally), 1);
    assert_int_equal(stat_of(&server, "memory.pinned_bytes"), 0);
    ps_close(client);
    fixture_stop(&server);
}

/* Returns the earlier limit. */
static rlim_t limit_file_size(pid_t process, rlim_t bytes)
{
    struct rlimit limit;
    assert_int_equal(prlimit(process, RLIMIT_FSIZE, NULL, &limit), 0);
    assert_int_equal(prlimit(process, RLIMIT_FSIZE, &(struct rlimit){bytes, limit.rlim_max}, NULL), 0);
    return limit.rlim_cur;
}

static void a_failed_save_raises_no_signal_and_leaves_the_earlier_file_alone(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(5, 600001);
    ps_client *client = tally_serve(tally, &server, NULL);
    const char *folder = server_folder(&server);
    json_decref(http_json(&server, "POST", "/save_model", REPLACE));
    assert_true(signal(SIGXFSZ, SIG_DFL) != SIG_ERR);
    const rlim_t limits[] = {20, 1 << 20, 4 * tally->total};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        tally_train(tally, client, 1);
        rlim_t earlier = limit_file_size(server.process.pid, limits[i]);
        struct http_answer answer = http_request(&server, "POST", "/save_model", NULL, REPLACE);
        limit_file_size(server.process.pid, earlier);
        assert_int_equal(answer.status, 500);
        assert_contains(answer.body, "File too large");

        ps_error failure;
        earlier = limit_file_size(0, limits[i]);
        ps_status status = ps_save_model(client, folder, &failure);
        limit_file_size(0, earlier);
        assert_int_equal(status, PS_IO);
        assert_contains(failure.text, "File too large");
        assert_int_equal(model_file_step(folder, tally), 0);
        assert_string_equal(model_folder_listing(folder), "model.safetensors");
    }
    assert_ok(ps_save_model(client, folder, &err));
    assert_int_equal(model_file_step(folder, tally), COUNT_OF(limits));
    ps_close(client);
    fixture_stop(&server);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(curl_and_both_libraries_write_the_same_valid_file),
        TEST(a_save_replaces_only_its_own_file_and_over_http_only_when_asked),
        TEST(a_save_under_load_holds_one_step),
        TEST(training_and_the_other_routes_go_on_during_a_long_save),
        TEST(a_failed_save_raises_no_signal_and_leaves_the_earlier_file_alone),
    };
    return cmocka_run_group_tests_name("saves", tests, NULL, NULL);
}
