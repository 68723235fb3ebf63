/* A training run that depends only on its step, so that any state of a server can be held against a replay.
 */
#pragma once

#include "common/optim/rules.h"
#include "tests/support/fixture.h"

/* How many rounds a campaign has: the sanitizers make each several times slower. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define ROUNDS(plain, sanitized) (sanitized)
#else
#define ROUNDS(plain, sanitized) (plain)
#endif

/* The parameters "first", "bulk" and "last" share `elements`. It lasts until the test ends. */
struct workload {
    /* Zeroed for none. To change it midway, call workload_replay up to that step first. */
    ps_optimizer optimizer;
    size_t elements;
    float *random; /* the first values, and at other offsets the gradients */
    float *planes[MAX_PLANES], *pulled;
    uint64_t step, state_steps; /* of the replay in `planes` */
};

/* `elements` is 100 or more. */
struct workload workload_new(size_t elements, ps_optimizer optimizer);
ps_status workload_declare(const struct workload *workload, ps_client *client, ps_init_result *result,
                           ps_error *err);
/* The push that follows `step`. It carries a blob and a count of samples. */
ps_status workload_push(const struct workload *workload, ps_client *client, uint64_t step, bool durable,
                        ps_error *err);
/* Declares the model, and pushes until the server is at step `until`. */
void workload_train(const struct workload *workload, const struct fixture *server, uint64_t until);
void workload_replay(struct workload *workload, uint64_t step);
/* The server's weights, blob and samples must be those of its step, which this returns. */
uint64_t workload_check(struct workload *workload, const struct fixture *server);

/* Runs `pserver serve` with these flags alone, and returns whether it came to listen; if not, it has ended.
 */
bool try_to_serve(struct fixture *server, const char *const *flags);
/* POSTs to a route that must answer 200. */
void post_ok(const struct fixture *server, const char *path);
/* A file in the server's store. */
const char *store_path(const struct fixture *server, const char *name);
/* Runs the pserver that was built, which must exit with this code; returns what it printed. */
const char *run_pserver(int exit_code, const char *const *arguments);
