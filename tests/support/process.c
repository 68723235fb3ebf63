#include "tests/support/process.h"

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/arena.h"
#include "common/array.h"

enum { POLL_US = 2000, MOST_POLLS = 30000 };

static char scratch[PATH_MAX / 2];
static struct arena strings;
static ARRAY(pid_t) running;
static unsigned started;

void poll_again(unsigned polls, const char *condition)
{
    if (polls > MOST_POLLS) fail_msg("this never came true: %s", condition);
    usleep(POLL_US);
}

void check_contains(const char *text, const char *part, const char *file, int line)
{
    if (text && strstr(text, part)) return;
    print_error("expected \"%s\" in: %s\n", part, text ? text : "(nothing)");
    _fail(file, line);
}

void *scratch_memory(size_t bytes)
{
    void *memory = arena_array(&strings, 1, bytes);
    assert_non_null(memory);
    return memory;
}

const char *text_of(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    assert_true(length >= 0);
    const char *kept = arena_copy(&strings, text, (size_t)length);
    free(text);
    return kept;
}

const char *scratch_path(const char *name)
{
    return text_of("%s/%s", scratch, name);
}

const char *read_file(const char *path, size_t *bytes)
{
    struct stat status = {0};
    FILE *file = fopen(path, "re");
    if (!file || fstat(fileno(file), &status) != 0) fail_msg("cannot read %s", path);
    size_t room = status.st_size ? (size_t)status.st_size : 16384; /* Files in /proc have no size. */
    char *data = arena_take(&strings, room + 1);
    size_t length = fread(data, 1, room, file);
    fclose(file);
    data[length] = '\0';
    if (bytes) *bytes = length;
    return data;
}

void write_file(const char *path, const void *data, size_t bytes)
{
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

const char *built(const char *path)
{
    return text_of("%s/%s", TEST_BUILD, path);
}

static const char *output_path(unsigned number)
{
    return scratch_path(text_of("output-%u", number));
}

void process_start(struct process *process, const char *const *argv, const char *const *environment)
{
    snprintf(process->output_path, sizeof process->output_path, "%s", output_path(started++));
    int output = open(process->output_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    assert_true(output >= 0 && array_reserve(&running, 1));
    process->pid = fork();
    assert_true(process->pid >= 0);
    if (process->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* Even a test that crashes leaves no server behind. */
        dup2(output, STDOUT_FILENO);
        dup2(output, STDERR_FILENO);
        for (; environment && *environment; environment++) putenv((char *)*environment);
        execvp(argv[0], (char *const *)argv);
        perror(argv[0]);
        _exit(127);
    }
    close(output);
    array_append(&running, process->pid);
}

const char *process_output(const struct process *process)
{
    return read_file(process->output_path, NULL);
}

bool process_has_ended(const struct process *process)
{
    siginfo_t info = {0};
    return !process->pid ||
           (waitid(P_PID, (id_t)process->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid);
}

int process_wait(struct process *process)
{
    assert_true(process->pid > 0);
    EVENTUALLY(process_has_ended(process));
    int status;
    assert_int_equal(waitpid(process->pid, &status, 0), process->pid);
    for (size_t i = 0; i < running.count; i++)
        if (running.items[i] == process->pid) running.items[i] = running.items[--running.count];
    process->pid = 0;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int run_program(const char *const *argv, const char *const *environment, const char **output)
{
    struct process process;
    process_start(&process, argv, environment);
    int code = process_wait(&process);
    if (output) *output = process_output(&process);
    return code;
}

int scratch_set_up(void **state)
{
    (void)state;
    const char *temporary = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/pserver-test-XXXXXX", temporary ? temporary : "/tmp");
    strings = ARENA_UNLIMITED;
    started = 0;
    if (!mkdtemp(scratch)) return -1;
    /* No test may meet the user's own settings or store. */
    unsetenv("PSERVER_TOKEN");
    unsetenv("PSERVER_TIMEOUT");
    unsetenv("RANK");
    unsetenv("SLURM_PROCID");
    return setenv("XDG_STATE_HOME", scratch_path("state"), 1);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

int scratch_tear_down(void **state)
{
    (void)state;
    for (size_t i = 0; i < running.count; i++) {
        kill(running.items[i], SIGKILL);
        waitpid(running.items[i], NULL, 0);
    }
    array_free(&running);
    int result = 0;
    for (unsigned i = 0; i < started; i++) {
        const char *output = read_file(output_path(i), NULL);
        if (!strstr(output, "Sanitizer") && !strstr(output, "runtime error:") && !strstr(output, "Assertion"))
            continue;
        fputs(output, stderr);
        result = -1;
    }
    arena_free(&strings);
    return nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS) ? -1 : result;
}
