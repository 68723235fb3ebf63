#include "client/control.h"

#include "client/handle.h"
#include "common/wire/specs.h"

static ps_status run_once(ps_client *client, struct call *call, const void *control, ps_error *err)
{
    ps_status status = call_seal(call, control, err);
    if (!status) status = client_run(client, call, err);
    call_free(call);
    return status;
}

static ps_status take_step(struct call *call, struct session *session, const struct frame *frame,
                           void *message, ps_error *err)
{
    (void)call, (void)frame, (void)err;
    history_note_step(&session->history, ((const Wire__Receipt *)message)->step);
    return PS_OK;
}

static ps_status ask_for_receipt(ps_client *client, enum frame_kind kind, const char *action, ps_error *err)
{
    struct call_type type = {kind, &wire__receipt__descriptor, take_step, NULL};
    struct call call = {0};
    call_begin(&call, &type, action);
    return run_once(client, &call, NULL, err);
}

ps_status client_connect(const char *address, const ps_options *options, const struct id *scratch,
                         ps_client **out, ps_error *err)
{
    if (out) *out = NULL;
    if (!address || !out)
        return ps_fail(err, PS_INVALID, "ps_connect: `%s` is NULL", address ? "out" : "address");
    ps_client *client;
    ps_status status = handle_create(address, options, &client, err);
    if (status) return status;
    client->pipeline.session.uses_scratch = scratch != NULL;
    if (scratch) client->pipeline.session.scratch = *scratch;
    status = ask_for_receipt(client, FRAME_PING, "connect", err);
    if (status)
        ps_close(client);
    else
        *out = client;
    return status;
}

ps_status ps_connect(const char *address, const ps_options *options, ps_client **out, ps_error *err)
{
    return client_connect(address, options, NULL, out, err);
}

ps_status ps_checkpoint(ps_client *client, ps_error *err)
{
    ps_status status = handle_enter(client, __func__, err);
    return status ? status : ask_for_receipt(client, FRAME_CHECKPOINT, "checkpoint", err);
}

struct declaration {
    struct call call;
    Wire__Declared answer;
};

static ps_status take_declared(struct call *call, struct session *session, const struct frame *frame,
                               void *message, ps_error *err)
{
    (void)frame, (void)err;
    struct declaration *declaration = (struct declaration *)call;
    declaration->answer = *(const Wire__Declared *)message;
    history_note_step(&session->history, declaration->answer.step);
    return PS_OK;
}

static ps_status spec_from_parameter(const ps_parameter *parameter, size_t number, struct spec *spec,
                                     ps_error *err)
{
    if (!parameter->name) return ps_fail(err, PS_INVALID, "init: the name of parameter %zu is NULL", number);
    *spec = (struct spec){parameter->name,  parameter->shape, parameter->rank,
                          parameter->count, parameter->dtype, {0}};
    ps_status status = spec_check(spec, err);
    if (status) return status;
    ps_error cause;
    status = optimizer_from_public(parameter->optimizer, &spec->optimizer, &cause);
    return status ? ps_fail(err, status, "'%.200s': %s", spec->name, cause.text) : PS_OK;
}

static ps_status declare(ps_client *client, const ps_parameter *parameters, const struct spec *specs,
                         const Wire__Model *model, Wire__Declared *answer, ps_error *err)
{
    static const struct call_type type = {FRAME_DECLARE, &wire__declared__descriptor, take_declared, NULL};
    struct declaration declaration = {0};
    call_begin(&declaration.call, &type, "init");
    ps_status status = PS_OK;
    for (size_t i = 0; model->with_values && i < model->n_parameters && !status; i++) {
        if (!parameters[i].values && parameters[i].count)
            status =
                ps_fail(err, PS_INVALID, "init: the server has no model, and the values of '%.200s' are NULL",
                        parameters[i].name);
        else if (!call_add_tensor(&declaration.call, &declaration.call.sent,
                                  (struct part){(void *)parameters[i].values, spec_bytes(&specs[i]), 0}))
            status = ps_fail_memory(err, "a request");
    }
    if (status)
        call_free(&declaration.call);
    else
        status = run_once(client, &declaration.call, model, err);
    *answer = declaration.answer;
    /* A caller that rewinds may only be changing its rate, and must still hear of what it has to redo. */
    struct history *history = &client->pipeline.session.history;
    if (!status && !answer->needs_values && !history->rewinds)
        history_tell(history, declaration.call.reply_epoch);
    return status;
}

/* The values follow only if the server asks: a trainer that resumes sends none. */
ps_status ps_init(ps_client *client, const ps_parameter *parameters, size_t count, ps_init_result *result,
                  ps_error *err)
{
    ps_status status = handle_enter(client, __func__, err);
    if (!status) status = specs_check_count(count, err);
    if (status) return status;
    if (!parameters)
        return ps_fail(err, PS_INVALID, "init: the array is NULL, expected %zu parameters", count);
    struct arena arena = ARENA_UNLIMITED;
    struct spec *specs = arena_array(&arena, count, sizeof *specs);
    Wire__Model model = WIRE__MODEL__INIT;
    Wire__Declared answer = WIRE__DECLARED__INIT;
    if (!specs) status = ps_fail_memory(err, "the list of parameters");
    for (size_t i = 0; i < count && !status; i++)
        status = spec_from_parameter(&parameters[i], i, &specs[i], err);
    if (!status) status = specs_to_wire(specs, count, sizeof *specs, &arena, &model, err);
    if (!status) status = declare(client, parameters, specs, &model, &answer, err);
    model.with_values = answer.needs_values;
    if (!status && model.with_values) status = declare(client, parameters, specs, &model, &answer, err);
    if (!status && result)
        *result = (ps_init_result){model.with_values && answer.created_by_handle, answer.step};
    arena_free(&arena);
    return status;
}

struct blob_fetch {
    struct call call;
    void *blob;
    size_t capacity, bytes;
};

static ps_status take_blob(struct call *call, struct session *session, const struct frame *frame,
                           void *message, ps_error *err)
{
    (void)frame, (void)err;
    struct blob_fetch *fetch = (struct blob_fetch *)call;
    const Wire__Blob *blob = message;
    history_note_step(&session->history, blob->step);
    fetch->bytes = blob->data.len;
    if (fetch->bytes && fetch->bytes <= fetch->capacity) memcpy(fetch->blob, blob->data.data, fetch->bytes);
    return PS_OK;
}

ps_status ps_read_blob(ps_client *client, void *blob, size_t capacity, size_t *bytes, ps_error *err)
{
    static const struct call_type type = {FRAME_FETCH_BLOB, &wire__blob__descriptor, take_blob, NULL};
    ps_status status = handle_enter(client, __func__, err);
    if (status) return status;
    if (!bytes || (!blob && capacity))
        return ps_fail(err, PS_INVALID, "ps_read_blob: `%s` is NULL", bytes ? "blob" : "bytes");
    struct blob_fetch fetch = {.blob = blob, .capacity = capacity};
    call_begin(&fetch.call, &type, "read blob");
    status = run_once(client, &fetch.call, NULL, err);
    *bytes = fetch.bytes;
    if (status || fetch.bytes <= capacity) return status;
    return ps_fail(err, PS_MISMATCH, "the stored blob has %zu bytes, and there is room for %zu", fetch.bytes,
                   capacity);
}
