/* A model whose weights count its pushes: each differs from its neighbours and rises by 1 a step, so one
 * pull shows a lost, doubled, partial or misplaced update. */
#pragma once

#include "tests/support/fixture.h"

enum { TALLY_TORN = -1 };

/* Lasts until the test ends. Its parameters are named p0, p1 and so on. */
struct tally {
    size_t count, total; /* of parameters, and of their elements */
    ps_parameter *parameters;
    ps_gradient *gradients;
    float *values; /* where `tensors` point, one after another */
    ps_tensor *tensors;
};

struct tally *tally_new(const size_t *sizes, size_t count);
#define TALLY(...) tally_new((size_t[]){__VA_ARGS__}, sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t))
/* `count` of them, with the same model and buffers of their own. */
struct tally *tally_copies(const struct tally *tally, size_t count);
/* Makes the gradients share the tensors' buffer, and fills it for one push. */
void tally_in_place(struct tally *tally);

/* Any thread may call these. */
ps_status tally_init(const struct tally *tally, ps_client *client, ps_init_result *result, ps_error *err);
ps_status tally_push(const struct tally *tally, ps_client *client, ps_error *err);
ps_status tally_pull(const struct tally *tally, ps_client *client, ps_error *err);
ps_status tally_push_pull(const struct tally *tally, ps_client *client, ps_error *err);
ps_status tally_start_push_pull(const struct tally *tally, ps_client *client, ps_request **out,
                                ps_error *err);
/* The step that `values` hold, or TALLY_TORN. */
int64_t tally_step(const struct tally *tally);

/* Connects and declares. `options` may be NULL. */
ps_client *tally_join(const struct tally *tally, const char *address, const ps_options *options);
/* Starts the server first, with no schedule of checkpoints. */
ps_client *tally_serve(const struct tally *tally, struct fixture *server, const ps_options *options);
void tally_train(const struct tally *tally, ps_client *client, size_t pushes);
/* Pulls, and returns tally_step. */
int64_t tally_read(const struct tally *tally, ps_client *client);
