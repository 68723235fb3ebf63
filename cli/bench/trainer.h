/* One trainer of the benchmark, which only pushes and pulls. */
#pragma once

#include "cli/bench/model.h"
#include "common/id.h"
#include "libpaddle_pserver_cclient.h"

enum calls {
    CALLS_WHOLE,     /* one ps_push_pull of all the tensors */
    CALLS_PIPELINED, /* a ps_start_push_pull for each, then ps_wait for each */
    CALLS_PADDLE,    /* paddle_send_grads, then paddle_get_params */
};

struct trainer_plan {
    enum calls calls;
    bool tcp_only, library_buffers;
    ps_dtype wire_dtype;
};

struct target {
    const char *address;
    const struct id *scratch; /* NULL on the benchmark's own server */
};

struct trainer {
    const struct bench_model *model;
    struct trainer_plan plan;
    ps_client *client;
    paddle_pserver_client paddle;
    float *weights;
    ps_gradient *gradients;
    ps_tensor *tensors;
    ps_request **requests;
    paddle_parameter **paddle_gradients, **paddle_parameters;
};

/* For a process that exits afterwards: nothing is freed. `gradient` is an array of the model. */
ps_status trainer_open(struct trainer *trainer, const struct bench_model *model, struct trainer_plan plan,
                       struct target target, float *gradient, ps_error *err);
ps_status trainer_step(struct trainer *trainer, ps_error *err);
