/* Work on other threads or in a forked child, where cmocka's assertions cannot be used. */
#pragma once

#include "tests/support/fixture.h"

typedef ps_status crew_job(void *context, size_t member, ps_error *err);

struct crew;

/* The members begin together. */
struct crew *crew_start(size_t members, crew_job *job, void *context);
/* Waits for them, and fails the test if any did not return PS_OK. */
void crew_finish(struct crew *crew);
/* Runs the job in a child of this process, which must end normally with PS_OK. */
void crew_fork(crew_job *job, void *context);

/* Returns when the process has stopped. */
void crew_freeze(const struct process *process);
void crew_thaw(const struct process *process);
