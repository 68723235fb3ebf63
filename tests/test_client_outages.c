/* A client whose server is absent, stopped, restarted, replaced or reset. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base.h"
#include "tests/support/crew.h"
#include "tests/support/tally.h"

struct log {
    unsigned lines;
    char last[512];
};

static void keep_line(void *context, const char *line)
{
    struct log *log = context;
    log->lines++;
    snprintf(log->last, sizeof log->last, "%s", line);
}

static void with_no_server_the_deadline_names_the_address_and_the_reason(void **state)
{
    (void)state;
    const char *address = text_of("127.0.0.1:%u", free_port());
    ps_client *client;
    ps_error failure;
    setenv("PSERVER_TIMEOUT", " 0.05\n", 1);
    assert_int_equal(ps_connect(address, NULL, &client, &failure), PS_TIMEOUT);
    assert_null(client);
    assert_contains(failure.text, address);
    assert_contains(failure.text, "Connection refused");
}

static void a_bad_timeout_in_the_environment_is_refused_unless_an_option_replaces_it(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_client *client;
    const char *const bad[] = {"soon", "0", "-1", "5s", "1,5", "nan", "inf", "1e30", "0.0001"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        setenv("PSERVER_TIMEOUT", bad[i], 1);
        assert_status(ps_connect(server.address, NULL, &client, &err), PS_INVALID,
                      text_of("PSERVER_TIMEOUT is '%s'", bad[i]));
    }
    ps_close(fixture_connect(&server, &(ps_options){sizeof(ps_options), .timeout_ms = 30000}));
    setenv("PSERVER_TIMEOUT", "", 1);
    ps_close(fixture_connect(&server, NULL));
}

static void a_stopped_server_times_out_and_the_handle_works_afterwards(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_close(tally_serve(tally, &server, NULL));
    setenv("PSERVER_TIMEOUT", "0.7", 1);
    ps_client *client = fixture_connect(&server, NULL), *late;
    crew_freeze(&server.process);
    assert_status(tally_pull(tally, client, &err), PS_TIMEOUT,
                  text_of("pull: server %s: no progress for 0.7 s", server.address));
    assert_status(
        ps_connect(server.address, &(ps_options){sizeof(ps_options), .timeout_ms = 50}, &late, &err),
        PS_TIMEOUT, "does not answer");
    crew_thaw(&server.process);
    tally_train(tally, client, 1);
    assert_int_equal(tally_read(tally, client), 1);

    fixture_kill(&server);
    assert_status(tally_pull(tally, client, &err), PS_TIMEOUT, "out of reach");
    fixture_start(&server, NULL);
    assert_int_equal(tally_read(tally, client), 0);
    ps_close(client);
}

static void pushes_that_a_crash_undid_are_counted_and_logged(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    struct log log = {0};
    ps_options options = {sizeof options, .log = keep_line, .log_context = &log};
    ps_client *client = tally_serve(tally, &server, &options), *reader = fixture_connect(&server, NULL);
    tally_train(tally, client, 2);
    fixture_stop(&server);
    ps_close(tally_serve(tally, &server, NULL));
    tally_train(tally, client, 2);
    assert_true(ps_lost_pushes(client) == 0 && log.lines == 0);
    assert_ok(ps_checkpoint(client, &err));
    for (unsigned crashes = 1; crashes <= 2; crashes++) {
        tally_train(tally, client, 3);
        fixture_kill(&server);
        ps_close(tally_serve(tally, &server, NULL));
        assert_int_equal(tally_read(tally, client), 4);
        assert_int_equal(ps_lost_pushes(client), 3 * crashes);
        assert_int_equal(log.lines, crashes);
        assert_contains(log.last, "checkpoint of step 4: 3 of this client's pushes were lost");
    }
    tally_train(tally, reader, 1);
    assert_int_equal(ps_lost_pushes(reader), 0);
    ps_close(client);
    ps_close(reader);
}

static void a_client_that_rewinds_has_one_push_refused_after_a_loss_and_none_otherwise(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_options options = PS_OPTIONS_INIT;
    options.rewinds = true;
    ps_client *client = tally_serve(tally, &server, &options);
    for (int crash = 0; crash < 3; crash++) {
        tally_train(tally, client, 1);
        assert_ok(ps_checkpoint(client, &err));
        if (crash) tally_train(tally, client, 2);
        fixture_kill(&server);
        ps_close(tally_serve(tally, &server, NULL));
        if (crash ==
            2) { /* A pull learns of the loss, and a second restart must not make the client forget it. */
            assert_int_equal(tally_read(tally, client), 3);
            fixture_stop(&server);
            ps_close(tally_serve(tally, &server, NULL));
        }
        if (crash) assert_status(tally_push(tally, client, &err), PS_ROLLED_BACK, "by a crash");
        assert_int_equal(tally_read(tally, client), crash + 1);
        assert_int_equal(ps_lost_pushes(client), 2 * crash);
    }
    tally_train(tally, client, 1);
    ps_close(client);
}

static void another_store_at_the_address_is_refused(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_client *client = tally_serve(tally, &server, NULL);
    fixture_stop(&server);
    struct fixture impostor = {.port = server.port, .data_dir = scratch_path("other")};
    ps_close(tally_serve(tally, &impostor, NULL));
    assert_status(tally_push(tally, client, &err), PS_WRONG_STORE, "earlier --data_dir");
    assert_status(tally_init(tally, client, NULL, &err), PS_WRONG_STORE, "earlier --data_dir");
    assert_int_equal(stat_of(&impostor, "step"), 0);
    fixture_stop(&impostor);
    fixture_start(&server, NULL);
    tally_train(tally, client, 1);
    assert_int_equal(tally_read(tally, client), 1);
    ps_close(client);
}

static void after_a_reset_exactly_one_push_is_told(void **state)
{
    (void)state;
    struct tally models[] = {*TALLY(10), *TALLY(500000)};
    for (size_t i = 0; i < 2 * COUNT_OF(models); i++) {
        struct fixture server = {0};
        struct tally *tally = &models[i / 2];
        ps_client *client = tally_serve(tally, &server, NULL), *restarter = fixture_connect(&server, NULL);
        tally_train(tally, client, 3);
        json_decref(http_json(&server, "POST", "/reset", NULL));
        assert_ok(tally_init(tally, restarter, NULL, &err));
        tally_train(tally, restarter, 1);
        if (i % 2) fixture_stop(&server), fixture_start(&server, NULL);
        assert_int_equal(tally_read(tally, client), 1);
        assert_status(tally_push(tally, client, &err), PS_ROLLED_BACK, "not applied");
        tally_train(tally, client, 2);
        assert_int_equal(tally_read(tally, client), 3);
        assert_int_equal(ps_lost_pushes(client), 0);
        ps_close(client);
        ps_close(restarter);
    }
}

static void a_closed_stderr_and_a_dead_server_raise_no_signal(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(500000);
    ps_client *client = tally_serve(tally, &server, NULL);
    tally_train(tally, client, 1);
    fixture_kill(&server);
    fixture_start(&server, NULL);

    int ends[2] = {-1, -1}, kept = dup(STDERR_FILENO);
    assert_true(signal(SIGPIPE, SIG_DFL) != SIG_ERR && pipe(ends) == 0);
    dup2(ends[1], STDERR_FILENO);
    close(ends[0]);
    close(ends[1]);
    ps_status status = tally_push(tally, client, NULL);
    dup2(kept, STDERR_FILENO);
    close(kept);
    assert_int_equal(status, PS_OK);
    assert_int_equal(ps_lost_pushes(client), 1); /* So it did log. */
    sigset_t blocked;
    assert_true(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGPIPE));
    ps_close(client);
}

static void later_requests_do_not_put_off_the_deadline_of_the_oldest(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_close(tally_serve(tally, &server, NULL));
    ps_options options = PS_OPTIONS_INIT;
    options.timeout_ms = 500;
    ps_client *client = fixture_connect(&server, &options);
    kill(server.process.pid, SIGSTOP);
    assert_int_equal(waitpid(server.process.pid, NULL, WUNTRACED), server.process.pid);
    ps_request *first, *later;
    assert_ok(ps_start_push(client, tally->gradients, 1, NULL, &first, &err));
    for (int started = 1; !ps_test(first); started++) {
        assert_true(started < 200);
        assert_ok(ps_start_push(client, tally->gradients, 1, NULL, &later, &err));
        usleep(100000);
    }
    assert_status(ps_wait(first, &err), PS_TIMEOUT, "no progress");
    kill(server.process.pid, SIGCONT);
    ps_close(client);
}

static void a_forked_child_does_not_keep_the_parents_connection_open(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = tally_serve(TALLY(10), &server, NULL);
    pid_t child = fork();
    if (child == 0) _exit(sleep(120) != 0);
    ps_close(client);
    EVENTUALLY(stat_of(&server, "connections") == 0);
    kill(child, SIGKILL);
    assert_int_equal(waitpid(child, NULL, 0), child);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(with_no_server_the_deadline_names_the_address_and_the_reason),
        TEST(a_bad_timeout_in_the_environment_is_refused_unless_an_option_replaces_it),
        TEST(a_stopped_server_times_out_and_the_handle_works_afterwards),
        TEST(pushes_that_a_crash_undid_are_counted_and_logged),
        TEST(a_client_that_rewinds_has_one_push_refused_after_a_loss_and_none_otherwise),
        TEST(another_store_at_the_address_is_refused),
        TEST(after_a_reset_exactly_one_push_is_told),
        TEST(a_closed_stderr_and_a_dead_server_raise_no_signal),
        TEST(later_requests_do_not_put_off_the_deadline_of_the_oldest),
        TEST(a_forked_child_does_not_keep_the_parents_connection_open),
    };
    return cmocka_run_group_tests_name("outages", tests, NULL, NULL);
}
