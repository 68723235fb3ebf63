#include "server/server.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

#include "common/files.h"
#include "common/log.h"
#include "common/memory.h"
#include "store/resume.h"

/* A wrong --save_dir is better found now than by the save at the end of a long run. */
static ps_status settle_save_dir(struct server *server, ps_error *err)
{
    const char *given = server->options.save_dir;
    if (!given) {
        snprintf(server->save_dir, sizeof server->save_dir, "%s/models", server->archive->folder.path);
        return PS_OK;
    }
    int fd = folder_enter(AT_FDCWD, given, 0700, 0);
    struct atomic_file trial = {.fd = -1};
    int failure =
        fd >= 0 && realpath(given, server->save_dir) ? atomic_file_begin(&trial, fd, "", 0600) : errno;
    atomic_file_close(&trial);
    ps_status status =
        failure ? ps_fail(err, PS_IO, "cannot write in --save_dir %.300s: %s%s", given, strerror(failure),
                          fd < 0 && failure == ENOENT ? "; only its last component is created" : "")
                : PS_OK;
    if (fd >= 0) close(fd);
    return status;
}

ps_status server_init(struct server *server, const struct server_options *options, struct archive *archive,
                      ps_error *err)
{
    *server = (struct server){.options = *options,
                              .archive = archive,
                              .started_ns = now_ns(),
                              .scratch_lock = PTHREAD_MUTEX_INITIALIZER,
                              .source.capacity_bytes = memory_limit(),
                              .saving = TURN_INIT,
                              .summarising = TURN_INIT};
    bool automatic = options->request_budget == AUTOMATIC_BUDGET;
    budget_init(&server->budget, automatic ? server->source.capacity_bytes / 8 : options->request_budget);
    ps_status status = id_random(&server->local_socket, err);
    return status ? status : settle_save_dir(server, err);
}

static void log_start(const struct server *server, const struct resumed *resumed)
{
    const struct backends *backends = &server->source.backends;
    char state[64] = "new", backend[2 * sizeof backends->cpu->name + 64];
    if (resumed->model) snprintf(state, sizeof state, "resumed at step %" PRIu64, resumed->model->facts.step);
    if (backends->gpu && !backends->all_on_gpu)
        snprintf(backend, sizeof backend, "%s for large parameters, otherwise %s", backends->gpu->name,
                 backends->cpu->name);
    else
        snprintf(backend, sizeof backend, "%s", backends->gpu ? backends->gpu->name : backends->cpu->name);
    log_line("store %s: %s, mode async, back end %s", server->archive->folder.path, state, backend);
    if (resumed->after_crash && resumed->model)
        log_line("the last server did not shut down cleanly: any pushes after step %" PRIu64 " are lost",
                 resumed->model->facts.step);
    if (resumed->damaged_dropped)
        log_line("%zu older checkpoints were damaged and have been dropped; check the disk",
                 resumed->damaged_dropped);
}

ps_status server_load(struct server *server, const struct backends *backends, struct workers *workers,
                      ps_error *err)
{
    server->workers = workers;
    server->source.backends = *backends;
    struct resumed resumed;
    ps_status status = resume_newest(server->archive, &server->source, workers, &resumed, err);
    if (status) return status;
    malloc_trim(0); /* of the decoded manifests */
    log_start(server, &resumed);
    status = store_create(&server->source, resumed.model, server->archive->epochs, server->options.pin_budget,
                          &server->store, err);
    if (status) {
        free(resumed.base.cells);
        return status;
    }
    status = checkpointer_start(server->archive, server->store, resumed.base, server->options.checkpoints,
                                &server->checkpointer, err);
    if (!status) server->phase = SERVER_RUNNING;
    return status;
}

ps_status server_close(struct server *server, ps_error *err)
{
    ps_status status = PS_OK;
    if (server->checkpointer) {
        struct checkpoint_report last;
        status = checkpointer_stop(server->checkpointer, &last, err);
        if (status)
            error_set(err, status, "the last checkpoint failed, so steps after %" PRIu64 " may be lost: %s",
                      last.step, err->text);
        else
            log_line("stopped cleanly at step %" PRIu64, last.step);
    }
    store_free(server->store);
    budget_free(&server->budget);
    return status;
}

ps_status server_check_running(const struct server *server, ps_error *err)
{
    enum server_phase phase = server->phase;
    if (phase == SERVER_RUNNING) return PS_OK;
    return ps_fail(err, PS_UNAVAILABLE, "the server is %s",
                   phase == SERVER_LOADING ? "still loading its checkpoint" : "shutting down");
}
