#include "tests/support/fixture.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/array.h"

void check_status(ps_status got, const ps_error *err, ps_status expected, const char *part, const char *file,
                  int line)
{
    if (got != expected || (got && err->code != got)) {
        print_error("got %s (%s), expected %s\n", ps_status_name(got), err->text, ps_status_name(expected));
        _fail(file, line);
    }
    check_contains(err->text, part, file, line);
}

static struct sockaddr_in loopback(unsigned port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

/* Each test program has a range of its own, so that two that run at once seldom meet. */
unsigned free_port(void)
{
    enum { FIRST = 21000, RANGES = 230, RANGE = 50 };
    static unsigned taken;
    for (unsigned tries = 0; tries < RANGES * RANGE; tries++) {
        unsigned port =
            FIRST + ((unsigned)getpid() % RANGES + tries / RANGE) % RANGES * RANGE + taken++ % RANGE;
        struct sockaddr_in address = loopback(port);
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        bool is_free = bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
        close(fd);
        if (is_free) return port;
    }
    fail_msg("no port is free");
    return 0;
}

int dial_loopback(unsigned port)
{
    struct sockaddr_in address = loopback(port);
    struct timeval limit = {.tv_sec = 60};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static void launch(struct fixture *server, const char *const *flags)
{
    if (!server->program) server->program = built("bin/pserver");
    if (!server->port) server->port = free_port();
    if (!server->http_port) server->http_port = free_port();
    if (!server->data_dir) server->data_dir = scratch_path(text_of("store-%u", server->port));
    server->address = text_of("127.0.0.1:%u", server->port);
    const char *argv[32] = {server->program,
                            "serve",
                            text_of("--port=%u", server->port),
                            text_of("--http_port=%u", server->http_port),
                            text_of("--data_dir=%s", server->data_dir),
                            "--use_gpu=false"}; /* A later flag wins. */
    for (size_t at = 6; flags && *flags; flags++) argv[at++] = *flags;
    process_start(&server->process, argv, server->environment);
}

static bool is_listening(const struct fixture *server)
{
    bool ended = process_has_ended(&server->process);
    const char *output = process_output(&server->process);
    if (ended) fail_msg("the server did not start: %s", output);
    return strstr(output, "listening on") != NULL;
}

void fixture_start(struct fixture *server, const char *const *flags)
{
    launch(server, flags);
    EVENTUALLY(is_listening(server));
}

const char *fixture_refuses_to_start(struct fixture *server, const char *const *flags, int exit_code)
{
    launch(server, flags);
    EVENTUALLY(process_has_ended(&server->process) ||
               strstr(process_output(&server->process), "listening on"));
    if (!process_has_ended(&server->process))
        fail_msg("the server started: %s", process_output(&server->process));
    assert_int_equal(process_wait(&server->process), exit_code);
    return process_output(&server->process);
}

static void end_with(struct fixture *server, int signal, int exit_code)
{
    assert_true(server->process.pid > 0);
    assert_int_equal(kill(server->process.pid, signal), 0);
    int code = process_wait(&server->process);
    if (code != exit_code) fail_msg("the server ended with %d: %s", code, process_output(&server->process));
}

void fixture_stop(struct fixture *server)
{
    end_with(server, SIGTERM, 0);
}

void fixture_kill(struct fixture *server)
{
    end_with(server, SIGKILL, 128 + SIGKILL);
}

ps_client *fixture_connect(const struct fixture *server, const ps_options *options)
{
    ps_client *client;
    assert_ok(ps_connect(server->address, options, &client, &err));
    return client;
}

struct http_answer http_request(const struct fixture *server, const char *method, const char *path,
                                const char *headers, const char *body)
{
    bool has_host = headers && strcasestr(headers, "Host:");
    const char *request =
        text_of("%s %s HTTP/1.1\r\n%s%sConnection: close\r\nContent-Length: %zu\r\n\r\n%s", method, path,
                has_host ? "" : text_of("Host: localhost:%u\r\n", server->http_port), headers ? headers : "",
                body ? strlen(body) : 0, body ? body : "");
    int fd = dial_loopback(server->http_port);
    send(fd, request, strlen(request), MSG_NOSIGNAL); /* The server may answer before it has read it all. */
    ARRAY(char) all = {0};
    for (ssize_t got = 1; got > 0; all.count += got > 0 ? (size_t)got : 0) {
        assert_true(array_reserve(&all, 65536));
        got = recv(fd, all.items + all.count, 65536, 0);
    }
    close(fd);
    const char *text = text_of("%.*s", (int)all.count, all.items), *gap = strstr(text, "\r\n\r\n");
    array_free(&all);
    assert_non_null(gap);
    return (struct http_answer){(int)strtol(text + strlen("HTTP/1.1 "), NULL, 10),
                                text_of("%.*s", (int)(gap - text), text), gap + 4};
}

json_t *http_json(const struct fixture *server, const char *method, const char *path, const char *body)
{
    struct http_answer answer = http_request(server, method, path, NULL, body);
    if (answer.status != 200) fail_msg("%s %s gave %d: %s", method, path, answer.status, answer.body);
    json_t *json = json_loads(answer.body, 0, NULL);
    assert_non_null(json);
    return json;
}

double stat_of(const struct fixture *server, const char *path)
{
    json_t *stats = http_json(server, "GET", "/stats", NULL), *value = stats;
    char *rest = (char *)text_of("%s", path);
    for (char *key; (key = strsep(&rest, "."));) value = json_object_get(value, key);
    if (!json_is_number(value)) fail_msg("/stats has no number at %s", path);
    double number = json_number_value(value);
    json_decref(stats);
    return number;
}

uint64_t random_next(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return *seed >> 32;
}

void random_fill(uint64_t *seed, float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] = (float)((double)(random_next(seed) >> 8) + 0.5 - 0x1p23) * 0x1p-23f;
}

float *random_floats(uint64_t *seed, size_t count)
{
    float *values = scratch_memory(count * sizeof *values);
    random_fill(seed, values, count);
    return values;
}
