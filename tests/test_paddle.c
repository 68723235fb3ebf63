/* PaddlePaddle's client ABI. */
#include <fcntl.h>
#include <math.h>
#include <unistd.h>

#include "common/base.h"
#include "common/error.h"
#include "libpaddle_pserver_cclient.h"
#include "tests/support/crew.h"
#include "tests/support/model_file.h"

#define FLOAT32 PADDLE_ELEMENT_TYPE_FLOAT32
#define FLOATS(name, ...)                                                        \
    (&(paddle_parameter){name, FLOAT32, (unsigned char *)(float[]){__VA_ARGS__}, \
                         sizeof((float[]){__VA_ARGS__})})

static int real_stderr;

static void capture_stderr(void)
{
    int file = open(scratch_path("stderr"), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    real_stderr = dup(STDERR_FILENO);
    assert_int_equal(dup2(file, STDERR_FILENO), STDERR_FILENO);
    close(file);
}

static const char *captured_stderr(void)
{
    dup2(real_stderr, STDERR_FILENO);
    close(real_stderr);
    return read_file(scratch_path("stderr"), NULL);
}

static bool failed_saying(int result, const char *part)
{
    const char *printed = captured_stderr();
    assert_int_equal(result, PSERVER_ERROR);
    if (*printed) assert_contains(printed, part);
    return *printed;
}

/* Only so many lines are printed a second, so the call is repeated until it has its say. */
#define assert_refused(call, part) EVENTUALLY((capture_stderr(), failed_saying(call, part)))

/* The loop of Paddle's own test program. Returns how many times it began. */
static int initialise(paddle_pserver_client client, const paddle_parameter *first, const char *config)
{
    int rounds = 0;
    while (rounds < 100 && paddle_begin_init_params(client)) {
        rounds++;
        if (paddle_init_param(client, *first, config, config ? (int)strlen(config) : 0)) continue;
        if (paddle_init_param(client, *FLOATS("b", 3), NULL, 0)) continue;
        if (paddle_finish_init_params(client) == PSERVER_OK) break;
    }
    return rounds;
}

static paddle_pserver_client join(const struct fixture *server)
{
    paddle_pserver_client client = paddle_new_pserver_client(server->address, 1);
    assert_int_equal(initialise(client, FLOATS("a", 1, 2), NULL), 1);
    return client;
}

static int send_one(paddle_pserver_client client, paddle_gradient *gradient)
{
    return paddle_send_grads(client, (paddle_gradient *[]){FLOATS("b", 200), gradient}, 2);
}

/* Each step takes 1 from b. */
static int step(paddle_pserver_client client)
{
    return send_one(client, FLOATS("a", 100, -200));
}

static float value_of_b(paddle_pserver_client client)
{
    paddle_parameter *b = FLOATS("b", NAN);
    assert_int_equal(paddle_get_params(client, &b, 1), PSERVER_OK);
    return *(float *)b->content;
}

static void types_and_constants_have_paddles_layout(void **state)
{
    (void)state;
    const int types[] = {PADDLE_ELEMENT_TYPE_INT32,   PADDLE_ELEMENT_TYPE_UINT32,
                         PADDLE_ELEMENT_TYPE_INT64,   PADDLE_ELEMENT_TYPE_UINT64,
                         PADDLE_ELEMENT_TYPE_FLOAT32, PADDLE_ELEMENT_TYPE_FLOAT64};
    for (size_t i = 0; i < COUNT_OF(types); i++) assert_int_equal(types[i], i);
    assert_int_equal(PSERVER_OK, 0);
    assert_int_equal(PSERVER_ERROR, -1);
    assert_int_equal(sizeof(paddle_element_type), 4);
    assert_int_equal(sizeof(paddle_parameter), 32);
    assert_int_equal(offsetof(paddle_parameter, name), 0);
    assert_int_equal(offsetof(paddle_parameter, element_type), 8);
    assert_int_equal(offsetof(paddle_parameter, content), 16);
    assert_int_equal(offsetof(paddle_parameter, content_len), 24);
    assert_true(__builtin_types_compatible_p(paddle_parameter, paddle_gradient));
    assert_true(__builtin_types_compatible_p(paddle_pserver_client, int));
}

/* This must be the first test that makes a handle. */
static void handles_count_from_zero_and_echo_selected_without_a_server(void **state)
{
    (void)state;
    const char *address = text_of("127.0.0.1:%u", free_port());
    const int selected[] = {1, 0, -7};
    for (int i = 0; i < 3; i++) {
        assert_int_equal(paddle_new_pserver_client(address, selected[i]), i);
        for (int call = 0; call < 2; call++) assert_int_equal(paddle_begin_init_params(i), selected[i] != 0);
        paddle_pserver_client_release(i);
    }
}

static void gradients_are_applied_by_sgd_at_paddles_rate(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    paddle_pserver_client client = join(&server);
    assert_int_equal(step(client), PSERVER_OK);
    paddle_parameter *both[] = {FLOATS("b", 0), FLOATS("a", 0, 0)};
    both[0]->element_type = (paddle_element_type)77;
    both[1]->element_type = PADDLE_ELEMENT_TYPE_INT64;
    assert_int_equal(paddle_get_params(client, both, 2), PSERVER_OK);
    assert_memory_equal(both[0]->content, (float[]){2}, 4);
    assert_memory_equal(both[1]->content, ((float[]){0.5f, 3}), 8);
    assert_true(both[0]->element_type == FLOAT32 && both[1]->element_type == FLOAT32 &&
                both[1]->content_len == 8);
    assert_int_equal(paddle_send_grads(client, NULL, 0), PSERVER_OK);
    assert_int_equal(paddle_get_params(client, NULL, 0), PSERVER_OK);
    assert_int_equal(stat_of(&server, "step"), 1);
    paddle_pserver_client_release(client);
}

static void any_client_may_declare_the_last_of_a_name_wins_and_stored_values_stay(void **state)
{
    (void)state;
    enum { MANY = 40 };
    struct fixture server = {0};
    fixture_start(&server, NULL);
    paddle_pserver_client client = paddle_new_pserver_client(server.address, 0);
    paddle_parameter many[MANY], *pointers[MANY];
    float values[MANY];
    assert_int_equal(paddle_init_param(client, *FLOATS("b", 9, 9, 9), NULL, 0), PSERVER_OK);
    assert_int_equal(paddle_init_param(client, (paddle_parameter){"empty", FLOAT32, NULL, 0}, "", 0),
                     PSERVER_OK);
    for (int i = 0; i < MANY; i++) {
        values[i] = (float)i + 5;
        many[i] =
            (paddle_parameter){(char *)(i ? text_of("%d", i) : "b"), FLOAT32, (unsigned char *)&values[i], 4};
        pointers[i] = &many[i];
        assert_int_equal(paddle_init_param(client, many[i], NULL, 0), PSERVER_OK);
        values[i] = NAN;
    }
    assert_int_equal(paddle_finish_init_params(client), PSERVER_OK);
    assert_int_equal(paddle_init_param(client, *FLOATS("b", 1000), NULL, 0), PSERVER_OK);
    for (int i = 0; i < 2; i++) assert_int_equal(paddle_finish_init_params(client), PSERVER_OK);
    assert_int_equal(paddle_get_params(client, pointers, MANY), PSERVER_OK);
    for (int i = 0; i < MANY; i++) assert_true(values[i] == (float)i + 5);
    assert_int_equal(paddle_send_grads(client, pointers, MANY), PSERVER_OK);
    paddle_pserver_client_release(client);
}

struct follower {
    paddle_pserver_client clients[2];
    paddle_parameter *b;
    const char *folder;
};

static ps_status get_or_save(void *context, size_t member, ps_error *err)
{
    struct follower *follower = context;
    paddle_pserver_client client = follower->clients[member];
    int result =
        member ? paddle_save_model(client, follower->folder) : paddle_get_params(client, &follower->b, 1);
    return result ? ps_fail(err, PS_DAMAGED, "the call failed") : PS_OK;
}

static void before_init_a_send_fails_and_a_get_or_save_waits(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    struct follower follower = {
        {paddle_new_pserver_client(server.address, 0), paddle_new_pserver_client(server.address, 0)},
        FLOATS("b", 0),
        scratch_path("saved")};
    struct crew *crew = crew_start(2, get_or_save, &follower);
    EVENTUALLY(stat_of(&server, "connections") == 2);
    paddle_pserver_client leader = paddle_new_pserver_client(server.address, 1);
    assert_refused(step(leader), "no model");
    assert_int_equal(initialise(leader, FLOATS("a", 1, 2), NULL), 1);
    crew_finish(crew);
    assert_true(*(float *)follower.b->content == 3);
    float saved[3];
    model_file_read(follower.folder, (ps_parameter[]){{"a", .count = 2}, {"b", .count = 1}}, 2, saved);
    assert_memory_equal(saved, ((float[]){1, 2, 3}), sizeof saved);
    for (int i = 0; i < 2; i++) paddle_pserver_client_release(follower.clients[i]);
    paddle_pserver_client_release(leader);
}

static void a_bad_call_says_why_applies_nothing_and_spares_the_handle(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    paddle_pserver_client client = join(&server);
    unsigned char *bytes = scratch_memory(16);
    struct {
        paddle_parameter *parameter;
        const char *reason;
    } cases[] = {
        {FLOATS("absent", 1), "no such parameter"},
        {FLOATS("a", 1), "got 1 values, expected 2"},
        {FLOATS(NULL, 1), "name is NULL"},
        {NULL, "is NULL"},
        {&(paddle_parameter){"a", FLOAT32, NULL, 8}, "content of 'a' is NULL"},
        {&(paddle_parameter){"a", FLOAT32, bytes, 9}, "content_len 9"},
        {&(paddle_parameter){"a", FLOAT32, bytes, -8}, "content_len -8"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(send_one(client, cases[i].parameter), cases[i].reason);
        assert_refused(paddle_get_params(client, &cases[i].parameter, 1), cases[i].reason);
    }
    assert_refused(send_one(client, &(paddle_gradient){"a", PADDLE_ELEMENT_TYPE_INT32, bytes, 8}),
                   "got int32");
    assert_refused(send_one(client, &(paddle_gradient){"a", (paddle_element_type)6, bytes, 8}),
                   "element_type 6");
    assert_refused(send_one(client, FLOATS("a", 0, NAN)), "NaN");
    assert_refused(paddle_send_grads(client, NULL, 1), "NULL array");
    assert_refused(paddle_get_params(client, &cases->parameter, -1), "-1 entries");
    assert_refused(paddle_save_model(client, NULL), "folder is NULL");
    assert_int_equal(step(client), PSERVER_OK);
    assert_true(value_of_b(client) == 2);
    paddle_pserver_client_release(client);
}

static void assert_loop_ends(const char *address, const paddle_parameter *first, const char *config,
                             const char *reason)
{
    paddle_pserver_client client = paddle_new_pserver_client(address, 1);
    paddle_parameter *b = FLOATS("b", 0);
    capture_stderr();
    int rounds = initialise(client, first, config);
    const int later[] = {step(client), paddle_get_params(client, &b, 1),
                         paddle_save_model(client, scratch_path("saved")),
                         paddle_init_param(client, *b, NULL, 0), paddle_finish_init_params(client)};
    const char *printed = captured_stderr();
    assert_int_equal(rounds, 1);
    for (size_t i = 0; i < COUNT_OF(later); i++) assert_int_equal(later[i], PSERVER_ERROR);
    assert_contains(printed, reason);
    assert_string_equal(strchr(printed, '\n'), "\n");
    paddle_pserver_client_release(client);
}

static void the_retry_loop_ends_after_a_lasting_error_and_prints_it_once(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    assert_loop_ends(server.address, FLOATS("a", 1, 2), "config", "cannot honour");
    assert_loop_ends(server.address, FLOATS("a", 1, NAN), NULL, "NaN");
    assert_int_equal(stat_of(&server, "parameters"), 0);
    paddle_pserver_client_release(join(&server));
    assert_loop_ends(server.address, FLOATS("a", 1, 2, 3), NULL, "is stored with 2 values");
    assert_loop_ends(NULL, FLOATS("a", 1, 2), NULL, "expected HOST:PORT");
    setenv("PSERVER_TOKEN", "unexpected", 1);
    assert_loop_ends(server.address, FLOATS("a", 1, 2), NULL, "token");
}

static void it_also_ends_when_there_is_no_server(void **state)
{
    (void)state;
    setenv("PSERVER_TIMEOUT", "0.05", 1);
    assert_loop_ends(text_of("127.0.0.1:%u", free_port()), FLOATS("a", 1, 2), NULL, "Connection refused");
}

static void a_handle_carries_on_after_a_restart_and_after_a_reset(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    paddle_pserver_client client = join(&server);
    assert_int_equal(step(client), PSERVER_OK);
    fixture_stop(&server);
    fixture_start(&server, NULL);
    assert_int_equal(step(client), PSERVER_OK);
    paddle_pserver_client_release(join(&server));
    assert_true(value_of_b(client) == 1);

    json_decref(http_json(&server, "POST", "/reset", NULL));
    paddle_pserver_client_release(join(&server));
    capture_stderr();
    int result = step(client);
    assert_contains(captured_stderr(), "the push was not applied");
    assert_int_equal(result, PSERVER_OK);
    assert_int_equal(step(client), PSERVER_OK);
    assert_true(value_of_b(client) == 2);
    paddle_pserver_client_release(client);
}

static void unknown_released_and_etcd_handles_fail_without_a_crash(void **state)
{
    (void)state;
    capture_stderr();
    paddle_pserver_client etcd = paddle_new_etcd_pserver_client("http://127.0.0.1:1");
    assert_contains(captured_stderr(), "cannot find servers through etcd");
    assert_int_equal(paddle_begin_init_params(etcd), 0);
    assert_int_equal(step(etcd), PSERVER_ERROR);
    paddle_pserver_client_release(etcd);
    const paddle_pserver_client bad[] = {etcd, etcd + 1, -1, INT_MAX, INT_MIN};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        paddle_parameter *b = FLOATS("b", 0);
        capture_stderr();
        int selected = paddle_begin_init_params(bad[i]);
        const int results[] = {paddle_init_param(bad[i], *b, NULL, 0), paddle_finish_init_params(bad[i]),
                               step(bad[i]), paddle_get_params(bad[i], &b, 1),
                               paddle_save_model(bad[i], scratch_path("saved"))};
        paddle_pserver_client_release(bad[i]);
        captured_stderr();
        assert_int_equal(selected, 0);
        for (size_t at = 0; at < COUNT_OF(results); at++) assert_int_equal(results[at], PSERVER_ERROR);
    }
    assert_refused(step(-1), "got handle -1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(types_and_constants_have_paddles_layout),
        TEST(handles_count_from_zero_and_echo_selected_without_a_server),
        TEST(gradients_are_applied_by_sgd_at_paddles_rate),
        TEST(any_client_may_declare_the_last_of_a_name_wins_and_stored_values_stay),
        TEST(before_init_a_send_fails_and_a_get_or_save_waits),
        TEST(the_retry_loop_ends_after_a_lasting_error_and_prints_it_once),
        TEST(it_also_ends_when_there_is_no_server),
        TEST(a_handle_carries_on_after_a_restart_and_after_a_reset),
        /* Last, since they use up the lines that may be printed in a second. */
        TEST(a_bad_call_says_why_applies_nothing_and_spares_the_handle),
        TEST(unknown_released_and_etcd_handles_fail_without_a_crash),
    };
    return cmocka_run_group_tests_name("Paddle", tests, NULL, NULL);
}
