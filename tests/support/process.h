/* Child processes for tests. Whatever fails here fails the test. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* cmocka.h needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* A list of strings that ends in NULL. */
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Polls until the condition holds. The limit only keeps a broken test from hanging. */
#define EVENTUALLY(condition)                                                 \
    for (unsigned polls = 0; !(condition); poll_again(++polls, #condition)) { \
    }
void poll_again(unsigned polls, const char *condition);

#define assert_contains(text, part) check_contains((text), (part), __FILE__, __LINE__)
void check_contains(const char *text, const char *part, const char *file, int line);

struct process {
    pid_t pid; /* 0 once it has been waited for */
    char output_path[PATH_MAX];
};

/* Each test gets a scratch folder, and its teardown ends its processes and fails it on a sanitizer's report.
 */
int scratch_set_up(void **state);
int scratch_tear_down(void **state);
#define TEST(function) cmocka_unit_test_setup_teardown(function, scratch_set_up, scratch_tear_down)

/* What these return lasts until the test ends. Like cmocka's assertions, they are for its main thread only.
 */
void *scratch_memory(size_t bytes);
const char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *scratch_path(const char *name);
/* With a zero byte after its contents. `bytes` may be NULL. */
const char *read_file(const char *path, size_t *bytes);
void write_file(const char *path, const void *data, size_t bytes);
/* A path under the build folder that this test was built in. */
const char *built(const char *path);

/* `environment` is NULL or a list of NAME=VALUE. Its stdout and stderr go to one file. */
void process_start(struct process *process, const char *const *argv, const char *const *environment);
const char *process_output(const struct process *process);
bool process_has_ended(const struct process *process);
/* The exit code, or 128 plus the signal. */
int process_wait(struct process *process);
/* All three in turn. `output` may be NULL. */
int run_program(const char *const *argv, const char *const *environment, const char **output);
