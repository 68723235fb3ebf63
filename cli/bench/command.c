/* pserver bench: which workloads to run, and cleaning up after them. */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/bench/children.h"
#include "cli/bench/kernel.h"
#include "cli/bench/storage.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "common/bounds.h"
#include "common/text.h"

#define DENSE_BYTES 100000000
/* clang-format off */
#define TINY {.kind = MODEL_TINY}
#define DENSE {.bytes = DENSE_BYTES, .tensors = 1}
#define RESNET {.kind = MODEL_RESNET50}
/* clang-format on */

static const struct entry {
    struct workload workload;
    /* If it does not time steps. */
    ps_status (*measure)(uint64_t bytes, const struct bench_settings *settings, struct report *report,
                         ps_error *err);
} standard[] = {
    {.workload = {"tiny-tcp", TINY, {.tcp_only = true}}},
    {.workload = {"tiny-paddle-tcp", TINY, {.calls = CALLS_PADDLE, .tcp_only = true}}},
    {.workload = {"tiny-shm", TINY, {0}}},
    {.workload = {"dense-tcp", DENSE, {.tcp_only = true}}},
    {.workload = {"dense-shm", DENSE, {0}}},
    {.workload = {"resnet-tcp", RESNET, {.calls = CALLS_PIPELINED, .tcp_only = true}}},
    {.workload = {"resnet-bf16-tcp",
                  RESNET,
                  {.calls = CALLS_PIPELINED, .tcp_only = true, .wire_dtype = PS_BFLOAT16}}},
    {.workload = {"resnet-shm", RESNET, {.calls = CALLS_PIPELINED}}},
    {.workload = {"resnet-allocated-shm", RESNET, {.calls = CALLS_PIPELINED, .library_buffers = true}}},
    {{"adam", DENSE, {0}}, kernel_measure},
    {{"checkpoint", {.bytes = GIB}, {0}}, storage_measure_checkpoints},
    {{"save", {.bytes = GIB}, {0}}, storage_measure_saves},
};

struct settings {
    struct bench_settings bench;
    const char *workloads, *parent_folder;
    struct workload custom;
    int optimizer, calls, transport, wire_dtype;
    bool json;
};

static bool parse(int argc, char **argv, struct settings *s, int *exit_code)
{
    *s = (struct settings){.bench = {.trainers = 1, .rounds = 3, .seconds = 0.5}, .custom.name = "custom"};
    const struct flag flags[] = {
        {"workloads", FLAG_TEXT, &s->workloads, "NAME,...", "from the list above (default: all that apply)",
         0, 0},
        {"server", FLAG_TEXT, &s->bench.server, "HOST:PORT",
         "load this one, through a scratch model that leaves its own alone (default: start one)", 0, 0},
        {"trainers", FLAG_INTEGER, &s->bench.trainers, "N", "processes that push at once (default 1)", 1,
         1024},
        {"optimizer", FLAG_CHOICE, &s->optimizer, "sgd|adam", "of the steps (default sgd)", 0, 0},
        {"seconds", FLAG_SECONDS, &s->bench.seconds, "SECONDS", "of each round (default 0.5)", 0, 0},
        {"rounds", FLAG_INTEGER, &s->bench.rounds, "N", "the figures are medians over these (default 3)", 1,
         MAX_ROUNDS},
        {"json", FLAG_BOOL, &s->json, NULL, "print JSON, with times in seconds, instead of a table", 0, 0},
        {"data_dir", FLAG_TEXT, &s->parent_folder, "FOLDER",
         "where its own server's store is made, and removed (default: $TMPDIR or /var/tmp)", 0, 0},
        {"size", FLAG_BYTES, &s->custom.model.bytes, "SIZE",
         "time steps on a model of this size; with --workloads, the size for adam, checkpoint and save", 0,
         0},
        {"tensors", FLAG_INTEGER, &s->custom.model.tensors, "N",
         "with --size: cut into this many (default 1)", 1, MAX_PARAMETERS},
        {"calls", FLAG_CHOICE, &s->calls, "whole|pipelined|paddle",
         "with --size: one request, one for each tensor, or the Paddle ABI (default whole)", 0, 0},
        {"transport", FLAG_CHOICE, &s->transport, "auto|tcp",
         "with --size (default auto: shared memory on one host)", 0, 0},
        {"wire_dtype", FLAG_CHOICE, &s->wire_dtype, "float32|bfloat16|float16",
         "with --size (default float32)", 0, 0},
        {"allocated", FLAG_BOOL, &s->custom.trainer.library_buffers, NULL,
         "with --size: use buffers from ps_allocate", 0, 0},
        {0},
    };
    const struct command_line line = {
        "pserver bench [FLAGS]",
        "Times steps (push a gradient, pull the weights), checkpoints and saves, and checks the weights\n"
        "afterwards. A ceiling is a bare loop that moves the same bytes in the same run. The workloads:\n\n"
        "  tiny-tcp, tiny-paddle-tcp, tiny-shm   two tensors, of 2,000 and 3,000 bytes\n"
        "  dense-tcp, dense-shm                  one tensor of 100 MB\n"
        "  resnet-tcp, resnet-bf16-tcp,          ResNet-50's 161 tensors, each a request, all in flight\n"
        "  resnet-shm, resnet-allocated-shm\n"
        "  adam                                  the update of 100 MB by itself\n"
        "  checkpoint, save                      1 GiB; these need 3 GiB of memory and 8 GiB of disk",
        flags, NULL};
    return flags_parse(&line, argc, argv, exit_code);
}

static ps_status settle_custom(struct settings *s, ps_error *err)
{
    struct model_plan *model = &s->custom.model;
    bool shaped =
        model->tensors || s->calls || s->transport || s->wire_dtype || s->custom.trainer.library_buffers;
    if (shaped && (!model->bytes || s->workloads))
        return ps_fail(err, PS_INVALID,
                       "--tensors, --calls, --transport, --wire_dtype and --allocated describe a "
                       "model of your own: give --size with them, and no --workloads");
    model->tensors = MAX(model->tensors, 1);
    if (model->bytes && model->bytes < MAX(model->tensors * sizeof(float), 16))
        return ps_fail(err, PS_INVALID, "--size is %zu bytes, expected at least 16, and 4 for each tensor",
                       (size_t)model->bytes);
    s->custom.trainer.calls = (enum calls)s->calls;
    s->custom.trainer.tcp_only = s->transport;
    s->custom.trainer.wire_dtype = (const ps_dtype[]){PS_FLOAT32, PS_BFLOAT16, PS_FLOAT16}[s->wire_dtype];
    if (s->calls == CALLS_PADDLE &&
        (s->wire_dtype || s->custom.trainer.library_buffers || model->bytes / model->tensors > INT_MAX - 4))
        return ps_fail(err, PS_INVALID,
                       "the Paddle ABI has no --wire_dtype, no --allocated and no tensor of 2 GiB or more");
    return PS_OK;
}

static bool needs_own_server(const struct entry *entry)
{
    return entry->measure || entry->workload.trainer.calls == CALLS_PADDLE;
}

typedef ARRAY(struct entry) entry_list;

static ps_status add_named(const char *name, size_t length, entry_list *chosen, ps_error *err)
{
    name = text_trim(name, &length);
    for (size_t i = 0; i < COUNT_OF(standard); i++) {
        const char *known = standard[i].workload.name;
        if (strlen(known) != length || strncasecmp(known, name, length) != 0) continue;
        if (!array_reserve(chosen, 1)) return ps_fail_memory(err, "the workloads");
        array_append(chosen, standard[i]);
        return PS_OK;
    }
    if (!length) return PS_OK;
    return ps_fail(err, PS_INVALID, "there is no workload '%.*s'; 'pserver bench --help' lists them",
                   (int)MIN(length, 100), name);
}

static ps_status choose(const struct settings *s, entry_list *chosen, ps_error *err)
{
    if (!array_reserve(chosen, COUNT_OF(standard))) return ps_fail_memory(err, "the workloads");
    uint64_t size = s->custom.model.bytes;
    if (size && !s->workloads) array_append(chosen, (struct entry){.workload = s->custom});
    for (size_t i = 0; i < COUNT_OF(standard) && !size && !s->workloads; i++)
        if (!s->bench.server || !needs_own_server(&standard[i])) array_append(chosen, standard[i]);
    ps_status status = PS_OK;
    for (const char *name = s->workloads; name && !status;
         name = strchr(name, ',') ? strchr(name, ',') + 1 : NULL)
        status = add_named(name, strcspn(name, ","), chosen, err);
    for (struct entry *entry = chosen->items; entry != chosen->items + chosen->count && !status; entry++) {
        if (s->bench.server && needs_own_server(entry))
            return ps_fail(err, PS_INVALID, "%s needs a server of the benchmark's own: leave out --server",
                           entry->workload.name);
        if (size && s->workloads && !entry->measure)
            return ps_fail(err, PS_INVALID, "%s has a size of its own: leave out --size or --workloads",
                           entry->workload.name);
        if (size && entry->measure) entry->workload.model.bytes = size;
        entry->workload.model.adam = s->optimizer;
    }
    return status;
}

static int run_all(const struct settings *s, const entry_list *chosen)
{
    struct report report = {.rows = s->json ? json_array() : NULL};
    ps_error err;
    ps_status status = PS_OK;
    if (!s->bench.server) unsetenv("PSERVER_TOKEN"); /* It is meant for some other server. */
    for (const struct entry *entry = chosen->items; entry != chosen->items + chosen->count && !status;
         entry++) {
        status = entry->measure ? entry->measure(entry->workload.model.bytes, &s->bench, &report, &err)
                                : steps_measure(&entry->workload, &s->bench, &report, &err);
        if (status) error_set(&err, status, "%s: %s", entry->workload.name, err.text);
    }
    report_finish(&report);
    fflush(stdout);
    return exit_code_for(status, &err);
}

/* The work is a child's, so that however it ends, even by Ctrl-C, this process removes the gigabytes it
 * wrote. */
static ps_status supervise(struct settings *s, const entry_list *chosen, int *exit_code, ps_error *err)
{
    const char *parent = s->parent_folder ? s->parent_folder : getenv("TMPDIR");
    if (!parent || !*parent) parent = "/var/tmp";
    static char folder[PATH_MAX / 2];
    snprintf(folder, sizeof folder, "%s/pserver-bench-XXXXXX", parent);
    sigset_t awaited, before;
    sigemptyset(&awaited);
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGCHLD};
    for (size_t i = 0; i < COUNT_OF(signals); i++) sigaddset(&awaited, signals[i]);
    sigprocmask(SIG_BLOCK, &awaited, &before);
    signal(SIGCHLD, SIG_DFL);
    s->bench.folder = mkdtemp(folder);
    if (!s->bench.folder)
        return ps_fail(err, PS_IO, "cannot make a folder in %.300s: %s. Give --data_dir", parent,
                       strerror(errno));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t child = child_fork();
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &before, NULL);
        _exit(run_all(s, chosen));
    }
    int received = SIGCHLD, outcome = -1;
    while (child > 0 && received == SIGCHLD && waitpid(child, &outcome, WNOHANG) == 0)
        sigwait(&awaited, &received);
    if (received != SIGCHLD) kill(child, SIGKILL);
    while (wait(NULL) > 0) {
    }
    remove_folder(folder);
    *exit_code = received != SIGCHLD  ? 128 + received
                 : WIFEXITED(outcome) ? WEXITSTATUS(outcome)
                                      : EXIT_FAILURE;
    return child > 0 ? PS_OK : ps_fail(err, PS_IO, "cannot start a process");
}

int command_bench(int argc, char **argv)
{
    struct settings settings;
    int exit_code;
    if (!parse(argc, argv, &settings, &exit_code)) return exit_code;
    entry_list chosen = {0};
    ps_error err;
    ps_status status = settle_custom(&settings, &err);
    if (!status) status = choose(&settings, &chosen, &err);
    if (!status) status = supervise(&settings, &chosen, &exit_code, &err);
    array_free(&chosen);
    return status ? exit_code_for(status, &err) : exit_code;
}
