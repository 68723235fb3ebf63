/* The admin routes: their answers, their errors and their limits. */
#include <math.h>
#include <string.h>
#include <sys/socket.h>

#include "tests/support/model_file.h"
#include "tests/support/raw.h"

static void assert_json(const json_t *got, const char *expected_text)
{
    json_t *expected = json_loads(expected_text, JSON_DECODE_ANY, NULL);
    if (!json_equal(got, expected))
        fail_msg("got %s, expected %s", json_dumps(got, JSON_ENCODE_ANY), expected_text);
    json_decref(expected);
}

static void assert_answer(const struct fixture *server, const char *method, const char *path,
                          const char *expected)
{
    json_t *answer = http_json(server, method, path, NULL);
    assert_json(answer, expected);
    json_decref(answer);
}

static void assert_refusal(struct http_answer answer, int status, const char *code, const char *part)
{
    json_t *body = json_loads(answer.body, 0, NULL);
    const char *got_code = "", *message = "";
    if (answer.status != status ||
        json_unpack(body, "{s:{s:s, s:s!}!}", "error", "code", &got_code, "message", &message))
        fail_msg("got %d and %s, expected %d and an error about %s", answer.status, answer.body, status,
                 part);
    assert_string_equal(got_code, code);
    assert_contains(message, part);
    assert_contains(answer.head, "Content-Type: application/json");
    assert_contains(answer.head, "X-Content-Type-Options: nosniff");
    json_decref(body);
}

static struct http_answer save(const struct fixture *server, const char *body)
{
    return http_request(server, "POST", "/save_model", "Content-Type: application/x-www-form-urlencoded\r\n",
                        body);
}

static const char *converse(const struct fixture *server, const void *request, size_t bytes)
{
    int fd = dial_loopback(server->http_port);
    raw_send(fd, (struct raw_bytes){(uint8_t *)request, bytes});
    shutdown(fd, SHUT_WR);
    return (const char *)raw_drain(fd).data;
}

static void every_route_answers_before_there_is_a_model(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    assert_answer(&server, "GET", "/healthz", "{\"status\": \"ok\"}");
    assert_answer(&server, "GET", "/readyz?from=probe", "{\"status\": \"ready\"}");
    assert_answer(&server, "GET", "/layer_stats", "{\"step\": 0, \"layers\": []}");
    assert_answer(&server, "POST", "/checkpoint", "{\"generation\": null, \"step\": 0}");
    assert_contains(http_request(&server, "GET", "/stats", NULL, NULL).body, "\"initialized\": false");
    assert_contains(http_request(&server, "POST", "/reset", NULL, NULL).body, "\"kept_checkpoint\": null");
    assert_refusal(save(&server, "{\"path\": \"early\"}"), 409, "uninitialized", "no model to save");
    fixture_stop(&server);
}

static void stats_checkpoint_and_reset_tell_what_happened(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(6, 10);
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 3);
    assert_int_equal(tally_read(tally, client), 3);
    EVENTUALLY(stat_of(&server, "connections") == 1); /* once the one that it began on has closed */
    const struct {
        const char *path;
        double value;
    } expected[] = {{"step", 3},
                    {"parameters", 2},
                    {"connections", 1},
                    {"pushes", 3},
                    {"pulls", 1},
                    {"refused_pushes", 0},
                    {"bytes_in", 3 * 64}, /* of gradients */
                    {"bytes_out", 64},
                    {"memory.weight_bytes", 64},
                    {"memory.optimizer_state_bytes", 0},
                    {"checkpoint.step", 0},
                    {"checkpoint.steps_not_durable", 3}};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        if (stat_of(&server, expected[i].path) != expected[i].value)
            fail_msg("%s is %g, expected %g", expected[i].path, stat_of(&server, expected[i].path),
                     expected[i].value);
    assert_contains(http_request(&server, "GET", "/stats", NULL, NULL).body, server.data_dir);

    double generation = stat_of(&server, "checkpoint.generation"), epoch = stat_of(&server, "epoch");
    assert_answer(&server, "POST", "/checkpoint",
                  text_of("{\"generation\": %g, \"step\": 3}", generation + 1));
    assert_int_equal(stat_of(&server, "checkpoint.steps_not_durable"), 0);
    tally_train(tally, client, 1);
    assert_answer(&server, "POST", "/reset",
                  text_of("{\"epoch\": %.0f, \"kept_checkpoint\": {\"generation\": %g, \"step\": 4}}",
                          epoch + 1, generation + 2));
    assert_answer(&server, "GET", "/layer_stats", "{\"step\": 0, \"layers\": []}");
    ps_close(client);
}

static void assert_summary(const json_t *summary, const float *values, size_t count, double scale)
{
    long double sum = 0, magnitudes = 0, squares = 0, deviations = 0, least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        long double value = values[i];
        sum += value, magnitudes += fabsl(value), squares += value * value;
        least = MIN(least, value), most = MAX(most, value);
    }
    for (size_t i = 0; i < count; i++) deviations += (values[i] - sum / count) * (values[i] - sum / count);
    const char *const keys[] = {"mean", "std", "min", "max", "abs_mean", "l2"};
    const long double expected[] = {sum / count, sqrtl(deviations / count), least,
                                    most,        magnitudes / count,        sqrtl(squares)};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *got = json_object_get(summary, keys[i]);
        double wanted = (double)expected[i] * scale;
        if (!json_is_number(got) || fabs(json_number_value(got) - wanted) > 1e-7 * fabs(wanted))
            fail_msg("%s of %zu values is %.12g, expected %.12g", keys[i], count, json_number_value(got),
                     wanted);
    }
}

static void layer_stats_match_the_weights_and_gradients(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(6, 1, 200003, 70001, 1001, 1001);
    const char *const names[] = {
        "\"quoted\" \\ name", "</script><b>&amp;", "слой/層.🙂", "%s%n", "huge", "tiny"};
    const float offsets[] = {0, -3, 0, 1e5f, 0, 0}, spreads[] = {1, 1, 1, 0.1f, 1e38f, 1e-30f};
    uint64_t seed = 5;
    for (size_t i = 0; i < tally->count; i++) {
        size_t count = tally->parameters[i].count;
        float *values = random_floats(&seed, count);
        for (size_t at = 0; at < count; at++) values[at] = values[at] * spreads[i] + offsets[i];
        tally->parameters[i].name = tally->gradients[i].name = tally->tensors[i].name = names[i];
        tally->parameters[i].values = values;
        tally->gradients[i].values = random_floats(&seed, count);
    }
    tally->parameters[0].shape = tally->parameters[1].shape = (const uint64_t[]){2, 3};
    tally->parameters[0].rank = 2;
    ps_client *client = tally_serve(tally, &server, NULL);
    enum { PUSHED = 4 };
    ps_push_options halved = {sizeof halved, .scale = 0.5};
    assert_ok(ps_push_pull(client, tally->gradients, PUSHED, tally->tensors, tally->count, &halved, &err));

    json_t *answer = http_json(&server, "GET", "/layer_stats", NULL),
           *layers = json_object_get(answer, "layers");
    const char *const shapes[] = {"[2, 3]", "[]", "[200003]", "[70001]", "[1001]", "[1001]"};
    assert_int_equal(json_array_size(layers), tally->count);
    for (size_t i = 0; i < tally->count; i++) {
        const json_t *layer = json_array_get(layers, i), *gradient = json_object_get(layer, "gradient");
        assert_string_equal(json_string_value(json_object_get(layer, "name")), names[i]);
        assert_json(json_object_get(layer, "shape"), shapes[i]);
        assert_json(json_object_get(layer, "dtype"), "\"float32\"");
        assert_json(json_object_get(layer, "version"), i < PUSHED ? "1" : "0");
        assert_summary(json_object_get(layer, "value"), tally->tensors[i].values, tally->tensors[i].count, 1);
        if (i < PUSHED)
            assert_summary(gradient, tally->gradients[i].values, tally->gradients[i].count, 0.5);
        else
            assert_json(gradient, "null");
    }
    json_decref(answer);
    ps_close(client);
}

static void layer_stats_stay_json_for_empty_and_overflowed_weights(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(0, 3, 3);
    tally->gradients[1].values = (const float[]){0, -3e38f, 0};
    tally->gradients[2].values = (const float[]){3e38f, -3e38f, 0};
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 2);
    json_t *answer = http_json(&server, "GET", "/layer_stats", NULL),
           *layers = json_object_get(answer, "layers");
    const char *const least[] = {"null", "0.0", "null"}, *const norms[] = {"0.0", "null", "null"};
    for (size_t i = 0; i < tally->count; i++)
        assert_json(json_object_get(json_array_get(layers, i), "value"),
                    text_of("{\"mean\": null, \"std\": null, \"min\": %s, \"max\": null, \"abs_mean\": null, "
                            "\"l2\": %s}",
                            least[i], norms[i]));
    json_decref(answer);
    ps_close(client);
}

static void a_wrong_route_or_method_is_told_the_right_ones(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(3);
    ps_close(tally_serve(tally, &server, NULL));
    const char *const absent[] = {"/",          "/stat",         "/stats/more",
                                  "/%ff%0a<b>", "/reset%00.txt", text_of("/%05000d", 1)};
    for (size_t i = 0; i < COUNT_OF(absent); i++)
        assert_refusal(http_request(&server, "POST", absent[i], NULL, NULL), 404, "not_found",
                       "POST /save_model");
    struct http_answer answer = http_request(&server, "GET", "/reset", NULL, NULL);
    assert_refusal(answer, 405, "invalid", "expected POST");
    assert_contains(answer.head, "Allow: POST");
    assert_refusal(http_request(&server, "DELETE", "/stats", NULL, NULL), 405, "invalid", "expected GET");
    assert_refusal(http_request(&server, "POST", "/save_model?path=a", NULL, NULL), 400, "invalid",
                   "JSON body");
    assert_refusal(http_request(&server, "POST", "/reset?dry_run=1", NULL, NULL), 400, "invalid",
                   "no arguments");
    assert_refusal(http_request(&server, "POST", "/reset", NULL, "{\"dry_run\": true}"), 400, "invalid",
                   "dry_run");
    assert_int_equal(http_request(&server, "HEAD", "/reset", NULL, NULL).status, 405);
    assert_int_equal(stat_of(&server, "parameters"), 1);
    answer = http_request(&server, "HEAD", "/healthz", NULL, NULL);
    assert_true(answer.status == 200 && !*answer.body);
    assert_int_equal(http_request(&server, "GET", "//Stats/", NULL, NULL).status, 200);
}

static void bodies_are_taken_as_people_type_them(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(3);
    ps_close(tally_serve(tally, &server, NULL));
    const char *const good[][2] = {
        {"\r\n{\r\n\t\"path\" : \"crlf\"\r\n}\r\n", "crlf"},
        {"\xef\xbb\xbf{\"path\": \"notepad\"}", "notepad"},
        {"{\"overwrite\":false,\"path\":\" ./runs//3/ \"}", "runs/3"},
        {"{\"path\": \"my \\u6a21型\"}", "my 模型"},
    };
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_contains(save(&server, good[i][0]).body,
                        text_of("/models/%s/model.safetensors\"", good[i][1]));
        assert_int_equal(model_file_step(text_of("%s/models/%s", server.data_dir, good[i][1]), tally), 0);
    }
    const char *const bad[][2] = {
        {"", "\"path\" is missing"},
        {"{}", "\"path\" is missing"},
        {"path=a", "{\"path\": \"my-model\"}"},
        {"{path: a}", "not a JSON object"},
        {"{'path': 'a'}", "not a JSON object"},
        {"{\"path\": \"a\",}", "not a JSON object"},
        {"{\"path\": \"a\"} x", "not a JSON object"},
        {"{\"path\": \"\xff\"}", "not a JSON object"},
        {"[\"a\"]", "it is an array"},
        {"{\"path\": \"a\", \"path\": \"b\"}", "duplicate"},
        {"{\"path\": 7}", "not a string"},
        {"{\"Path\": \"a\"}", "expected \"path\" or \"overwrite\""},
        {"{\"path\": \"a\", \"overwrite\": \"true\"}", "without quotes"},
        {"{\"path\": \"a\\nb\"}", "control character"},
        {text_of("{\"path\": \"%0256d\"}", 1), "over 255 bytes"},
        {text_of("{\"path\": \"%01025d\"}", 1), "over 1,024 bytes"},
        {memset(scratch_memory(60001), '[', 60000), "not a JSON object"},
    };
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_refusal(save(&server, bad[i][0]), 400, "invalid", bad[i][1]);
    assert_string_equal(model_folder_listing(text_of("%s/models", server.data_dir)),
                        "crlf my 模型 notepad runs");
}

static void bodies_and_headers_have_limits(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    assert_int_equal(http_request(&server, "POST", "/checkpoint", NULL, text_of("%65536s", "{}")).status,
                     200);
    assert_refusal(http_request(&server, "POST", "/checkpoint", NULL, text_of("%65537s", "{}")), 413,
                   "too_large", "65536");
    const char *const head = "POST /checkpoint HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n";
    const char *const cases[][2] = {
        {"Content-Length: 99999999999999\r\n\r\n", " 413 "},
        {"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n", " 200 "},
        {text_of("Transfer-Encoding: chunked\r\n\r\n20000\r\n%131072s\r\n0\r\n\r\n", "{}"), " 413 "},
        {text_of("Cookie: %100000s\r\n\r\n", "a=b"), " 431 "},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *request = text_of("%s%s", head, cases[i][0]);
        int fd = dial_loopback(server.http_port);
        raw_send(fd, (struct raw_bytes){(uint8_t *)request, strlen(request)});
        assert_contains((const char *)raw_drain(fd).data, cases[i][1]);
    }
    fixture_stop(&server);
}

static void garbage_and_unfinished_requests_change_nothing(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(3);
    ps_client *client = tally_serve(tally, &server, NULL);
    static const char reset[] = "POST /reset HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}";
    int idle = dial_loopback(server.http_port);
    raw_send(idle, (struct raw_bytes){(uint8_t *)reset, sizeof reset - 2});
    for (size_t cut = 0; cut < strlen(reset); cut++)
        assert_null(strstr(converse(&server, reset, cut), " 200 "));
    uint64_t seed = 3;
    for (size_t floats = 1; floats < 100000; floats *= 2)
        assert_null(strstr(converse(&server, random_floats(&seed, floats), floats * sizeof(float)), " 200 "));
    assert_int_equal(stat_of(&server, "parameters"), 1);
    assert_int_equal(tally_read(tally, client), 0);
    ps_close(client);
    fixture_stop(&server);
    assert_int_equal(raw_drain(idle).size, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_route_answers_before_there_is_a_model),
        TEST(stats_checkpoint_and_reset_tell_what_happened),
        TEST(layer_stats_match_the_weights_and_gradients),
        TEST(layer_stats_stay_json_for_empty_and_overflowed_weights),
        TEST(a_wrong_route_or_method_is_told_the_right_ones),
        TEST(bodies_are_taken_as_people_type_them),
        TEST(bodies_and_headers_have_limits),
        TEST(garbage_and_unfinished_requests_change_nothing),
    };
    return cmocka_run_group_tests_name("HTTP", tests, NULL, NULL);
}
