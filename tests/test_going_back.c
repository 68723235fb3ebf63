/* What a client is told when the model goes back, whatever it happens to be doing then. */
#include <stdlib.h>
#include <unistd.h>

#include "client/history.h"
#include "tests/support/tally.h"

static void ignore_line(void *context, const char *line)
{
    (void)context, (void)line;
}

static ps_options options_that(bool rewind)
{
    ps_options options = PS_OPTIONS_INIT;
    options.rewinds = rewind;
    options.log = ignore_line;
    return options;
}

static void crash(const struct tally *tally, struct fixture *server)
{
    fixture_kill(server);
    ps_close(tally_serve(tally, server, NULL));
}

static void every_push_started_before_the_caller_hears_is_refused(void **state)
{
    (void)state;
    for (int by_crash = 0; by_crash < 2; by_crash++) {
        struct fixture server = {0};
        struct tally *tally = TALLY(10);
        ps_options options = options_that(by_crash);
        ps_client *client = tally_serve(tally, &server, &options);
        tally_train(tally, client, 3);
        if (!by_crash) json_decref(http_json(&server, "POST", "/reset", NULL));
        crash(tally, &server);
        enum { PUSHES = 3 };
        ps_request *requests[PUSHES];
        for (size_t i = 0; i < PUSHES; i++) {
            assert_ok(ps_start_push(client, tally->gradients, 1, NULL, &requests[i], &err));
            EVENTUALLY(ps_test(requests[i]));
        }
        for (size_t i = 0; i < PUSHES; i++) assert_status(ps_wait(requests[i], &err), PS_ROLLED_BACK, "");
        tally_train(tally, client, 1);
        assert_int_equal(tally_read(tally, client), 1);
        ps_close(client);
    }
}

static void a_client_that_rewinds_is_told_of_steps_that_it_only_pulled(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_client *earlier = tally_serve(tally, &server, NULL);
    tally_train(tally, earlier, 5);
    ps_close(earlier);
    ps_options options = options_that(true);
    ps_client *client = tally_join(tally, server.address, &options);
    assert_int_equal(tally_read(tally, client), 5);
    crash(tally, &server);
    assert_status(tally_push(tally, client, &err), PS_ROLLED_BACK, "by a crash");
    assert_int_equal(tally_read(tally, client), 0);
    ps_close(client);
}

static void a_declaration_checkpoint_or_save_does_not_hide_a_rewind(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    ps_options options = options_that(true);
    ps_client *client = tally_serve(tally, &server, &options);
    for (int call = 0; call < 3; call++) {
        tally_train(tally, client, 2);
        crash(tally, &server);
        assert_ok(tally_init(tally, client, NULL, &err));
        assert_status(call == 0   ? tally_push(tally, client, &err)
                      : call == 1 ? ps_checkpoint(client, &err)
                                  : ps_save_model(client, scratch_path("saved"), &err),
                      PS_ROLLED_BACK, "by a crash");
        assert_int_equal(tally_read(tally, client), 0);
    }
    assert_int_equal(access(scratch_path("saved/model.safetensors"), F_OK), -1);
    assert_ok(ps_save_model(client, scratch_path("saved"), &err));
    ps_close(client);
}

/* Four pushes were applied and their replies lost; the first is then acknowledged, with a count of four. */
static void a_crash_loses_only_the_pushes_that_were_acknowledged(void **state)
{
    (void)state;
    struct history history = {0};
    Wire__Welcome welcome = WIRE__WELCOME__INIT;
    Wire__Receipt receipt = WIRE__RECEIPT__INIT;
    uint64_t lost;
    welcome.oldest_epoch = 1;
    assert_false(history_note_welcome(&history, &welcome, 1, &lost));
    welcome.step = welcome.pushes_applied = receipt.step = receipt.pushes_applied = 4;
    assert_false(history_note_welcome(&history, &welcome, 1, &lost));
    history_note_applied(&history, &receipt, true);
    welcome.step = welcome.pushes_applied = 0;
    assert_true(history_note_welcome(&history, &welcome, 2, &lost));
    assert_int_equal(lost, 1);
}

static void the_blob_follows_the_launchers_rank(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(10);
    setenv("RANK", "3", 1);
    ps_client *ranked = tally_serve(tally, &server, NULL);
    ps_push_options push = PS_PUSH_OPTIONS_INIT;
    push.blob = "x";
    push.blob_bytes = 1;
    assert_ok(ps_push(ranked, tally->gradients, 1, &push, &err));
    ps_close(ranked);
    ps_options options = PS_OPTIONS_INIT;
    for (options.trainer_id = 0; options.trainer_id <= 3; options.trainer_id += 3) {
        ps_client *client = fixture_connect(&server, &options);
        size_t bytes;
        assert_ok(ps_read_blob(client, &(char){0}, 1, &bytes, &err));
        assert_int_equal(bytes, options.trainer_id == 3);
        ps_close(client);
    }
    unsetenv("RANK");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_push_started_before_the_caller_hears_is_refused),
        TEST(a_client_that_rewinds_is_told_of_steps_that_it_only_pulled),
        TEST(a_declaration_checkpoint_or_save_does_not_hide_a_rewind),
        TEST(a_crash_loses_only_the_pushes_that_were_acknowledged),
        TEST(the_blob_follows_the_launchers_rank),
    };
    return cmocka_run_group_tests_name("going back", tests, NULL, NULL);
}
