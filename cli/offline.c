/* The commands that work on a store with no server. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "store/resume.h"

static ps_status verify_all(struct archive *archive, ps_error *err)
{
    size_t damaged = 0;
    if (!archive->checkpoints.count)
        return ps_fail(err, PS_NOT_FOUND,
                       "store %.300s has no checkpoints: no trainer has declared a model in it",
                       archive->folder.path);
    printf("%10s  %12s  %-20s  %s\n", "checkpoint", "step", "time", "state");
    for (size_t i = 0; i < archive->checkpoints.count; i++) {
        const struct checkpoint *checkpoint = &archive->checkpoints.items[i];
        ps_status status = resume_verify(archive, checkpoint, err);
        if (status && status != PS_DAMAGED) return status;
        damaged += status == PS_DAMAGED;
        char when[32];
        time_t seconds = checkpoint->unix_ms / 1000;
        strftime(when, sizeof when, "%Y-%m-%dT%H:%M:%SZ", gmtime(&seconds));
        printf("%10" PRIu64 "  %12" PRIu64 "  %-20s  %s%s%s\n", checkpoint->generation, checkpoint->step,
               when, status ? "damaged: " : "intact", status ? err->text : "",
               checkpoint->replaced ? ", kept from before a reset or restore" : "");
        fflush(stdout);
    }
    if (!damaged) return PS_OK;
    return ps_fail(err, PS_DAMAGED, "store %.300s: %zu of %zu checkpoints are damaged", archive->folder.path,
                   damaged, archive->checkpoints.count);
}

int command_verify(int argc, char **argv)
{
    const char *path = NULL;
    const struct command_line line = {
        "pserver verify DATA_DIR",
        "Lists the checkpoints of a store that no server is using, and checks every byte of each.\n"
        "Exits with 0 if all are intact, and with 1 otherwise.",
        &(const struct flag){0}, &path};
    int exit_code;
    if (!flags_parse(&line, argc, argv, &exit_code)) return exit_code;
    struct archive archive;
    ps_error err;
    ps_status status = archive_open(path, false, &archive, &err);
    if (!status) status = verify_all(&archive, &err);
    archive_close(&archive);
    return exit_code_for(status, &err);
}

int command_restore(int argc, char **argv)
{
    const char *path = NULL;
    uint64_t generation = 0;
    const struct flag flags[] = {
        {"checkpoint", FLAG_INTEGER, &generation, "N",
         "the one to go back to, as 'pserver verify' numbers them", 1, (uint64_t)1 << 53},
        {0},
    };
    const struct command_line line = {
        "pserver restore --checkpoint N DATA_DIR",
        "Makes a kept checkpoint the one that the next server resumes from. The store must not be in use.\n"
        "The state that this replaces is kept, so a restore can be undone by another.",
        flags, &path};
    int exit_code;
    if (!flags_parse(&line, argc, argv, &exit_code)) return exit_code;
    ps_error err;
    if (!generation)
        return exit_code_for(
            ps_fail(&err, PS_INVALID, "expected %s; 'pserver verify' lists the checkpoints", line.usage),
            &err);
    struct archive archive;
    ps_status status = archive_open(path, false, &archive, &err);
    if (!status) status = resume_go_back(&archive, generation, &err);
    if (!status) printf("The next server resumes at step %" PRIu64 ".\n", archive_newest(&archive)->step);
    archive_close(&archive);
    return exit_code_for(status, &err);
}
