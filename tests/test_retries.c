/* Exactly one update for each push, over a network that loses replies and breaks connections. */
#include "tests/support/model_file.h"
#include "tests/support/proxy.h"

struct route {
    struct fixture server;
    struct proxy *proxy;
    ps_client *client;
};

static void open_route(struct route *route, const struct tally *tally, uint32_t timeout_ms)
{
    *route = (struct route){0};
    ps_close(tally_serve(tally, &route->server, NULL));
    route->proxy = proxy_start(&route->server);
    ps_options options = {sizeof options, .timeout_ms = timeout_ms};
    assert_ok(ps_connect(proxy_address(route->proxy), &options, &route->client, &err));
}

static void close_route(struct route *route)
{
    ps_close(route->client);
    proxy_stop(route->proxy);
    fixture_stop(&route->server);
}

static ps_request *push_unanswered(struct route *route, struct tally *tally)
{
    double step = stat_of(&route->server, "step");
    ps_request *request;
    tally_in_place(tally);
    proxy_drop_replies(route->proxy);
    assert_ok(tally_start_push_pull(tally, route->client, &request, &err));
    EVENTUALLY(stat_of(&route->server, "step") == step + 1);
    assert_false(ps_test(request));
    return request;
}

static void a_dropped_reply_gives_one_update_also_across_a_restart(void **state)
{
    (void)state;
    struct tally models[] = {*TALLY(3, 10), *TALLY(3, 300001)};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct route route;
        struct tally *tally = &models[i];
        open_route(&route, tally, 0);
        ps_request *request = push_unanswered(&route, tally);
        proxy_cut(route.proxy);
        assert_ok(ps_wait(request, &err));
        assert_int_equal(tally_step(tally), 1);

        /* The checkpoint first holds the push, and then misses it. */
        for (int step = 2; step <= 3; step++) {
            request = push_unanswered(&route, tally);
            if (step == 2) json_decref(http_json(&route.server, "POST", "/checkpoint", NULL));
            fixture_kill(&route.server);
            fixture_start(&route.server, LIST("--checkpoint_interval=0"));
            assert_ok(ps_wait(request, &err));
            assert_int_equal(tally_step(tally), step);
            assert_int_equal(stat_of(&route.server, "pushes"), step - 2);
        }
        assert_int_equal(ps_lost_pushes(route.client), 0);
        close_route(&route);
    }
}

static void weights_that_overwrote_a_gradient_are_never_sent_as_one(void **state)
{
    (void)state;
    struct route route;
    struct tally *tally = TALLY(10000);
    ps_request *request;
    open_route(&route, tally, 0);
    tally_in_place(tally);
    proxy_cut_each(route.proxy, TO_CLIENT, 1000, 1000);
    assert_ok(tally_start_push_pull(tally, route.client, &request, &err));
    EVENTUALLY(ps_step(route.client) == 1);
    /* The crash takes the retry record with it, so the server would take a resent push as new. */
    fixture_kill(&route.server);
    proxy_cut_each(route.proxy, TO_CLIENT, MIB, MIB);
    fixture_start(&route.server, NULL);
    assert_ok(ps_wait(request, &err));
    assert_int_equal(tally_step(tally), 0);
    assert_int_equal(ps_lost_pushes(route.client), 1);
    close_route(&route);
}

static void exchange_through_cuts(const struct tally *model, size_t depth, size_t rounds)
{
    struct route route;
    struct tally *tallies = tally_copies(model, depth);
    ps_request **requests = scratch_memory(depth * sizeof(ps_request *));
    open_route(&route, model, 0);
    for (size_t round = 0; round < rounds; round++) {
        if (round % (rounds / 2) == 0)
            proxy_cut_each(route.proxy, round ? TO_CLIENT : TO_SERVER, 1,
                           4 * (model->total * sizeof(float) + 200));
        for (size_t i = 0; i < depth; i++) {
            tally_in_place(&tallies[i]);
            assert_ok(tally_start_push_pull(&tallies[i], route.client, &requests[i], &err));
        }
        /* A pull that is asked for again may include the later pushes of its round. */
        for (size_t i = 0; i < depth; i++) {
            assert_ok(ps_wait(requests[i], &err));
            assert_in_range(tally_step(&tallies[i]), round * depth + i + 1, (round + 1) * depth);
        }
    }
    assert_int_equal(stat_of(&route.server, "step"), rounds * depth);
    assert_int_equal(ps_lost_pushes(route.client), 0);
    assert_true(proxy_connections(route.proxy) > rounds * depth / 8);
    close_route(&route);
}

static void cuts_at_random_bytes_never_lose_or_double_a_push(void **state)
{
    (void)state;
    exchange_through_cuts(TALLY(3, 101), 1, 300);
    exchange_through_cuts(TALLY(3, 100001), 1, 60);
}

static void nor_do_they_with_many_in_flight(void **state)
{
    (void)state;
    exchange_through_cuts(TALLY(3, 101), 256, 2);
    exchange_through_cuts(TALLY(3, 30001), 8, 16);
}

static void an_init_and_a_save_survive_cuts(void **state)
{
    (void)state;
    struct route route;
    struct tally *tally = TALLY(3, 400001);
    const char *folder = scratch_path("saved");
    open_route(&route, tally, 0);
    for (int round = 0; round < 6; round++) {
        json_decref(http_json(&route.server, "POST", "/reset", NULL));
        /* Towards the client, these bounds fall around the two replies to an init. */
        if (round % 2)
            proxy_cut_each(route.proxy, TO_CLIENT, 150, 300);
        else
            proxy_cut_each(route.proxy, TO_SERVER, 1, 3 * MIB);
        ps_init_result result;
        assert_ok(tally_init(tally, route.client, &result, &err));
        assert_true(result.created);
        proxy_cut_each(route.proxy, TO_CLIENT, MIB, 2 * MIB);
        assert_ok(ps_save_model(route.client, folder, &err));
        assert_int_equal(model_file_step(folder, tally), 0);
        assert_string_equal(model_folder_listing(folder), "model.safetensors");
    }
    close_route(&route);
}

static void a_timeout_says_that_the_outcome_is_unknown(void **state)
{
    (void)state;
    struct route route;
    struct tally *tally = TALLY(10);
    open_route(&route, tally, 700);
    proxy_drop_replies(route.proxy);
    assert_status(tally_push(tally, route.client, &err), PS_TIMEOUT, "the outcome is unknown");
    tally_train(tally, route.client, 1);
    assert_int_equal(tally_read(tally, route.client), 2);
    close_route(&route);
}

static void a_network_that_always_cuts_makes_the_call_end(void **state)
{
    (void)state;
    struct route route;
    struct tally *tally = TALLY(10000);
    open_route(&route, tally, 700);
    proxy_cut_each(route.proxy, TO_SERVER, 1000, 1000);
    assert_status(tally_push(tally, route.client, &err), PS_TIMEOUT, "out of reach");
    assert_int_equal(stat_of(&route.server, "step"), 0);
    assert_in_range(proxy_connections(route.proxy), 2, 30); /* It backs off. */
    proxy_cut_each(route.proxy, TO_CLIENT, 1000, 1000);
    assert_status(tally_push_pull(tally, route.client, &err), PS_TIMEOUT, "the push was applied");
    assert_int_equal(stat_of(&route.server, "step"), 1);
    close_route(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_dropped_reply_gives_one_update_also_across_a_restart),
        TEST(weights_that_overwrote_a_gradient_are_never_sent_as_one),
        TEST(cuts_at_random_bytes_never_lose_or_double_a_push),
        TEST(nor_do_they_with_many_in_flight),
        TEST(an_init_and_a_save_survive_cuts),
        TEST(a_timeout_says_that_the_outcome_is_unknown),
        TEST(a_network_that_always_cuts_makes_the_call_end),
    };
    return cmocka_run_group_tests_name("retries", tests, NULL, NULL);
}
