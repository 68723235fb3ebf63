#include "cli/bench/trainer.h"

#include "client/control.h"

static paddle_parameter **paddle_list(const struct bench_model *model, float *array)
{
    size_t count = model->tensors.count;
    paddle_parameter **list = calloc(count, sizeof(paddle_parameter *) + sizeof(paddle_parameter));
    for (size_t i = 0; list && i < count; i++) {
        struct bench_tensor *tensor = &model->tensors.items[i];
        list[i] = (paddle_parameter *)(list + count) + i;
        *list[i] = (paddle_parameter){tensor->name, PADDLE_ELEMENT_TYPE_FLOAT32,
                                      (unsigned char *)(array + tensor->first),
                                      (int)(tensor->count * sizeof(float))};
    }
    return list;
}

static ps_status use_library_buffers(struct trainer *trainer, float **gradient, ps_error *err)
{
    size_t bytes = trainer->model->elements * sizeof(float);
    void *gradient_copy, *weights;
    ps_status status = ps_allocate(trainer->client, bytes, &gradient_copy, err);
    if (!status) status = ps_allocate(trainer->client, bytes, &weights, err);
    if (status) return status;
    *gradient = memcpy(gradient_copy, *gradient, bytes);
    trainer->weights = weights;
    return PS_OK;
}

ps_status trainer_open(struct trainer *trainer, const struct bench_model *model, struct trainer_plan plan,
                       struct target target, float *gradient, ps_error *err)
{
    size_t count = model->tensors.count;
    *trainer = (struct trainer){.model = model,
                                .plan = plan,
                                .weights = bench_model_array(model),
                                .gradients = calloc(count, sizeof(ps_gradient)),
                                .tensors = calloc(count, sizeof(ps_tensor)),
                                .requests = calloc(count, sizeof(ps_request *))};
    ps_options options = PS_OPTIONS_INIT;
    options.wire_dtype = plan.wire_dtype;
    if (plan.tcp_only) setenv("PSERVER_TRANSPORT", "tcp", 1); /* The Paddle ABI has no options. */
    ps_status status = client_connect(target.address, &options, target.scratch, &trainer->client, err);
    if (!status && plan.library_buffers) status = use_library_buffers(trainer, &gradient, err);
    if (status) return status;
    if (!trainer->weights || !trainer->gradients || !trainer->tensors || !trainer->requests)
        return ps_fail_memory(err, "a trainer");
    for (size_t i = 0; i < count; i++) {
        const struct bench_tensor *tensor = &model->tensors.items[i];
        trainer->gradients[i] =
            (ps_gradient){tensor->name, gradient + tensor->first, tensor->count, PS_FLOAT32};
        trainer->tensors[i] =
            (ps_tensor){tensor->name, trainer->weights + tensor->first, tensor->count, PS_FLOAT32};
    }
    if (plan.calls != CALLS_PADDLE) return PS_OK;
    trainer->paddle = paddle_new_pserver_client(target.address, 0);
    trainer->paddle_gradients = paddle_list(model, gradient);
    trainer->paddle_parameters = paddle_list(model, trainer->weights);
    return trainer->paddle_gradients && trainer->paddle_parameters ? PS_OK : ps_fail_memory(err, "a trainer");
}

ps_status trainer_step(struct trainer *trainer, ps_error *err)
{
    size_t count = trainer->model->tensors.count;
    ps_status status = PS_OK;
    switch (trainer->plan.calls) {
    case CALLS_WHOLE:
        return ps_push_pull(trainer->client, trainer->gradients, count, trainer->tensors, count, NULL, err);
    case CALLS_PIPELINED:
        for (size_t i = 0; i < count && !status; i++)
            status = ps_start_push_pull(trainer->client, &trainer->gradients[i], 1, &trainer->tensors[i], 1,
                                        NULL, &trainer->requests[i], err);
        for (size_t i = 0; i < count && !status; i++) status = ps_wait(trainer->requests[i], err);
        break;
    case CALLS_PADDLE:
        if (paddle_send_grads(trainer->paddle, trainer->paddle_gradients, (int)count) ||
            paddle_get_params(trainer->paddle, trainer->paddle_parameters, (int)count))
            status = ps_fail(err, PS_UNAVAILABLE, "a call of the Paddle ABI failed");
        break;
    }
    return status;
}
