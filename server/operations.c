#include "server/operations.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/model/safetensors.h"
#include "common/text.h"

enum { MAX_SAVE_NAME_BYTES = 1024 };

ps_status operation_check_ready(struct server *server, ps_error *err)
{
    struct store_info info;
    struct checkpoint_report report;
    store_info(server->store, &info);
    checkpointer_report(server->checkpointer, &report);
    if (info.failure.code) return ps_fail(err, PS_UNAVAILABLE, "%s", info.failure.text);
    if (report.failure.code)
        return ps_fail(err, PS_UNAVAILABLE, "checkpoints are failing: %s", report.failure.text);
    return PS_OK;
}

ps_status operation_checkpoint(struct server *server, struct waiter *waiter, struct checkpoint_report *report,
                               ps_error *err)
{
    struct store_info info;
    store_info(server->store, &info);
    ps_status status = checkpointer_await(server->checkpointer, info.change, waiter, err);
    checkpointer_report(server->checkpointer, report);
    return status;
}

static struct wait waiting_for(struct server *server, const char *what, struct waiter *waiter)
{
    return (struct wait){.waiter = waiter, .what = what, .work_done = store_work_done(server->store)};
}

/* Reading one snapshot's weights, which stops if the server does. */
struct reading {
    struct server *server;
    struct snapshot snapshot;
    struct safetensors_writer *writer; /* either */
    struct summary *summary;           /* or */
};

static ps_status consume(void *context, const void *data, size_t bytes, ps_error *err)
{
    struct reading *reading = context;
    *store_work_done(reading->server->store) += bytes;
    ps_status status = server_check_running(reading->server, err);
    if (!status && reading->summary) summary_add(reading->summary, data, bytes / sizeof(float));
    return status || !reading->writer ? status : safetensors_write(reading->writer, data, bytes, err);
}

static ps_status read_entry(struct reading *reading, const struct entry *entry, ps_error *err)
{
    ps_status status = snapshot_read_weights(&reading->snapshot, entry, consume, reading, err);
    if (status == PS_DEVICE) store_fail(reading->server->store, err);
    return status;
}

/* Gives the name without empty or "." components. */
static ps_status clean_name(const char *name, char clean[MAX_SAVE_NAME_BYTES + 1], ps_error *err)
{
    size_t length = strlen(name), at = 0;
    const char *trimmed = text_trim(name, &length), *fault = NULL;
    char components[MAX_SAVE_NAME_BYTES + 1], *rest;
    snprintf(components, sizeof components, "%.*s", (int)length, trimmed);
    for (char *part = strtok_r(components, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
        if (strcmp(part, "..") == 0) fault = "contains '..'";
        if (strlen(part) > NAME_MAX) fault = "has a component of over 255 bytes";
        if (strcmp(part, ".") != 0)
            at += snprintf(clean + at, MAX_SAVE_NAME_BYTES + 1 - at, "%s%s", at ? "/" : "", part);
    }
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)trimmed[i] < ' ') fault = "contains a control character";
    if (!at) fault = "is empty";
    if (length && (*trimmed == '/' || *trimmed == '~')) fault = "is absolute";
    if (length > MAX_SAVE_NAME_BYTES) fault = "is over 1,024 bytes long";
    if (!fault) return PS_OK;
    return ps_fail(err, PS_INVALID, "the path '%.200s' %s, expected the name of a folder under --save_dir",
                   name, fault);
}

static ps_status open_save_folder(const struct server *server, const char *name, int *folder, ps_error *err)
{
    int root = folder_enter(AT_FDCWD, server->save_dir, 0700, 0);
    if (root < 0)
        return ps_fail(err, PS_IO, "cannot open --save_dir %.300s: %s", server->save_dir, strerror(errno));
    *folder = folder_enter_path(root, name, 0777, O_NOFOLLOW);
    int failure = errno;
    close(root);
    if (*folder >= 0) return PS_OK;
    if (failure == ENOTDIR || failure == ELOOP)
        return ps_fail(
            err, PS_INVALID,
            "the path '%.200s' goes through a symbolic link or a file, expected only folders under "
            "--save_dir",
            name);
    return ps_fail(err, PS_IO, "cannot create '%.200s' in %.200s: %s", name, server->save_dir,
                   strerror(failure));
}

static ps_status write_model(struct reading *reading, int folder, struct saved *saved, ps_error *err)
{
    const struct catalog *catalog = reading->snapshot.facts.catalog;
    struct safetensors_writer writer;
    reading->writer = &writer;
    saved->step = reading->snapshot.facts.step;
    saved->tensors = catalog->count;
    ps_status status = safetensors_begin(&writer, folder, saved->path, saved->step, err);
    for (size_t i = 0; i < catalog->count && !status; i++)
        status = safetensors_describe(&writer, &catalog->entries[i].spec, err);
    for (size_t i = 0; i < catalog->count && !status; i++)
        status = read_entry(reading, &catalog->entries[i], err);
    if (!status) status = safetensors_publish(&writer, err);
    saved->bytes = writer.total_bytes;
    safetensors_close(&writer);
    reading->writer = NULL;
    return status;
}

ps_status operation_save(struct server *server, struct waiter *waiter, const char *name, bool overwrite,
                         struct saved *saved, ps_error *err)
{
    char clean[MAX_SAVE_NAME_BYTES + 1];
    ps_status status = clean_name(name, clean, err);
    if (status) return status;
    size_t folder_length =
        (size_t)snprintf(saved->path, sizeof saved->path, "%s/%s", server->save_dir, clean);

    struct reading reading = {.server = server};
    struct stat existing;
    int folder = -1;
    status = turn_take(&server->saving, waiting_for(server, "another save", waiter), err);
    if (status) return status;
    status = store_snapshot(server->store, SNAPSHOT_WEIGHTS, 0, waiter, &reading.snapshot, err);
    if (!status && !reading.snapshot.facts.catalog)
        status =
            ps_fail(err, PS_UNINITIALIZED, "there is no model to save: a trainer must initialise one first");
    if (!status) status = open_save_folder(server, clean, &folder, err);
    if (!status && !overwrite && fstatat(folder, SAFETENSORS_FILE, &existing, AT_SYMLINK_NOFOLLOW) == 0)
        status =
            ps_fail(err, PS_EXISTS,
                    "a model is already saved as '%.200s'; to replace it, add \"overwrite\": true", clean);
    if (!status) status = write_model(&reading, folder, saved, err);
    snapshot_free(&reading.snapshot);
    turn_end(&server->saving);
    if (folder >= 0) close(folder);
    snprintf(saved->path + folder_length, sizeof saved->path - folder_length, "/" SAFETENSORS_FILE);
    return status;
}

ps_status operation_visit_layers(struct server *server, struct waiter *waiter,
                                 bool (*visit)(void *context, const struct layer *layer), void *context,
                                 uint64_t *step, ps_error *err)
{
    struct reading reading = {.server = server};
    ps_status status =
        turn_take(&server->summarising, waiting_for(server, "another request for statistics", waiter), err);
    if (status) return status;
    status = store_snapshot(server->store, SNAPSHOT_WEIGHTS, 0, waiter, &reading.snapshot, err);
    const struct model_facts *facts = &reading.snapshot.facts;
    *step = facts->step;
    for (size_t i = 0; !status && facts->catalog && i < facts->catalog->count; i++) {
        const struct entry *entry = &facts->catalog->entries[i];
        struct layer layer = {&entry->spec, facts->counters[i].version, {0}, reading.snapshot.gradients[i]};
        reading.summary = &layer.value;
        status = read_entry(&reading, entry, err);
        reading.summary = NULL;
        if (!status && !visit(context, &layer)) status = ps_fail_memory(err, "the layers' statistics");
    }
    snapshot_free(&reading.snapshot);
    turn_end(&server->summarising);
    return status;
}
