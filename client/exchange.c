/* Pushes and pulls. */
#include <float.h>

#include "client/handle.h"
#include "common/bounds.h"
#include "common/model/spec.h"
#include "common/optim/dtype.h"
#include "common/wire/specs.h"

static ps_status take_receipt(struct call *call, struct session *session, const struct frame *frame,
                              void *message, ps_error *err)
{
    (void)frame, (void)err;
    const Wire__Receipt *receipt = message;
    history_note_step(&session->history, receipt->step);
    if (call->pushes && !call->acknowledged) history_note_applied(&session->history, receipt, call->resent);
    call->acknowledged = call->pushes;
    return PS_OK;
}

static const struct call_type exchange_type = {FRAME_EXCHANGE, &wire__receipt__descriptor, take_receipt,
                                               NULL};

/* Gradients or tensors, whichever is not NULL. */
struct list {
    const ps_gradient *gradients;
    const ps_tensor *tensors;
    size_t count;
};

static ps_tensor item_of(struct list list, size_t i)
{
    if (list.tensors) return list.tensors[i];
    assert(list.gradients);
    const ps_gradient *gradient = &list.gradients[i];
    return (ps_tensor){gradient->name, (void *)gradient->values, gradient->count, gradient->dtype};
}

static ps_status check_list(struct list list, const char *action, size_t *name_bytes, ps_error *err)
{
    if (!list.gradients && !list.tensors)
        return ps_fail(err, PS_INVALID, "%s: the array is NULL, expected %zu tensors", action, list.count);
    if (list.count > MAX_PARAMETERS)
        return ps_fail(err, PS_TOO_LARGE, "%s: got %zu tensors, expected at most %d", action, list.count,
                       MAX_PARAMETERS);
    for (size_t i = 0; i < list.count; i++) {
        ps_tensor tensor = item_of(list, i);
        if (!tensor.name) return ps_fail(err, PS_INVALID, "%s: the name of tensor %zu is NULL", action, i);
        ps_status status = tensor_check(tensor.name, tensor.dtype, tensor.count, err);
        if (status) return status;
        if (!tensor.values && tensor.count)
            return ps_fail(err, PS_INVALID, "%s: the values of '%.200s' are NULL, expected %zu", action,
                           tensor.name, tensor.count);
        *name_bytes += strlen(tensor.name) + 1;
    }
    return PS_OK;
}

static ps_status add_list(ps_request *request, struct list list, Wire__Tensors *message, ps_error *err)
{
    struct call *call = &request->call;
    ps_dtype wire_dtype = request->client->pipeline.session.options.wire_dtype;
    ps_status status = check_list(list, call->action, &message->names.len, err);
    if (status) return status;
    char *names = arena_take(&request->arena, message->names.len);
    message->names.data = (uint8_t *)names;
    message->counts = arena_take(&request->arena, list.count * sizeof *message->counts);
    message->dtypes = arena_take(&request->arena, list.count * sizeof *message->dtypes);
    message->n_counts = message->n_dtypes = list.count;
    bool fits = names && message->counts && message->dtypes;
    for (size_t i = 0; i < list.count && fits; i++) {
        ps_tensor tensor = item_of(list, i);
        ps_dtype narrowed_to = tensor.dtype == PS_FLOAT32 ? wire_dtype : PS_FLOAT32;
        if (narrowed_to) tensor.dtype = narrowed_to;
        struct part part = {tensor.values, tensor.count * dtype_bytes(tensor.dtype), narrowed_to};
        names = stpcpy(names, tensor.name) + 1;
        message->counts[i] = tensor.count;
        message->dtypes[i] = tensor.dtype;
        fits = call_add_tensor(call, list.gradients ? &call->sent : &call->expected, part);
    }
    return fits ? PS_OK : ps_fail_memory(err, "a request");
}

static ps_status add_options(const ps_push_options *options, Wire__Exchange *message, ps_error *err)
{
    if (options->size != sizeof *options)
        return ps_fail(err, PS_INVALID,
                       "push: the options have size %zu, expected %zu: start them from PS_PUSH_OPTIONS_INIT",
                       options->size, sizeof *options);
    if (!(options->scale >= FLT_MIN && options->scale <= FLT_MAX))
        return ps_fail(
            err, PS_INVALID,
            "push: the scale is %g, expected a positive, finite float; PS_PUSH_OPTIONS_INIT gives 1",
            options->scale);
    if (options->blob_bytes > PS_MAX_BLOB_BYTES)
        return ps_fail(err, PS_TOO_LARGE, "push: the blob has %zu bytes, expected at most %d",
                       options->blob_bytes, PS_MAX_BLOB_BYTES);
    if (!options->blob && options->blob_bytes)
        return ps_fail(err, PS_INVALID, "push: the blob is NULL, expected %zu bytes", options->blob_bytes);
    message->has_scale = options->scale != 1;
    message->scale = (float)options->scale;
    message->has_samples = options->samples != 0;
    message->samples = options->samples;
    message->has_blob = options->blob != NULL;
    message->blob = (ProtobufCBinaryData){options->blob_bytes, (uint8_t *)options->blob};
    message->has_durable = message->durable = options->durable;
    return PS_OK;
}

struct exchange {
    const char *action;
    struct list push, pull;
    const ps_push_options *options;
};

static ps_status build(ps_request *request, const struct exchange *exchange, ps_error *err)
{
    Wire__Exchange message = WIRE__EXCHANGE__INIT;
    Wire__Tensors push = WIRE__TENSORS__INIT, pull = WIRE__TENSORS__INIT;
    call_begin(&request->call, &exchange_type, exchange->action);
    arena_reset(&request->arena, SIZE_MAX);
    request->call.pushes = exchange->push.count;
    if (exchange->options && !request->call.pushes)
        return ps_fail(err, PS_INVALID, "%s: got options and no gradients, expected at least one",
                       exchange->action);
    ps_status status = exchange->options ? add_options(exchange->options, &message, err) : PS_OK;
    if (!status && exchange->push.count)
        status = add_list(request, exchange->push, message.push = &push, err);
    if (!status && exchange->pull.count)
        status = add_list(request, exchange->pull, message.pull = &pull, err);
    request->call.mirrored = !status && exchange_is_mirrored(&message);
    return status ? status : call_seal(&request->call, &message, err);
}

/* Blocks if `started` is NULL. */
static ps_status submit(ps_client *client, const struct exchange *exchange, ps_request **started,
                        ps_error *err)
{
    ps_status status = handle_enter(client, exchange->action, err);
    if (status) return status;
    ps_request *request = client_take_request(client);
    if (!request) return ps_fail_memory(err, "a request");
    status = build(request, exchange, err);
    if (!status) status = (started ? client_start : client_run)(client, &request->call, err);
    if (started && !status)
        *started = request;
    else
        client_return_request(request);
    return status;
}

static ps_status start(ps_client *client, const struct exchange *exchange, ps_request **out, ps_error *err)
{
    if (!out)
        return ps_fail(err, PS_INVALID, "%s: `out` is NULL, expected a place for the request",
                       exchange->action);
    *out = NULL;
    return submit(client, exchange, out, err);
}

#define PUSH(gradients, count, options) (&(struct exchange){"push", {gradients, NULL, count}, {0}, options})
#define PULL(tensors, count) (&(struct exchange){"pull", {0}, {NULL, tensors, count}, NULL})
#define PUSH_PULL(gradients, gradient_count, tensors, tensor_count, options) \
    (&(struct exchange){                                                     \
        "push and pull", {gradients, NULL, gradient_count}, {NULL, tensors, tensor_count}, options})

ps_status ps_push(ps_client *client, const ps_gradient *gradients, size_t count,
                  const ps_push_options *options, ps_error *err)
{
    return submit(client, PUSH(gradients, count, options), NULL, err);
}

ps_status ps_pull(ps_client *client, const ps_tensor *tensors, size_t count, ps_error *err)
{
    return submit(client, PULL(tensors, count), NULL, err);
}

ps_status ps_push_pull(ps_client *client, const ps_gradient *gradients, size_t gradient_count,
                       const ps_tensor *tensors, size_t tensor_count, const ps_push_options *options,
                       ps_error *err)
{
    return submit(client, PUSH_PULL(gradients, gradient_count, tensors, tensor_count, options), NULL, err);
}

ps_status ps_start_push(ps_client *client, const ps_gradient *gradients, size_t count,
                        const ps_push_options *options, ps_request **out, ps_error *err)
{
    return start(client, PUSH(gradients, count, options), out, err);
}

ps_status ps_start_pull(ps_client *client, const ps_tensor *tensors, size_t count, ps_request **out,
                        ps_error *err)
{
    return start(client, PULL(tensors, count), out, err);
}

ps_status ps_start_push_pull(ps_client *client, const ps_gradient *gradients, size_t gradient_count,
                             const ps_tensor *tensors, size_t tensor_count, const ps_push_options *options,
                             ps_request **out, ps_error *err)
{
    return start(client, PUSH_PULL(gradients, gradient_count, tensors, tensor_count, options), out, err);
}

ps_status ps_wait(ps_request *request, ps_error *err)
{
    if (!request)
        return ps_fail(err, PS_INVALID, "ps_wait: the request is NULL, expected one that was started");
    ps_status status = handle_enter(request->client, __func__, err);
    if (!status) status = client_wait(request->client, &request->call, err);
    client_return_request(request);
    return status;
}

bool ps_test(ps_request *request)
{
    if (!request || handle_enter(request->client, __func__, NULL)) return true;
    if (!request->call.done) client_nudge(request->client);
    return request->call.done;
}
