/* Declaring a model, for the first time and again. */
#include <math.h>
#include <string.h>

#include "common/base.h"
#include "tests/support/crew.h"
#include "tests/support/tally.h"

static const float ones[6] = {1, 1, 1, 1, 1, 1};
static const uint64_t two_by_three[] = {2, 3}, three_by_two[] = {3, 2};

static ps_status declare(ps_client *client, ps_parameter parameter, ps_error *err)
{
    return ps_init(client, &parameter, 1, NULL, err);
}

static ps_parameter matrix(const uint64_t *shape, const ps_optimizer *optimizer)
{
    return (ps_parameter){"w", ones, 6, shape, shape ? 2 : 0, optimizer, PS_FLOAT32};
}

static float weight_after_a_push(ps_client *client)
{
    float values[6];
    assert_ok(ps_push_pull(client, &(ps_gradient){"w", ones, 6, PS_FLOAT32}, 1,
                           &(ps_tensor){"w", values, 6, PS_FLOAT32}, 1, NULL, &err));
    return values[5];
}

static ps_client *start(struct fixture *server)
{
    fixture_start(server, NULL);
    return fixture_connect(server, NULL);
}

static void the_first_init_creates_and_later_ones_resume(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(5, 70001);
    ps_client *first = start(&server), *second = fixture_connect(&server, NULL);
    ps_init_result result;
    assert_ok(tally_init(tally, first, &result, &err));
    assert_true(result.created && result.step == 0);
    tally_train(tally, first, 3);
    assert_ok(tally_init(tally, first, &result, &err));
    assert_true(!result.created && result.step == 3);
    tally->parameters[0].values = NULL;
    assert_ok(tally_init(tally, second, &result, &err));
    assert_true(!result.created && result.step == 3);
    assert_ok(ps_init(second, &tally->parameters[1], 1, NULL, &err));
    assert_int_equal(tally_read(tally, second), 3);
    assert_null(strstr(process_output(&server.process), "new settings"));
    ps_close(first);
    ps_close(second);
}

static void changed_settings_take_effect_and_keep_the_state(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server);
    ps_optimizer sgd = ps_sgd(1);
    sgd.momentum = 0.5;
    assert_ok(declare(client, matrix(two_by_three, &sgd), &err));
    assert_true(weight_after_a_push(client) == 0);
    sgd.lr = 2;
    assert_ok(declare(client, matrix(two_by_three, &sgd), &err));
    assert_contains(process_output(&server.process),
                    "from SGD(lr=1, momentum=0.5) to SGD(lr=2, momentum=0.5)");
    assert_true(weight_after_a_push(client) == -2 * 1.5);
    ps_close(client);
}

static void another_shape_rule_or_name_is_refused_and_changes_nothing(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server);
    ps_optimizer sgd = ps_sgd(1), faster = ps_sgd(100), adam = ps_adam(1);
    ps_parameter model[] = {matrix(two_by_three, &sgd), {"b", ones, 3, .optimizer = &sgd}};
    assert_ok(ps_init(client, model, 2, NULL, &err));
    assert_status(declare(client, matrix(three_by_two, &sgd), &err), PS_MISMATCH,
                  "'w' is declared with [3, 2], but is stored with [2, 3]; to start over, POST /reset");
    assert_status(declare(client, matrix(two_by_three, &adam), &err), PS_MISMATCH, "stored with SGD(lr=1)");
    model[0].optimizer = &faster;
    model[1].count = 4;
    assert_status(ps_init(client, model, 2, NULL, &err), PS_MISMATCH,
                  "4 values, but is stored with 3 values");
    model[1].name = "absent";
    assert_status(ps_init(client, model, 2, NULL, &err), PS_NOT_FOUND, "'absent'");
    model[1] = model[0];
    assert_status(ps_init(client, model, 2, NULL, &err), PS_INVALID, "twice");
    assert_true(weight_after_a_push(client) == 0);
    ps_close(client);
}

static void an_optimizer_and_a_shape_may_come_later(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server);
    ps_optimizer sgd = ps_sgd(1);
    sgd.momentum = 0.5;
    assert_ok(declare(client, matrix(NULL, NULL), &err));
    assert_status(ps_push(client, &(ps_gradient){"w", ones, 6, PS_FLOAT32}, 1, NULL, &err), PS_MISMATCH,
                  "has no optimizer");
    assert_ok(declare(client, matrix(two_by_three, &sgd), &err));
    assert_true(weight_after_a_push(client) == 0);
    assert_ok(declare(client, matrix(NULL, NULL), &err));
    assert_true(weight_after_a_push(client) == -1.5);
    assert_status(declare(client, matrix(three_by_two, NULL), &err), PS_MISMATCH, "stored with [2, 3]");
    ps_close(client);
}

static void scalars_and_empty_tensors_train_and_survive_a_restart(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(0, 1, 0, 3, 0);
    tally->parameters[1].shape = two_by_three;
    tally->parameters[2].shape = (const uint64_t[]){4, 0};
    tally->parameters[2].rank = 2;
    tally->parameters[4].values = tally->gradients[4].values = tally->tensors[4].values = NULL;
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 2);
    fixture_stop(&server);
    fixture_start(&server, NULL);
    assert_ok(tally_init(tally, client, NULL, &err));
    assert_int_equal(tally_read(tally, client), 2);
    tally->parameters[1].shape = (const uint64_t[]){1};
    tally->parameters[1].rank = 1;
    assert_status(tally_init(tally, client, NULL, &err), PS_MISMATCH, "with [1], but is stored with []");
    ps_close(client);
}

static void a_senseless_declaration_leaves_the_server_without_a_model(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server);
    const char *longest = text_of("%01024d", 7);
    const char *const bad_names[] = {NULL,   "",     text_of("%sx", longest), "a\nb", "a\x7f",
                                     "\xff", "\xc3", "__metadata__"};
    for (size_t i = 0; i < COUNT_OF(bad_names); i++)
        assert_status(declare(client, (ps_parameter){bad_names[i], ones, .count = 1}, &err), PS_INVALID,
                      "name");
    const uint64_t huge[33] = {1ull << 32, 1ull << 32};
    ps_optimizer backwards = ps_sgd(-1), blank = {0};
    const struct {
        ps_parameter parameter;
        ps_status status;
        const char *text;
    } cases[] = {
        {{"w", NULL, .count = 6}, PS_INVALID, "values of 'w' are NULL"},
        {{"w", ones, 5, two_by_three, .rank = 2}, PS_INVALID, "expected 6 for its shape [2, 3]"},
        {{"w", ones, 6, .rank = 2}, PS_INVALID, "no shape"},
        {{"w", ones, 0, huge, .rank = 2}, PS_TOO_LARGE, "overflows"},
        {{"w", ones, 0, huge, .rank = 33}, PS_TOO_LARGE, "33 dimensions"},
        {{"w", ones, .count = SIZE_MAX}, PS_TOO_LARGE, "expected at most"},
        {{"w", ones, .count = 1ull << 40}, PS_NO_MEMORY, "need 4194304 MiB"},
        {{"w", ones, 3, .dtype = PS_INT64}, PS_MISMATCH, "got int64"},
        {{"w", ones, 3, .dtype = (ps_dtype)99}, PS_INVALID, "element type 99"},
        {{"w", ones, 6, .optimizer = &backwards}, PS_INVALID, "lr is -1"},
        {{"w", ones, 6, .optimizer = &blank}, PS_INVALID, "ps_sgd"},
        {{"w", (const float[]){0, NAN}, .count = 2}, PS_BAD_VALUE, "element 1 is NaN"},
        {{"good", ones, .count = 1}, PS_INVALID, "twice"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ps_parameter model[] = {{"good", ones, .count = 1}, cases[i].parameter};
        assert_status(ps_init(client, model, 2, NULL, &err), cases[i].status, cases[i].text);
    }
    assert_status(ps_init(client, NULL, 1, NULL, &err), PS_INVALID, "parameters");
    assert_status(ps_init(client, &cases->parameter, 0, NULL, &err), PS_INVALID, "0 parameters");
    assert_int_equal(stat_of(&server, "parameters"), 0);
    assert_ok(declare(client, (ps_parameter){longest, ones, .count = 1}, &err));
    ps_close(client);
}

enum { RACERS = 16, RACE_VALUES = 100000 };

struct race {
    ps_client *clients[RACERS];
    float *values[RACERS];
    ps_init_result results[RACERS];
};

static ps_status race_to_init(void *context, size_t racer, ps_error *err)
{
    struct race *race = context;
    ps_parameter parameter = {"w", race->values[racer], .count = RACE_VALUES};
    return ps_init(race->clients[racer], &parameter, 1, &race->results[racer], err);
}

static void of_sixteen_racing_initialisers_exactly_one_creates_the_model(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct race race;
    uint64_t seed = 1;
    fixture_start(&server, NULL);
    for (size_t i = 0; i < RACERS; i++) {
        race.clients[i] = fixture_connect(&server, NULL);
        race.values[i] = random_floats(&seed, RACE_VALUES);
    }
    float *pulled = scratch_memory(RACE_VALUES * sizeof *pulled);
    for (int round = 0; round < 3; round++) {
        crew_finish(crew_start(RACERS, race_to_init, &race));
        assert_ok(ps_pull(race.clients[0], &(ps_tensor){"w", pulled, RACE_VALUES, PS_FLOAT32}, 1, &err));
        unsigned winners = 0;
        for (size_t i = 0; i < RACERS; i++) {
            winners += race.results[i].created;
            if (race.results[i].created)
                assert_memory_equal(pulled, race.values[i], RACE_VALUES * sizeof *pulled);
        }
        assert_int_equal(winners, 1);
        json_decref(http_json(&server, "POST", "/reset", NULL));
    }
    for (size_t i = 0; i < RACERS; i++) ps_close(race.clients[i]);
}

static void a_pull_waits_for_init_and_a_push_does_not(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(3, 300000);
    ps_client *patient = start(&server);
    ps_request *pull;
    assert_status(tally_push(tally, patient, &err), PS_UNINITIALIZED, "must initialise");
    assert_ok(ps_start_pull(patient, tally->tensors, tally->count, &pull, &err));

    /* Its whole wait passes while the other pull is waiting. */
    ps_options options = PS_OPTIONS_INIT;
    options.wait_timeout_ms = 100;
    ps_client *hasty = fixture_connect(&server, &options);
    assert_status(tally_pull(tally_copies(tally, 1), hasty, &err), PS_TIMEOUT,
                  "a trainer to initialise the model");
    assert_status(ps_save_model(hasty, scratch_path("saved"), &err), PS_TIMEOUT,
                  "a trainer to initialise the model");
    assert_false(ps_test(pull));
    assert_ok(tally_init(tally, hasty, NULL, &err));
    assert_ok(ps_wait(pull, &err));
    assert_int_equal(tally_step(tally), 0);
    ps_close(patient);
    ps_close(hasty);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_first_init_creates_and_later_ones_resume),
        TEST(changed_settings_take_effect_and_keep_the_state),
        TEST(another_shape_rule_or_name_is_refused_and_changes_nothing),
        TEST(an_optimizer_and_a_shape_may_come_later),
        TEST(scalars_and_empty_tensors_train_and_survive_a_restart),
        TEST(a_senseless_declaration_leaves_the_server_without_a_model),
        TEST(of_sixteen_racing_initialisers_exactly_one_creates_the_model),
        TEST(a_pull_waits_for_init_and_a_push_does_not),
    };
    return cmocka_run_group_tests_name("declaring", tests, NULL, NULL);
}
