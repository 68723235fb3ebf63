/* Pushes and pulls against a healthy server: their checks, and their use from threads and children. */
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"
#include "common/error.h"
#include "tests/support/crew.h"
#include "tests/support/tally.h"

enum { LARGE = (1 << 20) + 1 };

static void refuse_each_wrong_tensor(struct tally *tally, ps_client *client, size_t at)
{
    const ps_gradient good = tally->gradients[at];
    const char *neighbour = tally->gradients[(at + 1) % tally->count].name;
    const struct {
        ps_gradient gradient;
        ps_status status;
        const char *text;
    } cases[] = {
        {{"P0", good.values, good.count, PS_FLOAT32}, PS_NOT_FOUND, "'P0': no such parameter"},
        {{"", good.values, good.count, PS_FLOAT32}, PS_NOT_FOUND, "'': no such parameter"},
        {{good.name, good.values, good.count - 1, PS_FLOAT32},
         PS_MISMATCH,
         text_of("'%s': got %zu values, expected %zu", good.name, good.count - 1, good.count)},
        {{good.name, good.values, good.count, PS_INT32}, PS_MISMATCH, "got int32, expected float32"},
        {tally->gradients[(at + 1) % tally->count], PS_INVALID,
         text_of("'%s': it is named twice", neighbour)},
    };
    const ps_tensor good_tensor = tally->tensors[at];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ps_gradient bad = tally->gradients[at] = cases[i].gradient;
        assert_status(tally_push(tally, client, &err), cases[i].status, cases[i].text);
        tally->gradients[at] = good;
        tally->tensors[at] = (ps_tensor){bad.name, tally->values, bad.count, bad.dtype};
        assert_status(tally_push_pull(tally, client, &err), cases[i].status, cases[i].text);
        tally->tensors[at] = good_tensor;
    }
}

static void a_wrong_name_size_or_type_anywhere_changes_nothing(void **state)
{
    (void)state;
    struct tally models[] = {*TALLY(3, 17, 5), *TALLY(3, LARGE, 5)};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct fixture server = {0};
        ps_client *client = tally_serve(&models[i], &server, NULL);
        for (size_t at = 0; at < models[i].count; at++) refuse_each_wrong_tensor(&models[i], client, at);
        assert_int_equal(tally_read(&models[i], client), 0);
        assert_int_equal(stat_of(&server, "refused_pushes"), 30);
        tally_train(&models[i], client, 1);
        assert_int_equal(tally_read(&models[i], client), 1);
        ps_close(client);
    }
}

static void refuse_each_bad_value(struct tally *tally, ps_client *client, size_t tensor, size_t element)
{
    const struct {
        float value;
        const char *text;
    } cases[] = {
        {NAN, "NaN"}, {-NAN, "NaN"}, {INFINITY, "infinite"}, {-INFINITY, "infinite"}, {-2e19f, "-2e+19"}};
    float *place = (float *)tally->gradients[tensor].values + element;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        *place = cases[i].value;
        assert_status(tally_push(tally, client, &err), PS_BAD_VALUE,
                      text_of("'p%zu': element %zu is %s", tensor, element, cases[i].text));
    }
    *place = -1;
}

static void a_value_that_is_not_finite_or_would_overflow_anywhere_changes_nothing(void **state)
{
    (void)state;
    struct tally models[] = {*TALLY(1, 67, 5), *TALLY(1, 300001, 5)};
    ps_optimizer adam = ps_adam(0.1);
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct fixture server = {0};
        struct tally *tally = &models[i];
        for (size_t at = 0; at < tally->count; at++) tally->parameters[at].optimizer = &adam;
        ps_client *client = tally_serve(tally, &server, NULL);
        size_t size = tally->gradients[1].count;
        const size_t places[][2] = {{0, 0},        {1, 0}, {1, 65533 % size}, {1, 65534 % size},
                                    {1, size - 1}, {2, 4}};
        for (size_t at = 0; at < COUNT_OF(places); at++)
            refuse_each_bad_value(tally, client, places[at][0], places[at][1]);
        ps_push_options scaled = PS_PUSH_OPTIONS_INIT;
        scaled.scale = 1e20;
        assert_status(ps_push(client, tally->gradients, tally->count, &scaled, &err), PS_BAD_VALUE,
                      "overflows");
        assert_int_equal(tally_read(tally, client), 0);
        assert_int_equal(ps_step(client), 0);
        /* Adam's first step is its rate, if its moments are still zero. */
        assert_ok(tally_push_pull(tally, client, &err));
        assert_true(fabsf(tally->values[0] - 0.1f) < 1e-6f);
        ps_close(client);
    }
}

static void null_arguments_are_errors(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(2);
    ps_client *client = tally_serve(tally, &server, NULL), *other = client;
    ps_request *request = (ps_request *)client;
    size_t bytes;
    assert_status(ps_connect(NULL, NULL, &other, &err), PS_INVALID, "`address` is NULL");
    assert_null(other);
    assert_status(ps_connect(server.address, NULL, NULL, &err), PS_INVALID, "`out` is NULL");
    assert_status(tally_init(tally, NULL, NULL, &err), PS_INVALID, "client is NULL");
    assert_status(tally_push(tally, NULL, &err), PS_INVALID, "client is NULL");
    assert_status(tally_pull(tally, NULL, &err), PS_INVALID, "client is NULL");
    assert_status(ps_checkpoint(NULL, &err), PS_INVALID, "client is NULL");
    assert_status(ps_save_model(NULL, scratch_path("saved"), &err), PS_INVALID, "client is NULL");
    assert_status(ps_read_blob(NULL, NULL, 0, &bytes, &err), PS_INVALID, "client is NULL");
    assert_status(tally_start_push_pull(tally, NULL, &request, &err), PS_INVALID, "client is NULL");
    assert_null(request);
    assert_status(tally_start_push_pull(tally, client, NULL, &err), PS_INVALID, "`out` is NULL");
    assert_status(ps_wait(NULL, &err), PS_INVALID, "request is NULL");
    assert_status(ps_push(client, NULL, 1, NULL, &err), PS_INVALID, "array is NULL");
    assert_status(ps_pull(client, NULL, 1, &err), PS_INVALID, "array is NULL");
    assert_status(ps_pull(client, &(ps_tensor){NULL, tally->values, 2, PS_FLOAT32}, 1, &err), PS_INVALID,
                  "name of tensor 0");
    assert_status(ps_pull(client, &(ps_tensor){"p0", NULL, 2, PS_FLOAT32}, 1, &err), PS_INVALID,
                  "'p0' are NULL");
    assert_status(ps_read_blob(client, NULL, 1, &bytes, &err), PS_INVALID, "`blob` is NULL");
    assert_status(ps_read_blob(client, NULL, 0, NULL, &err), PS_INVALID, "`bytes` is NULL");
    assert_status(ps_save_model(client, NULL, &err), PS_INVALID, "folder is NULL");
    assert_int_equal(ps_pull(client, &(ps_tensor){"absent", NULL, 0, PS_FLOAT32}, 1, NULL), PS_NOT_FOUND);
    assert_true(ps_step(NULL) == 0 && ps_lost_pushes(NULL) == 0 && ps_test(NULL));
    ps_close(NULL);
    assert_ok(ps_push(client, NULL, 0, NULL, &err));
    assert_int_equal(tally_read(tally, client), 0);
    assert_int_equal(ps_step(client), 0);
    ps_close(client);
}

static void a_push_carries_its_scale_samples_and_blob(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(9);
    ps_options as_seven = PS_OPTIONS_INIT;
    as_seven.trainer_id = 7;
    ps_client *client = tally_serve(tally, &server, &as_seven), *other = fixture_connect(&server, NULL);
    const ps_push_options good = {sizeof good, false, 3, 64, "cursor", 6};
    const ps_push_options bad[] = {{.size = 0},
                                   {sizeof good, .scale = -1},
                                   {sizeof good, .scale = 0},
                                   {sizeof good, .scale = NAN},
                                   {sizeof good, .scale = 1e39},
                                   {sizeof good, .scale = 1, .blob_bytes = 1}};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_status(ps_push(client, tally->gradients, 1, &bad[i], &err), PS_INVALID, "expected");
    assert_ok(ps_push(client, tally->gradients, 1, &good, &err));
    tally_train(tally, client, 1);
    assert_int_equal(tally_read(tally, client), 4);
    assert_int_equal(stat_of(&server, "samples"), 64);
    char blob[7] = "";
    size_t bytes;
    assert_status(ps_read_blob(client, blob, 5, &bytes, &err), PS_MISMATCH, "has 6 bytes");
    assert_ok(ps_read_blob(client, blob, 6, &bytes, &err));
    assert_string_equal(blob, "cursor");
    assert_ok(ps_read_blob(other, blob, 6, &bytes, &err));
    assert_int_equal(bytes, 0);
    ps_close(client);
    ps_close(other);
}

enum { WORKERS = 4 };

struct contest {
    struct tally *tallies;
    ps_client *clients[WORKERS];
    size_t rounds;
};

static ps_status push_and_inspect(void *context, size_t worker, ps_error *err)
{
    struct contest *contest = context;
    struct tally *tally = &contest->tallies[worker];
    ps_client *client = contest->clients[worker];
    int64_t last = 0;
    for (size_t round = 0; round < contest->rounds; round++) {
        ps_status status = (worker % 2 ? tally_push_pull : tally_push)(tally, client, err);
        if (!status && worker % 2 == 0) status = tally_pull(tally, client, err);
        if (status) return status;
        int64_t step = tally_step(tally);
        if (step <= last)
            return ps_fail(err, PS_DAMAGED, "pulled step %lld after %lld", (long long)step, (long long)last);
        last = step;
    }
    return PS_OK;
}

static void run_contest(struct tally *tally, size_t rounds, bool shared)
{
    struct fixture server = {0};
    fixture_start(&server, LIST("--checkpoint_interval=0.05"));
    struct contest contest = {tally_copies(tally, WORKERS), .rounds = rounds};
    for (size_t i = 0; i < WORKERS; i++)
        contest.clients[i] = shared && i ? contest.clients[0] : tally_join(tally, server.address, NULL);
    crew_finish(crew_start(WORKERS, push_and_inspect, &contest));
    assert_int_equal(tally_read(tally, contest.clients[0]), WORKERS * rounds);
    for (size_t i = 0; i < (shared ? 1 : WORKERS); i++) ps_close(contest.clients[i]);
    fixture_stop(&server);
}

static void pulls_are_never_torn_while_several_trainers_push(void **state)
{
    (void)state;
    run_contest(TALLY(7, 1000, 1, 5000), 300, false);
    run_contest(TALLY(7, LARGE, 70001, 3), 10, false);
}

static void threads_may_share_a_client(void **state)
{
    (void)state;
    run_contest(TALLY(7, 100), 500, true);
    run_contest(TALLY(7, 200001), 15, true);
}

static void lengths_around_every_boundary_arrive_whole(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally =
        TALLY(1, 2, 3, 15, 17, 4095, 4096, 4097, 16383, 16384, 16385, 65535, 65536, 65537, 262145);
    ps_client *client = tally_serve(tally, &server, NULL);
    for (size_t i = tally->count; i--;)
        assert_ok(ps_push_pull(client, &tally->gradients[i], 1, &tally->tensors[i], 1, NULL, &err));
    assert_int_equal(tally_step(tally), 1);
    tally_in_place(tally);
    assert_ok(tally_push_pull(tally, client, &err));
    assert_int_equal(tally_step(tally), 2);
    ps_close(client);
}

static void twenty_thousand_small_tensors_go_in_one_call(void **state)
{
    (void)state;
    static size_t sizes[20000];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) sizes[i] = 1 + i % 7;
    struct fixture server = {0};
    struct tally *tally = tally_new(sizes, COUNT_OF(sizes));
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 2);
    assert_ok(tally_push_pull(tally, client, &err));
    assert_int_equal(tally_step(tally), 3);
    ps_close(client);
}

struct family {
    struct fixture server;
    struct tally *tally;
    ps_client *client;
    ps_request *request;
};

static ps_status push_as_child(void *context, size_t member, ps_error *err)
{
    (void)member;
    struct family *family = context;
    if (family->request &&
        (ps_wait(family->request, err) != PS_INVALID || !strstr(err->text, "belongs to the parent")))
        return ps_fail(err, PS_DAMAGED, "the parent's request was not refused");
    if (family->request) kill(family->server.process.pid, SIGCONT);
    ps_status status = PS_OK;
    for (int i = 0; i < 5 && !status; i++) status = tally_push(family->tally, family->client, err);
    ps_close(family->client);
    return status;
}

static void a_forked_child_has_a_connection_and_an_identity_of_its_own(void **state)
{
    (void)state;
    struct family family = {.tally = TALLY(3, 100001)};
    family.client = tally_serve(family.tally, &family.server, NULL);
    tally_train(family.tally, family.client, 1);
    crew_fork(push_as_child, &family);
    crew_fork(push_as_child, &family);
    tally_train(family.tally, family.client, 5);
    assert_int_equal(tally_read(family.tally, family.client), 16);

    crew_freeze(&family.server.process);
    assert_ok(tally_start_push_pull(family.tally, family.client, &family.request, &err));
    crew_fork(push_as_child, &family);
    assert_ok(ps_wait(family.request, &err));
    assert_in_range(tally_step(family.tally), 17, 22);
    assert_int_equal(tally_read(family.tally, family.client), 22);
    ps_close(family.client);
}

static void addresses_are_taken_as_people_write_them(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_client *client;
    const char *const hosts[] = {"localhost", "LOCALHOST", " 127.0.0.1", "[127.0.0.1]"};
    for (size_t i = 0; i < COUNT_OF(hosts); i++) {
        assert_ok(ps_connect(text_of("%s:%u\r\n", hosts[i], server.port), NULL, &client, &err));
        ps_close(client);
    }
    const char *const bad[] = {"",
                               " ",
                               ":1",
                               "localhost:",
                               "localhost:0",
                               "localhost:65536",
                               "localhost:-1",
                               "localhost:http",
                               "localhost:1x",
                               "::1",
                               "[::1",
                               "[::1]1",
                               "[]:1",
                               "http://localhost:1",
                               "local host:1",
                               text_of("%0300d:1", 0)};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_status(ps_connect(bad[i], NULL, &client, &err), PS_INVALID, "expected HOST:PORT");
    assert_status(ps_connect("localhost:1,localhost:2", NULL, &client, &err), PS_INVALID, "a single server");
    assert_status(ps_connect(server.address, &(ps_options){0}, &client, &err), PS_INVALID, "PS_OPTIONS_INIT");
    assert_status(
        ps_connect(server.address, &(ps_options){sizeof(ps_options), .trainer_id = 65536}, &client, &err),
        PS_INVALID, "trainer_id is 65536");
}

static void an_ipv6_address_goes_in_brackets(void **state)
{
    (void)state;
    if (access("/proc/net/if_inet6", R_OK) != 0 || !strstr(read_file("/proc/net/if_inet6", NULL), " lo\n")) {
        print_message("skipped: this machine has no IPv6 loopback\n");
        skip();
    }
    struct fixture server = {0};
    struct tally *tally = TALLY(3);
    fixture_start(&server, LIST("--host=::1"));
    ps_client *client = tally_join(tally, text_of("[::1]:%u", server.port), NULL);
    assert_int_equal(tally_read(tally, client), 0);
    ps_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_wrong_name_size_or_type_anywhere_changes_nothing),
        TEST(a_value_that_is_not_finite_or_would_overflow_anywhere_changes_nothing),
        TEST(null_arguments_are_errors),
        TEST(a_push_carries_its_scale_samples_and_blob),
        TEST(pulls_are_never_torn_while_several_trainers_push),
        TEST(threads_may_share_a_client),
        TEST(lengths_around_every_boundary_arrive_whole),
        TEST(twenty_thousand_small_tensors_go_in_one_call),
        TEST(a_forked_child_has_a_connection_and_an_identity_of_its_own),
        TEST(addresses_are_taken_as_people_write_them),
        TEST(an_ipv6_address_goes_in_brackets),
    };
    return cmocka_run_group_tests_name("client", tests, NULL, NULL);
}
