/* Saving the model on the caller's side, as it arrives. */
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "client/handle.h"
#include "common/model/safetensors.h"
#include "common/wire/specs.h"

#define RUN_BYTES MIB

struct save {
    struct call call;
    const char *path;
    int folder;
    struct safetensors_writer writer;
    struct spec *specs; /* they last as long as the reply */
    size_t count, next;
    uint64_t next_done; /* bytes of specs[next] that have been asked for */
    char *run;
    size_t run_bytes;
};

/* Points the call at the next run of the payload, less its padding. */
static ps_status expect_run(struct save *save, ps_error *err)
{
    part_list *parts = &save->call.in;
    parts->count = save->run_bytes = 0;
    while (save->next < save->count && save->run_bytes < RUN_BYTES) {
        uint64_t total = spec_bytes(&save->specs[save->next]);
        size_t bytes = MIN(total - save->next_done, RUN_BYTES - save->run_bytes);
        if (!array_reserve(parts, 2)) return ps_fail_memory(err, "a save");
        if (bytes) array_append(parts, (struct part){save->run + save->run_bytes, bytes, 0});
        save->run_bytes += bytes;
        save->next_done += bytes;
        if (save->next_done < total) break;
        if (total % FRAME_ALIGNMENT)
            array_append(parts, (struct part){save->call.reply_padding, frame_padded(total) - total, 0});
        save->next++;
        save->next_done = 0;
    }
    return PS_OK;
}

/* After a reconnect this runs again, and the file starts afresh. */
static ps_status begin_file(struct call *call, struct session *session, const struct frame *frame,
                            void *message, ps_error *err)
{
    (void)frame;
    struct save *save = (struct save *)call;
    const Wire__Model *model = message;
    history_note_step(&session->history, model->step);
    safetensors_close(&save->writer);
    save->count = model->n_parameters;
    save->next = save->next_done = call->reply_bytes = 0;
    ps_status status = specs_from_wire(model, &session->arena, &save->specs, err);
    if (!status) status = safetensors_begin(&save->writer, save->folder, save->path, model->step, err);
    for (size_t i = 0; i < save->count && !status; i++) {
        call->reply_bytes += frame_padded(spec_bytes(&save->specs[i]));
        status = safetensors_describe(&save->writer, &save->specs[i], err);
    }
    return status ? status : expect_run(save, err);
}

static ps_status write_run(struct call *call, ps_error *err)
{
    struct save *save = (struct save *)call;
    ps_status status = safetensors_write(&save->writer, save->run, save->run_bytes, err);
    return status ? status : expect_run(save, err);
}

ps_status ps_save_model(ps_client *client, const char *folder, ps_error *err)
{
    static const struct call_type type = {FRAME_FETCH_MODEL, &wire__model__descriptor, begin_file, write_run};
    ps_status status = handle_enter(client, __func__, err);
    if (status) return status;
    if (!folder || !*folder)
        return ps_fail(err, PS_INVALID, "save: the folder is %s, expected a path", folder ? "empty" : "NULL");
    struct save save = {
        .path = folder, .folder = folder_enter_path(AT_FDCWD, folder, 0777, 0), .writer.file.fd = -1};
    if (save.folder < 0)
        return ps_fail(err, PS_IO, "save: cannot open the folder %.300s: %s", folder, strerror(errno));
    save.run = malloc(RUN_BYTES);
    call_begin(&save.call, &type, "save");
    status = save.run ? call_seal(&save.call, NULL, err) : ps_fail_memory(err, "a save");
    if (!status) status = client_run(client, &save.call, err);
    if (!status) status = safetensors_publish(&save.writer, err);
    safetensors_close(&save.writer);
    call_free(&save.call);
    free(save.run);
    close(save.folder);
    return status;
}
