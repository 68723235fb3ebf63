/* The shared-memory transport and ps_allocate, with clients that behave and clients that do not. */
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <math.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/client.h"
#include "common/wire/rings.h"
#include "common/wire/shared_file.h"
#include "common/wire/wire.pb-c.h"
#include "tests/support/fixture.h"

enum { COUNT = 700001, BYTES = COUNT * sizeof(float) };

/* "w" starts at zero, and each push subtracts its gradient. */
static ps_client *start(struct fixture *server, const ps_options *options)
{
    fixture_start(server, LIST("--enable_parallel_vector=100000", "--checkpoint_interval=0"));
    ps_client *client = fixture_connect(server, options);
    ps_optimizer sgd = ps_sgd(1);
    ps_parameter parameter = {
        .name = "w", .values = scratch_memory(BYTES), .count = COUNT, .optimizer = &sgd};
    assert_ok(ps_init(client, &parameter, 1, NULL, &err));
    return client;
}

static float *fill(float *values, float factor)
{
    for (size_t i = 0; i < COUNT; i++) values[i] = factor * (float)(i % 101);
    return values;
}

static void assert_filled(const float *values, float factor)
{
    for (size_t i = 0; i < COUNT; i++)
        if (values[i] != factor * (float)(i % 101))
            fail_msg("element %zu is %g, with a factor of %g", i, values[i], factor);
}

static float *allocate(ps_client *client)
{
    void *memory;
    assert_ok(ps_allocate(client, BYTES, &memory, &err));
    return memory;
}

static ps_status step(ps_client *client, const float *gradient, float *weights, ps_error *err)
{
    return ps_push_pull(client, &(ps_gradient){"w", gradient, COUNT, PS_FLOAT32}, gradient != NULL,
                        &(ps_tensor){"w", weights, COUNT, PS_FLOAT32}, weights != NULL, NULL, err);
}

static void assert_model_is(const struct fixture *server, float factor)
{
    ps_client *client = fixture_connect(server, NULL);
    float *weights = scratch_memory(BYTES);
    assert_ok(step(client, NULL, weights, &err));
    assert_filled(weights, factor);
    ps_close(client);
}

static struct transport *transport_of(ps_client *client)
{
    return &client->pipeline.session.stream.transport;
}

/* The start of a process's first mapping of that name, or 0. */
static uintptr_t mapping_of(pid_t pid, const char *name)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/maps", (int)pid);
    FILE *maps = fopen(line, "re");
    assert_non_null(maps);
    uintptr_t start = 0;
    while (!start && fgets(line, sizeof line, maps))
        if (strstr(line, name)) start = strtoull(line, NULL, 16);
    fclose(maps);
    return start;
}

static int open_files(pid_t pid)
{
    DIR *folder = opendir(text_of("/proc/%d/fd", (int)pid));
    assert_non_null(folder);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void assert_connects_over(const struct fixture *server, const ps_options *options,
                                 const char *transport)
{
    ps_client *client = fixture_connect(server, options);
    assert_string_equal(ps_transport(client), transport);
    ps_close(client);
}

static void a_local_client_uses_shared_memory_unless_told_not_to(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(start(&server, NULL));
    ps_options options = PS_OPTIONS_INIT;
    options.tcp_only = true;
    assert_connects_over(&server, NULL, "shm");
    assert_connects_over(&server, &options, "tcp");
    setenv("PSERVER_TRANSPORT", " TCP\r\n", 1);
    assert_connects_over(&server, NULL, "tcp");
    setenv("PSERVER_TRANSPORT", "rdma", 1);
    ps_client *client;
    assert_status(ps_connect(server.address, NULL, &client, &err), PS_INVALID, "PSERVER_TRANSPORT is 'rdma'");
    unsetenv("PSERVER_TRANSPORT");
}

enum { CHILD_SKIPS = 77 };

/* Exits with 0 if it trains a step over TCP, with buffers from the library. */
static _Noreturn void train_over_tcp(const char *address)
{
    ps_client *client;
    void *gradient;
    bool trained = !ps_connect(address, NULL, &client, NULL) &&
                   !ps_allocate(client, BYTES, &gradient, NULL) &&
                   !step(client, fill(gradient, 1), NULL, NULL) && strcmp(ps_transport(client), "tcp") == 0;
    _exit(!trained);
}

static int exit_code_of(pid_t child)
{
    int outcome;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    return WIFEXITED(outcome) ? WEXITSTATUS(outcome) : -1;
}

static void a_client_that_may_not_make_files_stays_on_tcp_and_gets_no_signal(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(start(&server, NULL));
    pid_t child = fork();
    if (child == 0 && setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096}) == 0)
        train_over_tcp(server.address);
    if (child == 0) _exit(1);
    assert_int_equal(exit_code_of(child), 0);
    assert_model_is(&server, -1);
}

static _Noreturn void forward(int listener, int server)
{
    struct pollfd ends[] = {{.fd = accept(listener, NULL, NULL), .events = POLLIN},
                            {.fd = server, .events = POLLIN}};
    for (char data[65536]; poll(ends, 2, 60000) > 0;) {
        int from = ends[0].revents ? 0 : 1;
        ssize_t got = read(ends[from].fd, data, sizeof data);
        if (got <= 0 || send(ends[!from].fd, data, (size_t)got, MSG_NOSIGNAL) != got) break;
    }
    _exit(0);
}

/* As in a container: the server's port is forwarded into a network namespace that cannot see its socket. */
static _Noreturn void train_in_a_namespace(int server)
{
    if (unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) _exit(CHILD_SKIPS);
    struct sockaddr_in address = {AF_INET, htons(DEFAULT_PORT), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (ioctl(listener, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) != 0)
        _exit(CHILD_SKIPS);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0 || listen(listener, 1) != 0)
        _exit(1);
    if (fork() == 0) forward(listener, server);
    train_over_tcp("127.0.0.1");
}

static void a_client_in_another_container_stays_on_tcp(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(start(&server, NULL));
    int connection = dial_loopback(server.port);
    pid_t child = fork();
    if (child == 0) train_in_a_namespace(connection);
    close(connection);
    int code = exit_code_of(child);
    if (code == CHILD_SKIPS) print_message("skipped: this user cannot make a network namespace\n");
    if (code == CHILD_SKIPS) skip();
    assert_int_equal(code, 0);
    assert_model_is(&server, -1);
}

static void allocated_buffers_train_like_any_others(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server, NULL);
    float *buffers[] = {NULL, allocate(client), allocate(client), scratch_memory(BYTES)};
    assert_filled(buffers[1], 0);
    float total = 0;
    for (size_t from = 0; from < COUNT_OF(buffers); from++) {
        for (size_t to = 0; to < COUNT_OF(buffers); to++) {
            if (buffers[to]) fill(buffers[to], 1e6f);
            if (buffers[from]) total += fill(buffers[from], (float)(1 + to))[1];
            assert_ok(step(client, buffers[from], buffers[to], &err));
            if (buffers[to]) assert_filled(buffers[to], -total);
            if (buffers[from] && from != to) assert_filled(buffers[from], (float)(1 + to));
        }
    }
    assert_true(mapping_of(server.process.pid, "pserver-heap"));

    fill(buffers[1], 1)[COUNT - 1] = NAN;
    assert_status(step(client, buffers[1], buffers[2], &err), PS_BAD_VALUE, "element 700000 is NaN");
    fixture_stop(&server);
    fixture_start(&server, NULL);
    assert_ok(step(client, fill(buffers[1], 1), buffers[2], &err));
    assert_filled(buffers[2], -total - 1);
    assert_true(mapping_of(server.process.pid, "pserver-heap"));
    ps_close(client);
}

/* A durable push is applied, and then waits for a checkpoint that fails. A crash there would have it resent.
 */
static void a_gradient_is_not_overwritten_before_its_push_is_acknowledged(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server, NULL);
    assert_int_equal(prlimit(server.process.pid, RLIMIT_FSIZE, &(struct rlimit){8192, 8192}, NULL), 0);
    ps_push_options options = PS_PUSH_OPTIONS_INIT;
    options.durable = true;
    float *buffer;
    assert_ok(ps_allocate(client, 3 * (size_t)BYTES, (void **)&buffer, &err));
    ps_gradient gradient = {"w", fill(buffer + COUNT, 1), COUNT, PS_FLOAT32};
    static const size_t overlapping[] = {1, COUNT, 2 * COUNT - 1};
    for (size_t i = 0; i < COUNT_OF(overlapping); i++) {
        ps_tensor tensor = {"w", buffer + overlapping[i], COUNT, PS_FLOAT32};
        assert_status(ps_push_pull(client, &gradient, 1, &tensor, 1, &options, &err), PS_IO, "was applied");
        assert_filled(buffer + COUNT, 1);
    }
    ps_close(client);
}

/* Sizes on each side of every threshold, in an order that makes the staging area wrap, fill and drain. */
static void pipelined_requests_of_every_size_and_form_come_back_right(void **state)
{
    (void)state;
    enum { REQUESTS = 60, LARGEST = STAGING_BYTES / 8 + 1 };
    static const size_t counts[] = {1, 2047, 2049, 40001, 700001, STAGING_BYTES / 8 - 100000, LARGEST};
    static const char *const names[] = {"a", "b", "c", "d", "e", "f", "g"};
    struct fixture server = {0};
    fixture_start(&server, NULL);
    ps_optimizer sgd = ps_sgd(1);
    ps_parameter parameters[COUNT_OF(counts)];
    float *gradient = scratch_memory(LARGEST * sizeof(float)), pushes[COUNT_OF(counts)] = {0};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        parameters[i] =
            (ps_parameter){.name = names[i], .values = gradient, .count = counts[i], .optimizer = &sgd};
    ps_client *client = fixture_connect(&server, NULL);
    assert_ok(ps_init(client, parameters, COUNT_OF(counts), NULL, &err));
    for (size_t i = 0; i < LARGEST; i++) gradient[i] = (float)(i % 101);
    struct {
        ps_request *request;
        ps_tensor pulled;
        float factor;
    } calls[REQUESTS];
    uint64_t seed = 7;
    for (size_t i = 0; i < REQUESTS; i++) {
        size_t pushed = random_next(&seed) % COUNT_OF(counts), form = random_next(&seed) % 6;
        size_t pulled = form == 0 ? random_next(&seed) % COUNT_OF(counts) : pushed;
        bool has_push = form != 1, has_pull = form != 2;
        calls[i].pulled = (ps_tensor){names[pulled], scratch_memory(counts[pulled] * sizeof(float)),
                                      has_pull ? counts[pulled] : 0, PS_FLOAT32};
        pushes[pushed] += (float)has_push;
        calls[i].factor = -pushes[pulled];
        assert_ok(ps_start_push_pull(client,
                                     &(ps_gradient){names[pushed], gradient, counts[pushed], PS_FLOAT32},
                                     has_push, &calls[i].pulled, has_pull, NULL, &calls[i].request, &err));
        if (i == REQUESTS / 2) fixture_stop(&server), fixture_start(&server, NULL);
    }
    for (size_t i = 0; i < REQUESTS; i++) {
        assert_ok(ps_wait(calls[i].request, &err));
        const float *weights = calls[i].pulled.values;
        for (size_t at = 0; at < calls[i].pulled.count; at++)
            if (weights[at] != calls[i].factor * gradient[at]) fail_msg("request %zu is wrong at %zu", i, at);
    }
    ps_close(client);
}

static void freed_buffers_give_their_memory_back(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server, NULL);
    float *first = fill(allocate(client), 1), *second = fill(allocate(client), 2);
    assert_ok(step(client, first, NULL, &err));
    assert_status(ps_free(client, second + 1, &err), PS_INVALID, "ps_allocate");
    assert_ok(ps_free(client, first, &err));
    assert_status(ps_free(client, first, &err), PS_INVALID, "ps_allocate");
    assert_filled(second, 2);
    assert_ok(ps_free(client, second, &err));
    struct stat file;
    assert_int_equal(fstat(client->pipeline.session.heap.fd, &file), 0);
    assert_int_equal(file.st_blocks, 0);
    assert_filled(allocate(client), 0);
    void *huge;
    assert_status(ps_allocate(client, SIZE_MAX, &huge, &err), PS_NO_MEMORY, "out of memory");
    ps_close(client);
}

static void ignore_line(void *context, const char *line)
{
    (void)context, (void)line;
}

static void a_server_that_wakes_after_a_timeout_cannot_touch_reused_buffers(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(start(&server, NULL));
    ps_options options = PS_OPTIONS_INIT;
    options.timeout_ms = 1000;
    options.log = ignore_line;
    ps_client *client = fixture_connect(&server, &options);
    float *gradient = fill(allocate(client), 1), *weights = allocate(client);
    assert_ok(step(client, gradient, weights, &err));
    kill(server.process.pid, SIGSTOP);
    assert_int_equal(waitpid(server.process.pid, NULL, WUNTRACED), server.process.pid);
    assert_status(step(client, gradient, weights, &err), PS_TIMEOUT, "unknown");
    fill(gradient, 50);
    kill(server.process.pid, SIGCONT);
    EVENTUALLY(stat_of(&server, "connections") == 0);
    assert_filled(weights, -1);
    assert_model_is(&server, -2);
    assert_ok(step(client, gradient, weights, &err));
    assert_filled(weights, -52);
    ps_close(client);
}

static void a_forked_child_gets_buffers_of_its_own(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_client *client = start(&server, NULL);
    float *buffer = fill(allocate(client), 1);
    pid_t child = fork();
    if (child == 0)
        _exit(step(client, buffer, buffer, NULL) || buffer[1] != -1 || ps_free(client, buffer, NULL));
    assert_int_equal(exit_code_of(child), 0);
    assert_filled(buffer, 1);
    assert_ok(step(client, buffer, buffer, &err));
    assert_filled(buffer, -2);
    ps_close(client);
}

/* Pushes "w" from this offset of whatever heap the server was sent. */
static ps_status push_from(ps_client *client, uint64_t offset, ps_error *err)
{
    struct session *session = &client->pipeline.session;
    Wire__Tensors push = WIRE__TENSORS__INIT;
    Wire__Exchange message = WIRE__EXCHANGE__INIT;
    push.names = (ProtobufCBinaryData){2, (uint8_t *)"w"};
    push.counts = &(uint64_t){COUNT};
    push.dtypes = &(uint32_t){PS_FLOAT32};
    push.n_counts = push.n_dtypes = 1;
    message.push = &push;
    struct frame frame = {.kind = FRAME_EXCHANGE,
                          .flags = FLAG_SHARED,
                          .sequence = 100,
                          .epoch = session->history.told_epoch,
                          .payload_bytes = sizeof offset};
    const void *control;
    offset += STAGING_BYTES;
    session->greeting_deadline_ns = now_ns() + 60 * NS_PER_S;
    ps_status status = stream_write_frame(&session->stream, frame, &message, err);
    if (!status) status = stream_write(&session->stream, &offset, sizeof offset, &(bool){false}, err);
    if (!status)
        status =
            stream_read_frame(&session->stream, MAX_HANDSHAKE_BYTES, &session->arena, &frame, &control, err);
    return status || frame.kind != FRAME_ERROR ? status
                                               : frame_decode_error(&frame, control, &session->arena, err);
}

static void memory_that_could_fault_or_lies_outside_the_heap_is_refused(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(start(&server, NULL));
    int sealed = shared_file_create("test", BYTES + 4), shrinkable = memfd_create("test", MFD_CLOEXEC);
    int on_disk = open(scratch_path("heap"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert_true(ftruncate(shrinkable, BYTES) == 0 && ftruncate(on_disk, BYTES) == 0);
    const struct {
        int heap;
        ps_status status;
        uint64_t offset;
        const char *text;
    } cases[] = {
        {-1, PS_PROTOCOL, 0, "none was shared"},
        {shrinkable, PS_PROTOCOL, 0, "sealed"},
        {on_disk, PS_PROTOCOL, 0, "sealed"},
        {sealed, PS_PROTOCOL, 8, "ends at byte"},
        {sealed, PS_PROTOCOL, 2, "multiple of 4"},
        {sealed, PS_PROTOCOL, UINT64_MAX - 3, "lies at byte"},
        {sealed, PS_PROTOCOL, UINT64_MAX - STAGING_BYTES - 3, "lies at byte"},
        {sealed, PS_OK, 4, ""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ps_client *client = fixture_connect(&server, NULL);
        if (cases[i].heap >= 0) assert_int_equal(local_send(transport_of(client)->fd, cases[i].heap), 0);
        assert_status(push_from(client, cases[i].offset, &err), cases[i].status, cases[i].text);
        assert_int_equal(stat_of(&server, "step"), cases[i].status == PS_OK);
        ps_close(client);
    }
    close(sealed), close(shrinkable), close(on_disk);
}

/* Overwrites positions, flags and bytes of its rings, wakes the server, and sends it files that it did not
 * ask for, all while a pull is under way. */
static _Noreturn void scribble(const char *address, uint64_t seed, bool stops)
{
    static float weights[COUNT];
    ps_client *client;
    if (ps_connect(address, NULL, &client, NULL)) _exit(1);
    struct call call = {0};
    call_begin(&call, &(struct call_type){.kind = FRAME_FETCH_MODEL}, "scribble");
    if (step(client, NULL, weights, NULL) || call_seal(&call, NULL, NULL)) _exit(1);
    struct transport *transport = transport_of(client);
    transport->type->send(transport, &(struct iovec){call.head.items, call.head.count}, 1);
    struct ring_file *file =
        (struct ring_file *)mapping_of(getpid(), "pserver-rings"); /* NOLINT(performance-no-int-to-ptr) */
    if (!file) _exit(1);
    for (int i = 0; i < 300; i++) {
        uint64_t choice = random_next(&seed), value = random_next(&seed), side = choice >> 8 & 1;
        uint64_t move = choice >> 9 & 31 ? value % 4096 : value << choice % 33;
        if (choice % 4 == 0) file->sides[side].sent += move;
        if (choice % 4 == 1) file->sides[side].received += move;
        if (choice % 4 == 2) file->sides[side].awaits = (uint32_t)value;
        if (choice % 4 == 3) random_fill(&seed, (float *)file->rings[side] + value % 1024, 1024);
        local_send(transport->fd, choice >> 16 & 63 ? -1 : STDIN_FILENO);
        sched_yield();
    }
    raise(stops ? SIGSTOP : SIGKILL);
    _exit(0);
}

static void clients_that_scribble_or_die_harm_nobody_and_leave_nothing(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(start(&server, NULL));
    EVENTUALLY(!mapping_of(server.process.pid, "pserver-rings"));
    int files = open_files(server.process.pid);
    float *gradient = fill(scratch_memory(BYTES), 1), *weights = scratch_memory(BYTES);
    for (uint64_t round = 1; round <= 40; round++) {
        pid_t child = fork();
        if (child == 0) scribble(server.address, round, round % 2);
        int outcome;
        assert_int_equal(waitpid(child, &outcome, WUNTRACED), child);
        assert_false(WIFEXITED(outcome));
        ps_client *client = fixture_connect(&server, NULL);
        assert_ok(step(client, gradient, weights, &err));
        assert_filled(weights, -(float)round);
        ps_close(client);
        if (WIFSTOPPED(outcome) && kill(child, SIGKILL) == 0) waitpid(child, NULL, 0);
    }
    EVENTUALLY(!mapping_of(server.process.pid, "memfd:pserver") && open_files(server.process.pid) <= files);
    assert_int_equal(stat_of(&server, "memory.request_bytes"), 0);
    fixture_stop(&server);
}

static void shared_memory_needs_the_token_too(void **state)
{
    (void)state;
    struct fixture server = {.environment = LIST("PSERVER_TOKEN=secret")};
    ps_options options = PS_OPTIONS_INIT;
    options.token = "secret";
    ps_client *client = start(&server, &options);
    assert_string_equal(ps_transport(client), "shm");

    /* Any local user can read the socket's name, and skip the greeting over TCP. */
    struct sockaddr_storage name;
    socklen_t length = sizeof name;
    assert_int_equal(getpeername(transport_of(client)->fd, (struct sockaddr *)&name, &length), 0);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&name, length), 0);
    transport_close(transport_of(client));
    assert_ok(rings_open(fd, RING_CLIENT, transport_of(client), &err));
    assert_status(push_from(client, 0, &err), PS_PROTOCOL, "expected Hello");
    ps_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_local_client_uses_shared_memory_unless_told_not_to),
        TEST(a_client_that_may_not_make_files_stays_on_tcp_and_gets_no_signal),
        TEST(a_client_in_another_container_stays_on_tcp),
        TEST(allocated_buffers_train_like_any_others),
        TEST(a_gradient_is_not_overwritten_before_its_push_is_acknowledged),
        TEST(pipelined_requests_of_every_size_and_form_come_back_right),
        TEST(freed_buffers_give_their_memory_back),
        TEST(a_server_that_wakes_after_a_timeout_cannot_touch_reused_buffers),
        TEST(a_forked_child_gets_buffers_of_its_own),
        TEST(memory_that_could_fault_or_lies_outside_the_heap_is_refused),
        TEST(clients_that_scribble_or_die_harm_nobody_and_leave_nothing),
        TEST(shared_memory_needs_the_token_too),
    };
    unsetenv("PSERVER_TRANSPORT");
    return cmocka_run_group_tests_name("shared memory", tests, NULL, NULL);
}
