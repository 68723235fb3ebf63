/* What clients can make the server hold, and for how long. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/crew.h"
#include "tests/support/raw.h"

static void need_plain_memory(void)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    print_message("skipped: the sanitizer's own memory hides the server's\n");
    skip();
#endif
}

static long resident_mib(const struct fixture *server)
{
    const char *line =
        strstr(read_file(text_of("/proc/%d/status", (int)server->process.pid), NULL), "RssAnon:");
    assert_non_null(line);
    return strtol(line + strlen("RssAnon:"), NULL, 10) / 1024;
}

enum { RACERS = 8 };

struct race {
    struct tally *tally;
    ps_client *clients[RACERS];
};

static ps_status initialise(void *context, size_t number, ps_error *err)
{
    const struct race *race = context;
    return tally_init(race->tally, race->clients[number], NULL, err);
}

static void racing_trainers_leave_one_model_in_memory(void **state)
{
    (void)state;
    need_plain_memory();
    enum { MODEL_MIB = 96 };
    struct fixture server = {0};
    struct race race = {.tally = TALLY(MODEL_MIB * MIB / 3 / sizeof(float))};
    ps_optimizer adam = ps_adam(0.1);
    race.tally->parameters[0].optimizer = &adam;
    fixture_start(&server, NULL);
    for (size_t i = 0; i < RACERS; i++) race.clients[i] = fixture_connect(&server, NULL);
    crew_finish(crew_start(RACERS, initialise, &race));
    for (size_t i = 0; i < RACERS; i++) ps_close(race.clients[i]);
    EVENTUALLY(resident_mib(&server) <= MODEL_MIB * 105 / 100 + 32);
}

/* Each bias shares its block with a weight, so a pin on it holds 256 KiB. */
static void stalled_pulls_of_small_tensors_hold_no_blocks_outside_the_budget(void **state)
{
    (void)state;
    need_plain_memory();
    enum { LAYERS = 100, READERS = 16, REQUESTS = 150 };
    for (size_t bias = 300; bias <= 3000;
         bias *= 10) { /* A reply that is copied, and one that is reserved. */
        size_t sizes[2 * LAYERS];
        for (size_t i = 0; i < COUNT_OF(sizes); i++) sizes[i] = i % 2 ? bias : 65536 - bias;
        struct fixture server = {0};
        struct tally *tally = tally_new(sizes, COUNT_OF(sizes)), biases = *tally;
        biases.count = LAYERS;
        biases.gradients = scratch_memory(LAYERS * sizeof(ps_gradient));
        for (size_t i = 0; i < LAYERS; i++) biases.gradients[i] = tally->gradients[2 * i + 1];
        ps_client *client = tally_serve(tally, &server, NULL);
        struct raw_bytes pull = raw_exchange(&biases, 1, false, true);
        int readers[READERS];
        for (size_t k = 0; k < READERS; k++) {
            readers[k] = raw_log_in(&server, NULL);
            for (int i = 0; i < REQUESTS; i++) send(readers[k], pull.data, pull.size, MSG_DONTWAIT);
            double pulls = -1, before;
            EVENTUALLY((before = pulls, pulls = stat_of(&server, "pulls")) == before);
            tally_train(tally, client, 1);
        }
        assert_true(resident_mib(&server) <=
                    2 * 25 + 32 + (long)stat_of(&server, "memory.request_bytes") / (long)MIB);
        for (size_t k = 0; k < READERS; k++) close(readers[k]);
        ps_close(client);
    }
}

static void a_request_with_unknown_fields_is_refused_and_its_memory_given_back(void **state)
{
    (void)state;
    struct fixture server = {0};
    ps_close(tally_serve(TALLY(10), &server, NULL));
    struct frame frame = {
        .magic = FRAME_MAGIC, .kind = FRAME_EXCHANGE, .sequence = 1, .epoch = 1, .control_bytes = 2 * MIB};
    struct raw_bytes request = {scratch_memory(sizeof frame + frame.control_bytes),
                                sizeof frame + frame.control_bytes};
    memcpy(request.data, &frame, sizeof frame);
    for (size_t at = sizeof frame; at < request.size; at += 2) request.data[at] = 15 << 3; /* field 15 = 0 */
    int fd = raw_log_in(&server, NULL);
    raw_send(fd, request);
    raw_expect_error(fd, PS_INVALID, "does not know");
    need_plain_memory();
    assert_true(resident_mib(&server) <= 32);
    close(fd);
}

static void a_sender_that_trickles_gives_way_to_those_who_wait(void **state)
{
    (void)state;
    struct fixture server = {0};
    fixture_start(&server, LIST("--request_budget=8MiB"));
    struct tally *tally = TALLY(4 << 20);
    ps_client *client = tally_join(tally, server.address, NULL);
    int fd = raw_log_in(&server, NULL);
    struct raw_bytes push = raw_exchange(tally, 1, true, false);
    size_t sent = 8 * MIB; /* More than the sockets hold, so the server has reserved it and is reading. */
    raw_send(fd, (struct raw_bytes){push.data, sent});
    ps_request *request;
    assert_ok(ps_start_push(client, tally->gradients, 1, NULL, &request, &err));
    for (; !ps_test(request); sent += 32 * KIB) { /* Never slow enough to count as stalled. */
        assert_true(sent + 32 * KIB < push.size);
        raw_send(fd, (struct raw_bytes){push.data + sent, 32 * KIB});
        usleep(100000);
    }
    assert_ok(ps_wait(request, &err));
    assert_int_equal(tally_read(tally, client), 1);
    close(fd);
    ps_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(racing_trainers_leave_one_model_in_memory),
        TEST(stalled_pulls_of_small_tensors_hold_no_blocks_outside_the_budget),
        TEST(a_request_with_unknown_fields_is_refused_and_its_memory_given_back),
        TEST(a_sender_that_trickles_gives_way_to_those_who_wait),
    };
    return cmocka_run_group_tests_name("budgets", tests, NULL, NULL);
}
