#include "tests/support/crew.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

struct member {
    struct crew *crew;
    pthread_t thread;
    ps_status status;
    ps_error err;
};

struct crew {
    crew_job *job;
    void *context;
    pthread_barrier_t gate;
    size_t count;
    struct member members[];
};

static void *member_main(void *argument)
{
    struct member *member = argument;
    struct crew *crew = member->crew;
    pthread_barrier_wait(&crew->gate);
    member->status = crew->job(crew->context, (size_t)(member - crew->members), &member->err);
    return NULL;
}

struct crew *crew_start(size_t members, crew_job *job, void *context)
{
    struct crew *crew = scratch_memory(sizeof *crew + members * sizeof *crew->members);
    *crew = (struct crew){.job = job, .context = context, .count = members};
    assert_int_equal(pthread_barrier_init(&crew->gate, NULL, (unsigned)members), 0);
    for (struct member *member = crew->members; member < crew->members + members; member++) {
        member->crew = crew;
        assert_int_equal(pthread_create(&member->thread, NULL, member_main, member), 0);
    }
    return crew;
}

void crew_finish(struct crew *crew)
{
    for (size_t i = 0; i < crew->count; i++) pthread_join(crew->members[i].thread, NULL);
    pthread_barrier_destroy(&crew->gate);
    for (size_t i = 0; i < crew->count; i++)
        if (crew->members[i].status) fail_msg("thread %zu: %s", i, crew->members[i].err.text);
}

void crew_fork(crew_job *job, void *context)
{
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        ps_error err = {0};
        alarm(60);
        ps_status status = job(context, 0, &err);
        if (status) dprintf(STDOUT_FILENO, "the child failed: %s\n", err.text);
        _exit((int)status);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (WIFSIGNALED(status)) fail_msg("the child died of signal %d", WTERMSIG(status));
    assert_int_equal(WEXITSTATUS(status), PS_OK);
}

void crew_freeze(const struct process *process)
{
    assert_true(process->pid > 0 && kill(process->pid, SIGSTOP) == 0);
    assert_int_equal(waitid(P_PID, (id_t)process->pid, &(siginfo_t){0}, WSTOPPED), 0);
}

void crew_thaw(const struct process *process)
{
    assert_true(process->pid > 0 && kill(process->pid, SIGCONT) == 0);
}
