/* Real servers on loopback, their clients and their admin ports. */
#pragma once

#include <jansson.h>

#include "pserver.h"
#include "tests/support/process.h"

#define assert_ok(call) assert_status(call, PS_OK, "")
/* The call takes `&err`. */
#define assert_status(call, status, part_of_text)                                 \
    do {                                                                          \
        ps_error err = {0};                                                       \
        check_status((call), &err, (status), (part_of_text), __FILE__, __LINE__); \
    } while (0)
void check_status(ps_status got, const ps_error *err, ps_status expected, const char *part, const char *file,
                  int line);

/* Starts zeroed. What is left so is filled in by the first start, and is the same for later ones. */
struct fixture {
    const char *program;  /* the server that was built */
    const char *data_dir; /* a new one in the scratch folder */
    const char *const *environment;
    unsigned port, http_port; /* free ones */
    const char *address;
    struct process process;
};

/* Returns when it is listening. `flags` may be NULL. */
void fixture_start(struct fixture *server, const char *const *flags);
/* For a start that must fail with this exit code; returns what it printed. */
const char *fixture_refuses_to_start(struct fixture *server, const char *const *flags, int exit_code);
/* SIGTERM, and it must exit with 0. */
void fixture_stop(struct fixture *server);
void fixture_kill(struct fixture *server);
/* `options` may be NULL. */
ps_client *fixture_connect(const struct fixture *server, const ps_options *options);

struct http_answer {
    int status;
    const char *head, *body; /* they last until the test ends */
};

/* `headers` is NULL or whole lines, which replace the usual Host if they have one; `body` may be NULL. */
struct http_answer http_request(const struct fixture *server, const char *method, const char *path,
                                const char *headers, const char *body);
/* It must answer 200. The caller releases the JSON. */
json_t *http_json(const struct fixture *server, const char *method, const char *path, const char *body);
/* A number from GET /stats, by a path such as "checkpoint.step". */
double stat_of(const struct fixture *server, const char *path);

/* A blocking socket to a port on loopback, whose reads and writes give up after a minute. */
int dial_loopback(unsigned port);
/* A port that was free, below the range from which the system picks those of outgoing connections. */
unsigned free_port(void);

/* The same sequence for the same seed. */
uint64_t random_next(uint64_t *seed);
/* Uniform in (-1, 1). They last until the test ends. */
float *random_floats(uint64_t *seed, size_t count);
void random_fill(uint64_t *seed, float *values, size_t count);
