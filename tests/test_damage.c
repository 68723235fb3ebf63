/* A damaged store gives the right data or a refusal that says what to do. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"
#include "tests/support/tally.h"
#include "tests/support/workload.h"

enum { STEPS = 6, KEPT = 3, ELEMENTS = 1500 };

#define FLAGS "--checkpoint_interval=0", "--keep_checkpoints=3"

/* A stopped server whose store has checkpoints of its last three steps, and a copy of its data file. */
struct victim {
    struct fixture server;
    struct workload workload;
    const char *path, *data;
    size_t bytes;
};

static struct victim new_victim(void)
{
    struct victim victim = {.workload = workload_new(ELEMENTS, ps_adam(0.01))};
    fixture_start(&victim.server, LIST(FLAGS));
    for (uint64_t step = 1; step <= STEPS; step++) {
        workload_train(&victim.workload, &victim.server, step);
        post_ok(&victim.server, "/checkpoint");
    }
    fixture_stop(&victim.server);
    victim.path = store_path(&victim.server, "data.mdb");
    victim.data = read_file(victim.path, &victim.bytes);
    return victim;
}

static void write_flipped(const struct victim *victim, size_t at, unsigned bits)
{
    unsigned char *data = (unsigned char *)victim->data;
    data[at] ^= bits;
    write_file(victim->path, data, victim->bytes);
    data[at] ^= bits;
}

/* Runs the command that ends a refusal, and returns the step that it promised. */
static uint64_t follow_advice(const char *refusal)
{
    const char *command = strstr(refusal, "pserver restore"), *promise = strstr(refusal, ". Checkpoint ");
    assert_true(command && promise);
    const char *output;
    if (run_program(LIST("sh", "-c", text_of("%s/%s", built("bin"), command)), NULL, &output))
        fail_msg("the advice failed: %s%s", refusal, output);
    return strtoull(strstr(promise, "(step ") + strlen("(step "), NULL, 10);
}

/* Damage that goes unnoticed must also leave later checkpoints whole, hence the training. */
static bool is_refused_or_right(struct victim *victim, const char *damage)
{
    struct fixture *server = &victim->server;
    bool refused = !try_to_serve(server, LIST(text_of("--port=%u", server->port),
                                              text_of("--http_port=%u", server->http_port), "--use_gpu=false",
                                              "--data_dir", server->data_dir, FLAGS));
    uint64_t step = STEPS;
    if (refused) {
        int code = process_wait(&server->process);
        const char *refusal = process_output(&server->process);
        if (code != 1 || !strstr(refusal, "is damaged"))
            fail_msg("%s: exit code %d: %s", damage, code, refusal);
        if (strstr(refusal, "from a backup")) return true;
        step = follow_advice(refusal);
        fixture_start(server, LIST(FLAGS));
    }
    assert_int_equal(workload_check(&victim->workload, server), step);
    for (int more = 0; more < KEPT; more++) {
        workload_train(&victim->workload, server, ++step);
        struct http_answer answer = http_request(server, "POST", "/checkpoint", NULL, NULL);
        if (answer.status != 200) fail_msg("%s: %s", damage, answer.body);
    }
    assert_int_equal(workload_check(&victim->workload, server), step);
    fixture_kill(server);
    const char *listing; /* A restore keeps the damaged checkpoint, so its exit code says little. */
    run_program(LIST(server->program, "verify", server->data_dir), NULL, &listing);
    const char *rest = listing;
    for (int intact = 0; intact < KEPT && rest; intact++) rest = strstr(rest + 1, "intact\n");
    if (!rest) fail_msg("%s: afterwards: %s", damage, listing);
    return refused;
}

/* LMDB's own structures lie at the ends of its pages, and have no checksums. */
static size_t place_to_damage(const struct victim *victim, uint64_t *seed)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), pages = victim->bytes / page_bytes;
    for (;;) {
        size_t page = random_next(seed) % pages, near = random_next(seed);
        uint64_t number;
        memcpy(&number, victim->data + page * page_bytes, sizeof number);
        if (number != page) continue; /* It continues a value. */
        if (near % 8 == 0) return near / 8 % victim->bytes;
        if (near % 8 == 1) return page % 2 * page_bytes + near / 8 % 152;
        return page * page_bytes + (near % 2 ? near / 8 % 24 : page_bytes - 1 - near / 8 % 256);
    }
}

static void flipped_bits_never_crash_or_give_wrong_weights(void **state)
{
    (void)state;
    struct victim victim = new_victim();
    uint64_t seed = 5;
    unsigned refusals = 0;
    for (unsigned round = 0; round < ROUNDS(150, 25); round++) {
        size_t at = place_to_damage(&victim, &seed);
        unsigned bit = 1u << random_next(&seed) % 8;
        write_flipped(&victim, at, bit);
        refusals += is_refused_or_right(&victim, text_of("bit %#x of byte %zu", bit, at));
    }
    assert_true(refusals > 0);
}

static void a_truncated_file_never_crashes_or_gives_wrong_weights(void **state)
{
    (void)state;
    struct victim victim = new_victim();
    uint64_t seed = 6;
    unsigned refusals = 0;
    for (unsigned round = 0; round < ROUNDS(40, 10); round++) {
        size_t bytes =
            round < 4 ? victim.bytes - ((size_t)1 << 4 * round) : random_next(&seed) % victim.bytes;
        write_file(victim.path, victim.data, bytes);
        refusals += is_refused_or_right(&victim, text_of("a cut at %zu of %zu", bytes, victim.bytes));
    }
    assert_true(refusals > 0);
}

static void damage_weights_of(struct victim *victim, uint64_t step)
{
    workload_replay(&victim->workload, step);
    char *weights = memmem(victim->data, victim->bytes, victim->workload.planes[0] + 100, 64);
    assert_non_null(weights);
    *weights ^= 1;
    write_file(victim->path, victim->data, victim->bytes);
}

static void a_refusal_names_the_newest_intact_checkpoint_and_its_command_works(void **state)
{
    (void)state;
    const char *const folders[] = {"plain", "it's a $folder",
                                   text_of("%0*d", 240 - (int)strlen(scratch_path("")), 0)};
    struct victim victim = new_victim();
    damage_weights_of(&victim, STEPS);
    damage_weights_of(&victim, STEPS - 1);
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        write_file(store_path(&victim.server, "data.mdb"), victim.data, victim.bytes);
        assert_int_equal(rename(victim.server.data_dir, scratch_path(folders[i])), 0);
        victim.server.data_dir = scratch_path(folders[i]);
        assert_contains(run_pserver(1, LIST("verify", victim.server.data_dir)),
                        "2 of 3 checkpoints are damaged");
        assert_contains(run_pserver(1, LIST("restore", "--checkpoint=6", victim.server.data_dir)),
                        "cannot be restored");
        assert_int_equal(follow_advice(fixture_refuses_to_start(&victim.server, NULL, 1)), STEPS - 2);
        fixture_start(&victim.server, NULL);
        assert_int_equal(workload_check(&victim.workload, &victim.server), STEPS - 2);
        fixture_stop(&victim.server);
    }
}

static void with_no_intact_checkpoint_the_store_is_refused_and_left_alone(void **state)
{
    (void)state;
    struct victim victim = new_victim();
    for (uint64_t step = STEPS - 2; step <= STEPS; step++) damage_weights_of(&victim, step);
    assert_contains(fixture_refuses_to_start(&victim.server, NULL, 1), "no older one is intact");
    assert_memory_equal(read_file(victim.path, NULL), victim.data, victim.bytes);
}

static void damage_to_an_older_checkpoint_does_not_stop_the_server(void **state)
{
    (void)state;
    struct victim victim = new_victim();
    damage_weights_of(&victim, STEPS - 1);
    assert_false(is_refused_or_right(&victim, "an older checkpoint"));
}

static void a_missing_or_empty_file_is_never_taken_for_a_new_store(void **state)
{
    (void)state;
    static const char *const files[] = {"data.mdb", "store.json"};
    struct victim victim = new_victim();
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        const char *path = store_path(&victim.server, files[i]), *aside = scratch_path("aside");
        assert_int_equal(rename(path, aside), 0);
        for (int attempt = 0; attempt < 4; attempt++) { /* A refusal must not let the next start in. */
            if (attempt == 2) write_file(path, "", 0);
            const char *refusal = fixture_refuses_to_start(&victim.server, NULL, 1);
            assert_contains(refusal, files[i]);
            assert_contains(refusal, "from a backup");
        }
        assert_int_equal(rename(aside, path), 0);
    }
    assert_false(is_refused_or_right(&victim, "none"));
}

static void a_data_file_from_another_store_is_refused(void **state)
{
    (void)state;
    struct victim victim = new_victim(), other = new_victim();
    write_file(victim.path, other.data, other.bytes);
    assert_contains(fixture_refuses_to_start(&victim.server, NULL, 1), "another store");
}

static void a_newer_format_is_refused_and_left_alone(void **state)
{
    (void)state;
    static const char identity[] = "{\"format_version\": 2, \"shards\": []}";
    struct victim victim = new_victim();
    write_file(store_path(&victim.server, "store.json"), identity, strlen(identity));
    assert_contains(fixture_refuses_to_start(&victim.server, NULL, 1), "Use a newer pserver");
    assert_contains(run_pserver(1, LIST("restore", "--checkpoint=5", victim.server.data_dir)),
                    "format version 2");
    assert_memory_equal(read_file(victim.path, NULL), victim.data, victim.bytes);
}

static void a_server_whose_store_is_moved_or_removed_writes_to_no_other(void **state)
{
    (void)state;
    struct fixture first = {0}, second = {0};
    struct tally *tally = TALLY(100000);
    ps_client *client = tally_serve(tally, &first, NULL);
    const char *moved = scratch_path("moved");
    assert_int_equal(rename(first.data_dir, moved), 0);
    second.data_dir = first.data_dir;
    ps_close(tally_serve(tally, &second, NULL));
    fixture_stop(&second);
    tally_train(tally, client, 3);
    assert_status(ps_checkpoint(client, &err), PS_IO, "moved, replaced or removed");
    assert_int_equal(run_program(LIST(built("bin/pserver"), "verify", second.data_dir), NULL, NULL), 0);

    assert_true(rename(second.data_dir, scratch_path("second")) == 0 && rename(moved, first.data_dir) == 0);
    assert_ok(ps_checkpoint(client, &err));
    assert_int_equal(unlink(text_of("%s/data.mdb", first.data_dir)), 0);
    tally_train(tally, client, 1);
    assert_status(ps_checkpoint(client, &err), PS_IO, "moved, replaced or removed");
    assert_int_equal(http_request(&first, "GET", "/readyz", NULL, NULL).status, 503);
    assert_int_equal(access(text_of("%s/data.mdb", first.data_dir), F_OK), -1);
    ps_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(flipped_bits_never_crash_or_give_wrong_weights),
        TEST(a_truncated_file_never_crashes_or_gives_wrong_weights),
        TEST(a_refusal_names_the_newest_intact_checkpoint_and_its_command_works),
        TEST(with_no_intact_checkpoint_the_store_is_refused_and_left_alone),
        TEST(damage_to_an_older_checkpoint_does_not_stop_the_server),
        TEST(a_missing_or_empty_file_is_never_taken_for_a_new_store),
        TEST(a_data_file_from_another_store_is_refused),
        TEST(a_newer_format_is_refused_and_left_alone),
        TEST(a_server_whose_store_is_moved_or_removed_writes_to_no_other),
    };
    return cmocka_run_group_tests_name("damage", tests, NULL, NULL);
}
