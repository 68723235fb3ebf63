/* Requests that are started now and waited for later. */
#include <math.h>
#include <sched.h>

#include "common/base.h"
#include "common/error.h"
#include "tests/support/crew.h"
#include "tests/support/tally.h"

static ps_request **start_all(struct tally *tallies, size_t count, ps_client *client)
{
    ps_request **requests = scratch_memory(count * sizeof(ps_request *));
    for (size_t i = 0; i < count; i++)
        assert_ok(tally_start_push_pull(&tallies[i], client, &requests[i], &err));
    return requests;
}

static void hundreds_in_flight_apply_in_order_however_they_are_waited_for(void **state)
{
    (void)state;
    enum { REQUESTS = 700 };
    struct fixture server = {0};
    struct tally *tallies = tally_copies(TALLY(3, 2001), REQUESTS);
    ps_client *client = tally_serve(tallies, &server, NULL);
    ps_request **requests = start_all(tallies, REQUESTS, client);
    for (size_t i = REQUESTS; i--;) {
        assert_ok(ps_wait(requests[i], &err));
        assert_int_equal(tally_step(&tallies[i]), i + 1);
    }
    ps_close(client);
}

static void a_whole_window_starts_while_the_server_is_stopped(void **state)
{
    (void)state;
    enum { WINDOW = 256 };
    struct fixture server = {0};
    struct tally *tallies = tally_copies(TALLY(5), WINDOW);
    ps_client *client = tally_serve(tallies, &server, NULL);
    crew_freeze(&server.process);
    ps_request **requests = start_all(tallies, WINDOW, client);
    assert_false(ps_test(requests[0]));
    crew_thaw(&server.process);
    EVENTUALLY(ps_test(requests[WINDOW - 1]));
    for (size_t i = 0; i < WINDOW; i++) {
        assert_true(ps_test(requests[i]));
        assert_int_equal(tally_step(&tallies[i]), i + 1);
        assert_ok(ps_wait(requests[i], &err));
    }
    ps_close(client);
}

static void requests_finish_while_the_caller_does_something_else(void **state)
{
    (void)state;
    enum { REQUESTS = 6 };
    struct tally models[] = {*TALLY(5), *TALLY(600001)};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct fixture server = {0};
        struct tally *tallies = tally_copies(&models[i], REQUESTS);
        ps_client *client = tally_serve(tallies, &server, NULL);
        ps_request **requests = start_all(tallies, REQUESTS, client);
        EVENTUALLY(ps_step(client) == REQUESTS); /* Unlike ps_test, this only reads. */
        for (size_t at = 0; at < REQUESTS; at++) assert_ok(ps_wait(requests[at], &err));
        assert_int_equal(tally_step(&tallies[REQUESTS - 1]), REQUESTS);
        ps_close(client);
    }
}

static void a_refused_request_leaves_its_neighbours_alone(void **state)
{
    (void)state;
    enum { REQUESTS = 7, BAD_NAME = 2, BAD_VALUE = 4 };
    struct tally models[] = {*TALLY(5, 3), *TALLY(600001, 3)};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct fixture server = {0};
        struct tally *tallies = tally_copies(&models[i], REQUESTS);
        tallies[BAD_NAME].gradients[1].name = "absent";
        tallies[BAD_VALUE].gradients[1].values = (const float[]){0, NAN, 0};
        ps_client *client = tally_serve(tallies, &server, NULL);
        ps_request **requests = start_all(tallies, REQUESTS, client);
        assert_status(ps_wait(requests[BAD_NAME], &err), PS_NOT_FOUND, "'absent'");
        assert_status(ps_wait(requests[BAD_VALUE], &err), PS_BAD_VALUE, "NaN");
        for (size_t at = 0, step = 0; at < REQUESTS; at++) {
            if (at == BAD_NAME || at == BAD_VALUE) continue;
            assert_ok(ps_wait(requests[at], &err));
            assert_int_equal(tally_step(&tallies[at]), ++step);
        }
        ps_close(client);
    }
}

static void blocking_calls_take_their_turn_and_only_values_stay_in_use(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(100001);
    ps_client *client = tally_serve(tally, &server, NULL);
    char name[] = "p0", blob[] = "kept";
    ps_gradient gradient = {name, tally->gradients->values, tally->total, PS_FLOAT32};
    ps_push_options options = {sizeof options, .scale = 1, .blob = blob, .blob_bytes = sizeof blob};
    ps_request *push;
    crew_freeze(&server.process);
    assert_ok(ps_start_push(client, &gradient, 1, &options, &push, &err));
    name[0] = blob[0] = '?';
    gradient.count = options.blob_bytes = 0;
    crew_thaw(&server.process);
    assert_int_equal(tally_read(tally, client), 1);
    assert_true(ps_test(push));
    assert_ok(ps_wait(push, &err));
    assert_ok(ps_read_blob(client, blob, sizeof blob, &(size_t){0}, &err));
    assert_string_equal(blob, "kept");
    ps_close(client);
}

static void closing_finishes_the_requests_in_flight(void **state)
{
    (void)state;
    enum { REQUESTS = 50 };
    struct fixture server = {0};
    struct tally *tallies = tally_copies(TALLY(50001), REQUESTS);
    ps_client *client = tally_serve(tallies, &server, NULL);
    start_all(tallies, REQUESTS, client);
    ps_close(client);
    assert_int_equal(tally_step(&tallies[REQUESTS - 1]), REQUESTS);
}

static void every_request_in_flight_ends_when_the_server_is_gone(void **state)
{
    (void)state;
    enum { REQUESTS = 100 };
    struct fixture server = {0};
    struct tally *tallies = tally_copies(TALLY(5), REQUESTS);
    ps_close(tally_serve(tallies, &server, NULL));
    ps_client *client = fixture_connect(&server, &(ps_options){sizeof(ps_options), .timeout_ms = 500});
    fixture_kill(&server);
    ps_request **requests = start_all(tallies, REQUESTS, client);
    for (size_t i = 0; i < REQUESTS / 2; i++)
        assert_status(ps_wait(requests[i], &err), PS_TIMEOUT, server.address);
    ps_close(client);
}

static void a_restart_in_the_middle_doubles_nothing_and_counts_what_it_lost(void **state)
{
    (void)state;
    enum { REQUESTS = 200 };
    for (int crash = 0; crash < 2; crash++) {
        struct fixture server = {0};
        struct tally *tallies = tally_copies(TALLY(3, 20001), REQUESTS);
        ps_client *client = tally_serve(tallies, &server, NULL);
        ps_request **early = start_all(tallies, REQUESTS / 2, client);
        assert_ok(ps_wait(early[0], &err));
        (crash ? fixture_kill : fixture_stop)(&server);
        ps_request **late = start_all(tallies + REQUESTS / 2, REQUESTS / 2, client);
        fixture_start(&server, NULL);
        for (size_t i = 1; i < REQUESTS; i++) {
            assert_ok(ps_wait(i < REQUESTS / 2 ? early[i] : late[i - REQUESTS / 2], &err));
            assert_true(tally_step(&tallies[i]) != TALLY_TORN);
        }
        assert_int_equal(tally_read(tallies, client) + ps_lost_pushes(client), REQUESTS);
        assert_int_equal(ps_lost_pushes(client) != 0, crash);
        ps_close(client);
    }
}

enum { SHARERS = 4, BURST = 100, BURSTS = 8 };

struct sharing {
    struct tally *tallies;
    ps_client *client;
};

static ps_status send_bursts(void *context, size_t sharer, ps_error *err)
{
    struct sharing *sharing = context;
    struct tally *tallies = sharing->tallies + sharer * BURST;
    ps_request *requests[BURST] = {0};
    ps_status status = PS_OK;
    int64_t last = 0;
    for (int burst = 0; burst < BURSTS && !status; burst++) {
        for (size_t i = 0; i < BURST && !status; i++)
            status = tally_start_push_pull(&tallies[i], sharing->client, &requests[i], err);
        for (size_t i = 0; i < BURST && !status; i++) {
            while (sharer == 0 && !ps_test(requests[i])) sched_yield();
            status = ps_wait(requests[i], err);
            if (!status && tally_step(&tallies[i]) <= last)
                status = ps_fail(err, PS_DAMAGED, "a pull is torn or out of order");
            last = tally_step(&tallies[i]);
        }
    }
    return status;
}

static void threads_may_start_test_and_wait_on_one_client(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct sharing sharing = {.tallies = tally_copies(TALLY(3, 301), (size_t)SHARERS * BURST)};
    sharing.client = tally_serve(sharing.tallies, &server, NULL);
    crew_finish(crew_start(SHARERS, send_bursts, &sharing));
    assert_int_equal(tally_read(sharing.tallies, sharing.client), SHARERS * BURST * BURSTS);
    ps_close(sharing.client);
}

static void a_reset_refuses_every_push_that_was_started_before_it_was_known(void **state)
{
    (void)state;
    enum { REQUESTS = 20 };
    struct fixture server = {0};
    struct tally *tallies = tally_copies(TALLY(100001), REQUESTS);
    ps_client *client = tally_serve(tallies, &server, NULL);
    json_decref(http_json(&server, "POST", "/reset", NULL));
    ps_close(tally_join(tallies, server.address, NULL));
    crew_freeze(&server.process);
    ps_request **requests = start_all(tallies, REQUESTS, client);
    crew_thaw(&server.process);
    for (size_t i = 0; i < REQUESTS; i++)
        assert_status(ps_wait(requests[i], &err), PS_ROLLED_BACK, "not applied");
    tally_train(tallies, client, 1);
    assert_int_equal(tally_read(tallies, client), 1);
    ps_close(client);
}

static void an_empty_tensor_may_end_a_request_that_fills_the_staging_area(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(4 << 20, 0);
    ps_client *client = tally_serve(tally, &server, NULL);
    enum { PUSHES = 6 };
    ps_request *requests[PUSHES];
    for (size_t i = 0; i < PUSHES; i++)
        assert_ok(ps_start_push(client, tally->gradients, 2, NULL, &requests[i], &err));
    for (size_t i = 0; i < PUSHES; i++) assert_ok(ps_wait(requests[i], &err));
    assert_int_equal(tally_read(tally, client), PUSHES);
    ps_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(hundreds_in_flight_apply_in_order_however_they_are_waited_for),
        TEST(a_whole_window_starts_while_the_server_is_stopped),
        TEST(requests_finish_while_the_caller_does_something_else),
        TEST(a_refused_request_leaves_its_neighbours_alone),
        TEST(blocking_calls_take_their_turn_and_only_values_stay_in_use),
        TEST(closing_finishes_the_requests_in_flight),
        TEST(every_request_in_flight_ends_when_the_server_is_gone),
        TEST(a_restart_in_the_middle_doubles_nothing_and_counts_what_it_lost),
        TEST(threads_may_start_test_and_wait_on_one_client),
        TEST(a_reset_refuses_every_push_that_was_started_before_it_was_known),
        TEST(an_empty_tensor_may_end_a_request_that_fills_the_staging_area),
    };
    return cmocka_run_group_tests_name("pipelining", tests, NULL, NULL);
}
