/* The command line, as a person types it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"
#include "tests/support/workload.h"

enum { EXIT_USAGE = 2 };

static void every_command_has_help(void **state)
{
    (void)state;
    static const char *const commands[] = {"serve", "verify", "restore"};
    const char *overview = run_pserver(0, LIST("--help"));
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        const char *help = run_pserver(0, LIST(commands[i], "--help"));
        assert_contains(overview, commands[i]);
        assert_contains(help, text_of("Usage: pserver %s", commands[i]));
        assert_string_equal(run_pserver(0, LIST("help", commands[i])), help);
        assert_string_equal(run_pserver(0, LIST(commands[i], "--nonsense", "-h")), help);
    }
    assert_string_equal(run_pserver(EXIT_USAGE, LIST(NULL)), overview);
    assert_contains(run_pserver(EXIT_USAGE, LIST("sreve")), "no command 'sreve'");
    assert_string_equal(run_pserver(0, LIST("--version")), "pserver " PS_VERSION "\n");
}

static void flags_may_be_spelled_in_several_ways(void **state)
{
    (void)state;
    const struct {
        const char *const *flags;
        uint64_t bytes;
    } cases[] = {
        {LIST("--pin_budget=4096"), 4096},
        {LIST("--pin-budget", "2MiB"), 2 * MIB},
        {LIST("-pin_budget=1.5 g", "--use-gpu", "False"), 3 * GIB / 2},
        {LIST("--pin_budget=1", "--use_gpu=0", "--PIN_BUDGET=100MB"), 100000000},
    };
    struct fixture server = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fixture_start(&server, cases[i].flags);
        assert_int_equal(stat_of(&server, "memory.pin_budget_bytes"), cases[i].bytes);
        fixture_stop(&server);
    }
}

static void a_bad_flag_is_named_and_nothing_is_created(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"--port=65536", "--port is '65536', expected a whole number from 0 to 65535"},
        {"--port=-1", "--port is '-1'"},
        {"--port=80x", "--port is '80x'"},
        {"--port=", "--port is ''"},
        {"--port", "--port has no value"},
        {"--threads=0", "from 1 to"},
        {"--threads=1.5", "whole number"},
        {"--keep_checkpoints=0", "from 1 to"},
        {"--checkpoint_interval=-1", "seconds"},
        {"--checkpoint_interval=nan", "seconds"},
        {"--checkpoint_interval=5m", "seconds"},
        {"--pin_budget=-1", "a size such as"},
        {"--pin_budget=1 parsec", "a size such as"},
        {"--pin_budget=1e30", "a size such as"},
        {"--use_gpu=maybe", "false|true|auto"},
        {"--data_dir=", "--data_dir is ''"},
        {"--prot=1", "no flag --prot"},
        {"--token=secret", "--token_file"},
        {"stray", "'stray'"},
    };
    struct fixture server = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *refusal = fixture_refuses_to_start(&server, LIST(cases[i][0]), EXIT_USAGE);
        assert_contains(refusal, cases[i][1]);
        assert_contains(refusal, "pserver serve --help");
        assert_null(strstr(refusal, "secret"));
    }
    assert_int_equal(access(server.data_dir, F_OK), -1);
}

static void the_default_store_and_admin_port_follow_the_port(void **state)
{
    (void)state;
    unsigned below = free_port(), port = free_port();
    while (port != below + 1) below = port, port = free_port();
    const char *const *flags = LIST(text_of("--port=%u", port));
    struct fixture server = {0};
    assert_true(try_to_serve(&server, flags));
    const char *log = process_output(&server.process);
    assert_contains(log, text_of("/state/pserver/%u: new", port));
    assert_contains(log, text_of("listening on 127.0.0.1:%u, admin at http://127.0.0.1:%u", port, below));
    fixture_stop(&server);

    server.environment = LIST("XDG_STATE_HOME=", text_of("HOME=%s", scratch_path("home")));
    assert_true(try_to_serve(&server, flags));
    assert_contains(process_output(&server.process), text_of("/home/.local/state/pserver/%u: new", port));
    fixture_stop(&server);

    server.environment = LIST("XDG_STATE_HOME=relative", "HOME=");
    assert_false(try_to_serve(&server, flags));
    assert_contains(process_output(&server.process), "give --data_dir");
    assert_int_equal(process_wait(&server.process), EXIT_USAGE);
}

static void only_the_last_component_of_the_data_dir_is_created(void **state)
{
    (void)state;
    struct fixture server = {.data_dir = scratch_path("unmounted/store")};
    assert_contains(fixture_refuses_to_start(&server, NULL, 1), "the folder above it does not exist");
    assert_int_equal(access(scratch_path("unmounted"), F_OK), -1);
    write_file(scratch_path("unmounted"), "", 0);
    assert_contains(fixture_refuses_to_start(&server, NULL, 1), "Not a directory");
    server.data_dir = scratch_path("with a slash/");
    fixture_start(&server, NULL);
    assert_int_equal(access(store_path(&server, "data.mdb"), F_OK), 0);
}

static void a_busy_port_is_named_with_the_reason(void **state)
{
    (void)state;
    struct fixture first = {0};
    fixture_start(&first, NULL);
    struct fixture second = {.port = first.port, .data_dir = scratch_path("second")};
    struct fixture third = {.http_port = first.http_port};
    assert_contains(fixture_refuses_to_start(&second, NULL, 1),
                    text_of("127.0.0.1:%u: Address already in use. Give another --port", first.port));
    assert_contains(
        fixture_refuses_to_start(&third, NULL, 1),
        text_of("127.0.0.1:%u: Address already in use. Give another --http_port", first.http_port));
}

static unsigned port_after(const char *log, const char *words)
{
    assert_contains(log, words);
    return (unsigned)strtoul(strstr(log, words) + strlen(words), NULL, 10);
}

static void port_zero_reports_its_choice(void **state)
{
    (void)state;
    assert_contains(run_pserver(EXIT_USAGE, LIST("serve", "--port=0")), "needs --data_dir");
    struct fixture server = {0};
    fixture_start(&server, LIST("--port=0", "--http_port=0"));
    const char *log = process_output(&server.process);
    server.address = text_of("127.0.0.1:%u", port_after(log, "listening on 127.0.0.1:"));
    server.http_port = port_after(log, "http://127.0.0.1:");
    struct workload workload = workload_new(100, ps_sgd(0.1));
    workload_train(&workload, &server, 1);
    assert_int_equal(stat_of(&server, "step"), 1);
}

/* An address reserved for documentation, which no machine has: even a broken guard could not bind it. */
static void an_address_other_than_loopback_needs_a_token(void **state)
{
    (void)state;
    struct fixture server = {0};
    assert_contains(fixture_refuses_to_start(&server, LIST("--host=192.0.2.1"), EXIT_USAGE),
                    "--host 192.0.2.1 can be reached from other machines, so it needs a token");
    assert_contains(fixture_refuses_to_start(&server, LIST("--http_host=[2001:db8::1]"), EXIT_USAGE),
                    "--http_host [2001:db8::1] can be reached");
}

static void a_token_file_may_come_from_any_editor(void **state)
{
    (void)state;
    static const char *const forms[] = {"two words", "two words\n", "two words\r\n",
                                        "\xef\xbb\xbftwo words\r\n", " \ttwo words  \n\n"};
    struct fixture server = {.environment = LIST("PSERVER_TOKEN=overridden")};
    const char *path = scratch_path("token");
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        write_file(path, forms[i], strlen(forms[i]));
        fixture_start(&server, LIST("--token_file", path));
        assert_int_equal(
            http_request(&server, "GET", "/stats", "Authorization: Bearer two words\r\n", NULL).status, 200);
        assert_int_equal(
            http_request(&server, "GET", "/stats", "Authorization: Bearer overridden\r\n", NULL).status, 401);
        assert_null(strstr(process_output(&server.process), "two words"));
        fixture_stop(&server);
    }
}

static void a_token_file_without_one_token_is_refused(void **state)
{
    (void)state;
    const char *const cases[][2] = {{"", "empty"},
                                    {"\xef\xbb\xbf \r\n", "empty"},
                                    {"one\ntwo\n", "line break"},
                                    {text_of("%09000d", 1), "too long"}};
    struct fixture server = {0};
    const char *path = scratch_path("token");
    assert_contains(fixture_refuses_to_start(&server, LIST("--token_file", path), 1), path);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_file(path, cases[i][0], strlen(cases[i][0]));
        assert_contains(fixture_refuses_to_start(&server, LIST("--token_file", path), EXIT_USAGE),
                        cases[i][1]);
    }
}

static const char *first_line(const struct fixture *server)
{
    const char *log = process_output(&server->process);
    return text_of("%.*s", (int)strcspn(log, "\n"), log);
}

static void the_first_log_line_says_which_store_and_where_it_stands(void **state)
{
    (void)state;
    struct fixture server = {.data_dir = scratch_path("./store/")};
    fixture_start(&server, LIST("--use_gpu=auto", "--gpu_id=77"));
    const char *path = realpath(server.data_dir, scratch_memory(PATH_MAX));
    assert_contains(first_line(&server), text_of("store %s: new, mode async, back end cpu", path));
    struct workload workload = workload_new(100, ps_sgd(0.1));
    workload_train(&workload, &server, 3);
    fixture_stop(&server);
    fixture_start(&server, NULL);
    assert_contains(first_line(&server), text_of("store %s: resumed at step 3, mode async", path));
}

static void verify_lists_the_checkpoints_that_restore_takes(void **state)
{
    (void)state;
    struct workload workload = workload_new(100, ps_adam(0.1));
    struct fixture server = {0};
    fixture_start(&server, LIST("--checkpoint_interval=0"));
    workload_train(&workload, &server, 17);
    fixture_stop(&server);
    const char *folder = server.data_dir, *listing = run_pserver(0, LIST("verify", folder));
    assert_contains(listing, text_of("%10d  %12d  20", 2, 17));
    assert_contains(listing, "intact");
    assert_contains(run_pserver(EXIT_USAGE, LIST("restore", folder)), "--checkpoint N");
    assert_contains(run_pserver(1, LIST("restore", "--checkpoint=9", folder)), "no checkpoint 9");
    assert_contains(run_pserver(0, LIST("restore", folder, "--checkpoint", "1")), "resumes at step 0");
    assert_contains(run_pserver(0, LIST("verify", folder)), "kept from before a reset or restore");
    fixture_start(&server, NULL);
    assert_int_equal(workload_check(&workload, &server), 0);
}

static void offline_commands_make_no_store(void **state)
{
    (void)state;
    assert_contains(run_pserver(EXIT_USAGE, LIST("verify")), "DATA_DIR");
    assert_contains(run_pserver(1, LIST("verify", scratch_path("absent"))), "there is no folder");
    assert_contains(run_pserver(1, LIST("restore", "--checkpoint=1", scratch_path("."))), "holds no store");
    assert_true(access(scratch_path("absent"), F_OK) != 0 && access(scratch_path("lock"), F_OK) != 0);
}

static void a_start_that_fails_makes_no_store_and_says_which_flag_is_wrong(void **state)
{
    (void)state;
    struct fixture running = {0}, server = {0};
    fixture_start(&running, NULL);
    const char *const cases[][2] = {
        {text_of("--http_port=%u", running.port), "Address already in use"},
        {"--host=localhost:3000", "goes in --port"},
        {"--save_dir=~/models", "did not expand"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_contains(fixture_refuses_to_start(&server, LIST(cases[i][0]), i ? 2 : 1), cases[i][1]);
        assert_int_equal(access(server.data_dir, F_OK), -1);
    }
    assert_contains(fixture_refuses_to_start(&server, LIST("--save_dir", scratch_path("no/such")), 1),
                    "last component");
    assert_contains(fixture_refuses_to_start(&server, LIST("--save_dir=/proc"), 1), "cannot write in");
    fixture_start(&server, LIST("--data_dir", text_of("%s\r", scratch_path("windows"))));
    assert_int_equal(access(scratch_path("windows/store.json"), F_OK), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_command_has_help),
        TEST(flags_may_be_spelled_in_several_ways),
        TEST(a_bad_flag_is_named_and_nothing_is_created),
        TEST(the_default_store_and_admin_port_follow_the_port),
        TEST(only_the_last_component_of_the_data_dir_is_created),
        TEST(a_busy_port_is_named_with_the_reason),
        TEST(port_zero_reports_its_choice),
        TEST(an_address_other_than_loopback_needs_a_token),
        TEST(a_token_file_may_come_from_any_editor),
        TEST(a_token_file_without_one_token_is_refused),
        TEST(the_first_log_line_says_which_store_and_where_it_stands),
        TEST(verify_lists_the_checkpoints_that_restore_takes),
        TEST(offline_commands_make_no_store),
        TEST(a_start_that_fails_makes_no_store_and_says_which_flag_is_wrong),
    };
    return cmocka_run_group_tests_name("command line", tests, NULL, NULL);
}
