/* The trainers' port against peers that are broken, lost, slow or many. */
#include <math.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/bounds.h"
#include "common/wire/specs.h"
#include "tests/support/raw.h"

struct scene {
    struct fixture server;
    struct tally *tally;
    ps_client *client;
};

static struct scene open_scene(struct tally *tally, const char *flag)
{
    struct scene scene = {.tally = tally};
    fixture_start(&scene.server, LIST(flag));
    scene.client = tally_join(tally, scene.server.address, NULL);
    return scene;
}

/* The model must be at this step, and the server must go on and have let go of everything. */
static void close_scene(struct scene *scene, int64_t step)
{
    EVENTUALLY(stat_of(&scene->server, "connections") == 1);
    assert_int_equal(tally_read(scene->tally, scene->client), step);
    tally_train(scene->tally, scene->client, 1);
    assert_int_equal(tally_read(scene->tally, scene->client), step + 1);
    EVENTUALLY(stat_of(&scene->server, "memory.request_bytes") == 0);
    ps_close(scene->client);
    fixture_stop(&scene->server);
}

static int dial(const struct fixture *server, bool logged_in)
{
    return logged_in ? raw_log_in(server, NULL) : dial_loopback(server->port);
}

static void expect_hang_up(int fd, struct raw_bytes bytes, const char *reason)
{
    raw_send(fd, bytes);
    raw_expect_error(fd, PS_PROTOCOL, reason);
    assert_int_equal(raw_drain(fd).size, 0);
}

static struct raw_bytes header_of(struct frame frame)
{
    frame.magic = FRAME_MAGIC;
    return (struct raw_bytes){memcpy(scratch_memory(sizeof frame), &frame, sizeof frame), sizeof frame};
}

static uint64_t epoch_of(const struct fixture *server)
{
    return (uint64_t)stat_of(server, "epoch");
}

static void garbage_is_refused_before_and_after_login(void **state)
{
    (void)state;
    struct scene scene = open_scene(TALLY(10), NULL);
    uint64_t seed = 1;
    for (size_t i = 0; i < 32; i++) {
        size_t floats = (size_t)1 << i / 2;
        expect_hang_up(dial(&scene.server, i % 2),
                       (struct raw_bytes){(uint8_t *)random_floats(&seed, floats), floats * sizeof(float)},
                       "expected a pserver frame");
    }
    assert_int_equal(stat_of(&scene.server, "refused_connections"), 16);
    assert_contains(process_output(&scene.server.process), "expected a pserver frame");
    close_scene(&scene, 0);
}

static void a_wrong_version_or_a_skipped_greeting_is_refused(void **state)
{
    (void)state;
    struct scene scene = open_scene(TALLY(10), NULL);
    struct fixture *server = &scene.server;
    expect_hang_up(dial(server, false), raw_hello(0), "protocol version 0");
    expect_hang_up(dial(server, false), raw_hello(99),
                   text_of("version 99, and pserver " PS_VERSION " speaks %d", PROTOCOL_VERSION));
    expect_hang_up(dial(server, true), raw_hello(PROTOCOL_VERSION), "expected a request");
    struct raw_bytes push = raw_exchange(scene.tally, epoch_of(server), true, false);
    expect_hang_up(dial(server, false), push, "expected Hello");
    int fd = dial(server, false);
    raw_send(fd, raw_hello(PROTOCOL_VERSION));
    raw_receive(fd, FRAME_REPLY, &wire__challenge__descriptor, NULL);
    expect_hang_up(fd, push, "expected Login");
    close_scene(&scene, 0);
}

static void a_header_that_claims_too_much_is_refused_before_the_rest_comes(void **state)
{
    (void)state;
    struct scene scene = open_scene(TALLY(10), NULL);
    const struct {
        bool logged_in;
        struct frame frame;
        const char *reason;
    } cases[] = {
        {false, {.kind = FRAME_HELLO, .control_bytes = MAX_HANDSHAKE_BYTES + 1}, "expected at most"},
        {false, {.kind = FRAME_HELLO, .payload_bytes = GIB}, "no payload"},
        {true, {.kind = FRAME_EXCHANGE, .control_bytes = MAX_CONTROL_BYTES + 1}, "expected at most"},
        {true, {.kind = FRAME_DECLARE, .control_bytes = UINT64_MAX}, "expected at most"},
        {true, {.kind = FRAME_EXCHANGE, .payload_bytes = UINT64_MAX - 7}, "expected 0"},
        {true, {.kind = FRAME_PING, .payload_bytes = GIB}, "expected 0"},
        {true, {.kind = FRAME_EXCHANGE, .payload_bytes = 3}, "a multiple of"},
        {true, {.kind = FRAME_PING, .flags = 0x8000}, "flags"},
        {true, {.kind = 9999}, "kind 9999"},
        {true, {.kind = FRAME_DECLARE}, "a valid Model"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_hang_up(dial(&scene.server, cases[i].logged_in), header_of(cases[i].frame), cases[i].reason);

    /* A consistent claim of a terabyte is checked against the model before it gets any memory. */
    Wire__Tensors list = WIRE__TENSORS__INIT;
    Wire__Exchange exchange = WIRE__EXCHANGE__INIT;
    list.names = (ProtobufCBinaryData){3, (uint8_t *)"p0"};
    list.counts = &(uint64_t){256 * GIB};
    list.dtypes = &(uint32_t){PS_FLOAT32};
    list.n_counts = list.n_dtypes = 1;
    exchange.push = &list;
    struct raw_bytes claim =
        raw_encode((struct frame){.kind = FRAME_EXCHANGE, .epoch = epoch_of(&scene.server)}, &exchange);
    ((struct frame *)claim.data)->payload_bytes = 1024 * GIB;
    int fd = dial(&scene.server, true);
    raw_send(fd, claim);
    raw_expect_error(fd, PS_MISMATCH, "expected 10");
    close(fd);
    list.names.len = 2;
    expect_hang_up(dial(&scene.server, true), raw_encode((struct frame){.kind = FRAME_EXCHANGE}, &exchange),
                   "0 names");
    close_scene(&scene, 0);
}

static struct raw_bytes mutated(struct raw_bytes original, uint64_t *seed)
{
    static const uint8_t extremes[] = {0, 1, 0x7f, 0x80, 0xff};
    struct raw_bytes copy = {memcpy(scratch_memory(original.size), original.data, original.size),
                             original.size};
    size_t head = sizeof(struct frame), control = ((const struct frame *)original.data)->control_bytes;
    for (uint64_t changes = 1 + random_next(seed) % 3; changes--;) {
        size_t at = random_next(seed) % 4 ? head + random_next(seed) % control : random_next(seed) % head;
        copy.data[at] = random_next(seed) % 2 ? extremes[random_next(seed) % sizeof extremes]
                                              : copy.data[at] ^ 1 << random_next(seed) % 8;
    }
    return copy;
}

static struct raw_bytes foreign_declaration(void)
{
    struct spec spec = {"stranger", (const uint64_t[]){2, 3}, 2, 6, PS_FLOAT32, {0}};
    ps_optimizer adam = ps_adam(0.1);
    struct arena arena = ARENA_UNLIMITED;
    Wire__Model model = WIRE__MODEL__INIT;
    assert_ok(optimizer_from_public(&adam, &spec.optimizer, &err));
    assert_ok(specs_to_wire(&spec, 1, sizeof spec, &arena, &model, &err));
    model.with_values = true;
    struct raw_bytes bytes = raw_encode((struct frame){.kind = FRAME_DECLARE, .payload_bytes = 24}, &model);
    arena_free(&arena);
    return bytes;
}

static void mutated_frames_end_their_connection_and_change_nothing(void **state)
{
    (void)state;
    struct scene scene = open_scene(TALLY(3, 8), NULL);
    /* With NaNs, a mutation that happens to be well formed must be refused too. */
    struct tally *poisoned = tally_copies(scene.tally, 1);
    tally_in_place(poisoned);
    for (size_t i = 0; i < poisoned->total; i++) poisoned->values[i] = NAN;
    const struct raw_bytes hello = raw_hello(PROTOCOL_VERSION),
                           requests[] = {raw_exchange(poisoned, epoch_of(&scene.server), true, true),
                                         raw_exchange(poisoned, 0, false, true), foreign_declaration()};
    uint64_t seed = 2;
    unsigned errors = 0;
    for (size_t i = 0; i < 1500; i++) {
        int fd = dial(&scene.server, i % 5 > 1);
        if (i % 5 == 1) raw_send(fd, hello);
        raw_send(fd, mutated(i % 5 > 1 ? requests[i % 5 - 2] : i % 5 ? raw_login() : hello, &seed));
        shutdown(fd, SHUT_WR);
        struct raw_bytes answer = raw_drain(fd);
        if (answer.size) assert_int_equal(((const struct frame *)answer.data)->magic, FRAME_MAGIC);
        errors += memmem(answer.data, answer.size, "expected", strlen("expected")) != NULL;
    }
    assert_true(errors > 500);
    assert_int_equal(stat_of(&scene.server, "step"), 0);
    close_scene(&scene, 0);
}

static void a_push_that_is_cut_short_changes_nothing(void **state)
{
    (void)state;
    struct tally models[] = {*TALLY(3, 11), *TALLY(3, 700001)};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct scene scene = open_scene(&models[i], NULL);
        struct raw_bytes push = raw_exchange(scene.tally, epoch_of(&scene.server), true, false);
        const size_t cuts[] = {push.size - 1, push.size - 8, push.size / 2, 1, 4, 39, 40, 41, 64, 80};
        for (size_t at = 0; at < COUNT_OF(cuts); at++) {
            int fd = dial(&scene.server, true);
            raw_send(fd, (struct raw_bytes){push.data, cuts[at]});
            shutdown(fd, SHUT_WR);
            assert_int_equal(raw_drain(fd).size, 0);
        }
        assert_contains(process_output(&scene.server.process), "lost 127.0.0.1:");
        assert_int_equal(tally_read(scene.tally, scene.client), 0);

        /* Whole, the same bytes apply, and only once. */
        int fd = dial(&scene.server, true);
        for (int copies = 0; copies < 2; copies++) {
            raw_send(fd, push);
            assert_int_equal(
                ((Wire__Receipt *)raw_receive(fd, FRAME_REPLY, &wire__receipt__descriptor, NULL))->step, 1);
        }
        close(fd);
        close_scene(&scene, 1);
    }
}

static void whoever_mixes_up_the_two_ports_is_told_so(void **state)
{
    (void)state;
    struct scene scene = open_scene(TALLY(10), NULL);
    const struct fixture confused = {.http_port = scene.server.port};
    const char *const methods[] = {"GET", "POST"};
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        struct http_answer answer = http_request(&confused, methods[i], "/stats", NULL, i ? "{}" : NULL);
        assert_int_equal(answer.status, 400);
        assert_contains(answer.body, "HTTP is on --http_port");
    }
    ps_client *client;
    assert_status(ps_connect(text_of("127.0.0.1:%u", scene.server.http_port), NULL, &client, &err),
                  PS_PROTOCOL, "that port speaks HTTP");
    close_scene(&scene, 0);
}

/* One that stalls holds more than half of the budget. */
#define TIGHT_BUDGET "--request_budget=6M"
enum { BULKY = 1000001 };

static int stall(struct scene *scene, bool sending)
{
    uint64_t epoch;
    int fd = raw_log_in(&scene->server, &epoch);
    struct raw_bytes request = raw_exchange(scene->tally, epoch, sending, !sending);
    if (sending) request.size /= 2;
    EVENTUALLY(stat_of(&scene->server, "memory.request_bytes") == 0);
    /* More replies than any socket holds. */
    for (int i = 0; i < (sending ? 1 : 64); i++) raw_send(fd, request);
    EVENTUALLY(stat_of(&scene->server, "memory.request_bytes") > 0);
    return fd;
}

static void work_around_stalled_peers(bool sending)
{
    struct scene scene = open_scene(TALLY(BULKY), TIGHT_BUDGET);
    int first = stall(&scene, sending);
    for (int step = 1; stat_of(&scene.server, "connections") == 2; step++) {
        assert_true(step < 100);
        tally_train(scene.tally, scene.client, 1);
        assert_int_equal(tally_read(scene.tally, scene.client), step);
    }
    assert_contains(process_output(&scene.server.process), "it stalled for");
    /* Had the server waited out its patience with a peer that is in nobody's way, it would say 60 s. */
    assert_null(strstr(process_output(&scene.server.process), "stalled for 60"));

    tally_train(scene.tally, scene.client, 1);
    int second = stall(&scene, sending);
    assert_ok(ps_checkpoint(scene.client, &err));
    assert_int_equal(stat_of(&scene.server, "checkpoint.steps_not_durable"), 0);
    EVENTUALLY(stat_of(&scene.server, "connections") == 2);
    fixture_stop(&scene.server);
    ps_close(scene.client);
    close(first);
    close(second);
}

static void a_stalled_sender_holds_up_no_trainer_checkpoint_or_shutdown(void **state)
{
    (void)state;
    work_around_stalled_peers(true);
}

static void nor_does_a_stalled_reader(void **state)
{
    (void)state;
    work_around_stalled_peers(false);
}

static void requests_larger_than_the_budget_take_turns(void **state)
{
    (void)state;
    enum { TRAINERS = 3 };
    struct scene scene = open_scene(TALLY(BULKY), "--request_budget=1M");
    struct tally *tallies = tally_copies(scene.tally, TRAINERS);
    ps_client *clients[TRAINERS];
    ps_request *requests[TRAINERS];
    for (size_t i = 0; i < TRAINERS; i++) clients[i] = fixture_connect(&scene.server, NULL);
    for (size_t i = 0; i < TRAINERS; i++)
        assert_ok(tally_start_push_pull(&tallies[i], clients[i], &requests[i], &err));
    for (size_t i = 0; i < TRAINERS; i++) {
        assert_ok(ps_wait(requests[i], &err));
        assert_in_range(tally_step(&tallies[i]), 1, TRAINERS);
        ps_close(clients[i]);
    }
    close_scene(&scene, TRAINERS);
}

static void hundreds_of_connections_are_served_at_once(void **state)
{
    (void)state;
    enum { PEERS = 300 };
    struct scene scene = open_scene(TALLY(10), NULL);
    struct raw_bytes push = raw_exchange(scene.tally, epoch_of(&scene.server), true, false);
    int fds[PEERS];
    for (size_t i = 0; i < PEERS; i++) fds[i] = dial(&scene.server, true);
    EVENTUALLY(stat_of(&scene.server, "connections") == PEERS + 1);
    for (size_t i = 0; i < PEERS; i++) raw_send(fds[i], push);
    for (size_t i = 0; i < PEERS; i++) {
        raw_receive(fds[i], FRAME_REPLY, &wire__receipt__descriptor, NULL);
        close(fds[i]);
    }
    close_scene(&scene, PEERS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(garbage_is_refused_before_and_after_login),
        TEST(a_wrong_version_or_a_skipped_greeting_is_refused),
        TEST(a_header_that_claims_too_much_is_refused_before_the_rest_comes),
        TEST(mutated_frames_end_their_connection_and_change_nothing),
        TEST(a_push_that_is_cut_short_changes_nothing),
        TEST(whoever_mixes_up_the_two_ports_is_told_so),
        TEST(a_stalled_sender_holds_up_no_trainer_checkpoint_or_shutdown),
        TEST(nor_does_a_stalled_reader),
        TEST(requests_larger_than_the_budget_take_turns),
        TEST(hundreds_of_connections_are_served_at_once),
    };
    return cmocka_run_group_tests_name("protocol", tests, NULL, NULL);
}
