/* Who may use the ports, and where a request may write. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/error.h"
#include "common/wire/token.h"
#include "tests/support/crew.h"
#include "tests/support/model_file.h"
#include "tests/support/proxy.h"

#define TOKEN "correct horse battery"
#define BEARER "Authorization: Bearer " TOKEN "\r\n"

static const ps_options with_token = {sizeof with_token, .token = TOKEN};
static const char *const token_environment[] = {"PSERVER_TOKEN=" TOKEN, NULL};

static ps_status try_connect(const char *address, ps_options options, ps_error *err)
{
    ps_client *client;
    options.size = sizeof options;
    ps_status status = ps_connect(address, &options, &client, err);
    ps_close(client);
    return status;
}

static int status_of(const struct fixture *server, const char *method, const char *path, const char *headers)
{
    return http_request(server, method, path, headers, NULL).status;
}

static void trainers_need_the_token_from_an_option_a_file_or_the_environment(void **state)
{
    (void)state;
    struct fixture server = {0};
    const char *file = scratch_path("token"), from_notepad[] = "\xef\xbb\xbf" TOKEN "\r\n";
    write_file(file, from_notepad, strlen(from_notepad));
    fixture_start(&server, LIST("--token_file", file));
    assert_status(try_connect(server.address, (ps_options){0}, &err), PS_DENIED, "set PSERVER_TOKEN");
    const char *const wrong[] = {"correct", TOKEN "s", "Correct horse battery"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_status(try_connect(server.address, (ps_options){.token = wrong[i]}, &err), PS_DENIED,
                      "token is wrong");
    /* A lasting error is not retried. */
    assert_contains(http_request(&server, "GET", "/stats", BEARER, NULL).body, "\"refused_connections\": 3,");
    assert_ok(try_connect(server.address, with_token, &err));
    assert_ok(try_connect(server.address, (ps_options){.token_file = file}, &err));
    assert_status(try_connect(server.address, (ps_options){.token_file = scratch_path("absent")}, &err),
                  PS_IO, "absent");
    assert_status(try_connect(server.address, (ps_options){.token = " \n"}, &err), PS_INVALID, "empty");
    assert_status(try_connect(server.address, (ps_options){.token = "two\nlines"}, &err), PS_INVALID,
                  "line break");
    setenv("PSERVER_TOKEN", TOKEN "\n", 1);
    assert_ok(try_connect(server.address, (ps_options){0}, &err));
    assert_null(strstr(process_output(&server.process), "horse"));
}

static void every_route_but_the_probes_needs_the_token(void **state)
{
    (void)state;
    struct fixture server = {.environment = token_environment};
    struct tally *tally = TALLY(3);
    ps_client *client = tally_serve(tally, &server, &with_token);
    tally_train(tally, client, 1);
    const char *const routes[][2] = {{"GET", "/stats"},
                                     {"GET", "/layer_stats"},
                                     {"POST", "/checkpoint"},
                                     {"POST", "/save_model"},
                                     {"POST", "/reset"},
                                     {"GET", "/absent"},
                                     {"POST", "/healthz/../reset"},
                                     {"GET", "/stats?token=correct%20horse%20battery"}};
    const char *const wrong[] = {NULL, "Authorization: Bearer \r\n", "Authorization: Bearer correct\r\n",
                                 "Authorization: Bearer " TOKEN "s\r\n",
                                 "Authorization: Basic " TOKEN "\r\n"};
    for (size_t i = 0; i < COUNT_OF(routes) * COUNT_OF(wrong); i++) {
        const char *const *route = routes[i / COUNT_OF(wrong)];
        struct http_answer answer =
            http_request(&server, route[0], route[1], wrong[i % COUNT_OF(wrong)], NULL);
        assert_int_equal(answer.status, 401);
        assert_contains(answer.head, "WWW-Authenticate: Bearer");
        assert_contains(answer.body, "\"denied\"");
    }
    assert_int_equal(tally_read(tally, client), 1);
    assert_int_equal(status_of(&server, "GET", "/healthz", NULL), 200);
    assert_int_equal(status_of(&server, "GET", "/readyz", NULL), 200);
    assert_int_equal(status_of(&server, "POST", "/checkpoint", BEARER), 200);
    assert_int_equal(status_of(&server, "GET", "/stats", "authorization: bearer  " TOKEN " \r\n"), 200);
    ps_close(client);
}

static ps_status be_denied(void *address, size_t member, ps_error *err)
{
    (void)member;
    ps_status status = try_connect(address, with_token, err);
    if (status == PS_DENIED && strstr(err->text, "cannot prove")) return PS_OK;
    return ps_fail(err, PS_DAMAGED, "connecting gave %s, expected a denial", ps_status_name(status));
}

static void a_server_that_cannot_prove_the_token_is_refused(void **state)
{
    (void)state;
    struct fixture open_server = {0};
    fixture_start(&open_server, NULL);
    assert_status(try_connect(open_server.address, with_token, &err), PS_DENIED, "this server has none");

    /* This one hands the client's own proof back. */
    raw_force_tcp();
    unsigned port;
    int listener = raw_listen(&port);
    struct crew *client = crew_start(1, be_denied, (void *)text_of("127.0.0.1:%u", port));
    int fd = accept(listener, NULL, NULL);
    Wire__Challenge challenge = WIRE__CHALLENGE__INIT;
    challenge.nonce = ((Wire__Hello *)raw_receive(fd, FRAME_HELLO, &wire__hello__descriptor, NULL))->nonce;
    challenge.needs_token = true;
    raw_send(fd, raw_encode((struct frame){.kind = FRAME_REPLY}, &challenge));
    Wire__Welcome welcome = WIRE__WELCOME__INIT;
    welcome.proof = ((Wire__Login *)raw_receive(fd, FRAME_LOGIN, &wire__login__descriptor, NULL))->proof;
    welcome.store_id = challenge.nonce;
    raw_send(fd, raw_encode((struct frame){.kind = FRAME_REPLY}, &welcome));
    size_t sent_afterwards = raw_drain(fd).size;
    crew_finish(client);
    assert_int_equal(sent_afterwards, 0);
    close(listener);
    raw_restore_transport();
}

static void the_token_never_crosses_the_wire_and_a_replay_fails(void **state)
{
    (void)state;
    struct fixture server = {.environment = token_environment};
    fixture_start(&server, NULL);
    struct proxy *proxy = proxy_start(&server);
    assert_ok(try_connect(proxy_address(proxy), with_token, &err));
    struct raw_bytes sent = proxy_transcript(proxy, TO_SERVER), received = proxy_transcript(proxy, TO_CLIENT);
    proxy_stop(proxy);
    assert_true(sent.size > PROOF_BYTES && received.size > PROOF_BYTES);
    assert_null(memmem(sent.data, sent.size, "horse", 5));
    assert_null(memmem(received.data, received.size, "horse", 5));

    int fd = dial_loopback(server.port);
    raw_send(fd, sent);
    raw_receive(fd, FRAME_REPLY, &wire__challenge__descriptor, NULL);
    raw_expect_error(fd, PS_DENIED, "token is wrong");
    assert_int_equal(raw_drain(fd).size, 0);

    fd = dial_loopback(server.port);
    raw_send(fd, raw_hello(PROTOCOL_VERSION));
    raw_send(fd, raw_login());
    raw_receive(fd, FRAME_REPLY, &wire__challenge__descriptor, NULL);
    raw_expect_error(fd, PS_DENIED, "token is wrong");
    close(fd);
}

static void a_web_page_from_elsewhere_cannot_use_the_admin_port(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(3);
    ps_client *client = tally_serve(tally, &server, NULL);
    unsigned port = server.http_port;
    const char *const foreign[] = {
        "Host: page.example",
        text_of("Host: page.example:%u\r\nOrigin: http://page.example:%u", port, port),
        "Host: localhost.page.example",
        "Host: 127.0.0.1.page.example",
        "Host: localhost@page.example",
        "Origin: http://page.example",
        "Origin: null",
        "Origin: http://localhost",
        text_of("Origin: http://localhost:%u", server.port),
        text_of("origin: http://localhost:%u.page.example", port),
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site"};
    for (size_t i = 0; i < COUNT_OF(foreign); i++) {
        const char *headers = text_of("%s\r\n", foreign[i]);
        if (strncmp(headers, "Host", 4) != 0) headers = text_of("Host: localhost:%u\r\n%s", port, headers);
        assert_int_equal(status_of(&server, "POST", "/reset", headers), 403);
        struct http_answer answer = http_request(&server, "GET", "/layer_stats", headers, NULL);
        assert_contains(answer.body, "\"denied\"");
        assert_null(strcasestr(answer.head, "Access-Control"));
    }
    assert_int_equal(stat_of(&server, "parameters"), 1);
    const char *const own[] = {
        "Host: 127.0.0.1", "Host: [::1]:9000", "Host: LOCALHOST.:9000", "Sec-Fetch-Site: none",
        "Host: localhost:9000\r\nOrigin: http://localhost:9000\r\nSec-Fetch-Site: same-origin"};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        assert_int_equal(status_of(&server, "POST", "/checkpoint", text_of("%s\r\n", own[i])), 200);
    ps_close(client);
}

static int save_as(const struct fixture *server, const char *path, bool overwrite)
{
    const char *body = text_of("{\"path\": \"%s\", \"overwrite\": %s}", path, overwrite ? "true" : "false");
    return http_request(server, "POST", "/save_model", NULL, body).status;
}

static void saves_cannot_leave_the_save_dir(void **state)
{
    (void)state;
    struct fixture server = {0};
    struct tally *tally = TALLY(3);
    const char *yard = scratch_path("yard"), *saves = scratch_path("yard/saves"),
               *outside = scratch_path("yard/outside");
    assert_int_equal(mkdir(yard, 0700), 0);
    fixture_start(&server, LIST("--save_dir", saves));
    ps_close(tally_join(tally, server.address, NULL));
    assert_true(mkdir(outside, 0700) == 0 && mkdir(text_of("%s/a", saves), 0700) == 0 &&
                mkdir(text_of("%s/a/b", saves), 0700) == 0);
    write_file(text_of("%s/model.safetensors", outside), "precious", 8);
    const char *const links[][2] = {{"link", outside},
                                    {"a/link", "../../outside"},
                                    {"a/b/link", outside},
                                    {"dangling", "../outside/new"},
                                    {"a/model.safetensors", "../../outside/model.safetensors"},
                                    {"a/b/model.safetensors", "../../../outside/new"}};
    for (size_t i = 0; i < COUNT_OF(links); i++)
        assert_int_equal(symlink(links[i][1], text_of("%s/%s", saves, links[i][0])), 0);

    const char *const escapes[] = {"..",
                                   "../outside",
                                   " ../outside",
                                   "a/../../outside",
                                   "a/..",
                                   "./..//outside/",
                                   "\\u002e\\u002e\\/outside",
                                   outside,
                                   text_of(" %s", outside),
                                   "",
                                   ".",
                                   "a\\u0000/../..",
                                   "link",
                                   "link/",
                                   "link/.",
                                   "link/new",
                                   "a/link",
                                   "a/link/new/deeper",
                                   "a/b/link",
                                   "dangling"};
    for (size_t i = 0; i < COUNT_OF(escapes); i++)
        if (save_as(&server, escapes[i], true) != 400) fail_msg("the path '%s' was not refused", escapes[i]);

    /* These are plain names, and a link in the file's place is replaced rather than followed. */
    assert_int_equal(save_as(&server, "a", false), 409);
    assert_int_equal(save_as(&server, "a/b", false), 409);
    const char *const inside[] = {
        "%2e%2e%2foutside", "%2e%2e/outside", "..\\u2215outside", "...", "a", "a/b"};
    for (size_t i = 0; i < COUNT_OF(inside); i++) assert_int_equal(save_as(&server, inside[i], true), 200);
    assert_int_equal(model_file_step(text_of("%s/%%2e%%2e/outside", saves), tally), 0);
    assert_int_equal(model_file_step(text_of("%s/a", saves), tally), 0);
    assert_string_equal(model_folder_listing(yard), "outside saves");
    assert_string_equal(model_folder_listing(outside), "model.safetensors");
    assert_string_equal(read_file(text_of("%s/model.safetensors", outside), NULL), "precious");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(trainers_need_the_token_from_an_option_a_file_or_the_environment),
        TEST(every_route_but_the_probes_needs_the_token),
        TEST(a_server_that_cannot_prove_the_token_is_refused),
        TEST(the_token_never_crosses_the_wire_and_a_replay_fails),
        TEST(a_web_page_from_elsewhere_cannot_use_the_admin_port),
        TEST(saves_cannot_leave_the_save_dir),
    };
    return cmocka_run_group_tests_name("access", tests, NULL, NULL);
}
