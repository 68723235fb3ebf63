#include "tests/support/tally.h"

static float first_value(size_t at)
{
    return (float)(at % 1009);
}

struct tally *tally_new(const size_t *sizes, size_t count)
{
    struct tally *tally = scratch_memory(sizeof *tally);
    for (size_t i = 0; i < count; i++) tally->total += sizes[i];
    tally->count = count;
    tally->parameters = scratch_memory(count * sizeof *tally->parameters);
    tally->gradients = scratch_memory(count * sizeof *tally->gradients);
    tally->tensors = scratch_memory(count * sizeof *tally->tensors);
    tally->values = scratch_memory(3 * tally->total * sizeof(float));
    float *first = tally->values + tally->total, *gradients = first + tally->total;
    for (size_t i = 0; i < tally->total; i++) first[i] = first_value(i), gradients[i] = -1;
    ps_optimizer *sgd = scratch_memory(sizeof *sgd);
    *sgd = ps_sgd(1);
    for (size_t i = 0, at = 0; i < count; at += sizes[i++]) {
        const char *name = text_of("p%zu", i);
        tally->parameters[i] =
            (ps_parameter){.name = name, .values = first + at, .count = sizes[i], .optimizer = sgd};
        tally->gradients[i] = (ps_gradient){name, gradients + at, sizes[i], PS_FLOAT32};
        tally->tensors[i] = (ps_tensor){name, tally->values + at, sizes[i], PS_FLOAT32};
    }
    return tally;
}

struct tally *tally_copies(const struct tally *tally, size_t count)
{
    size_t *sizes = scratch_memory(tally->count * sizeof *sizes);
    for (size_t i = 0; i < tally->count; i++) sizes[i] = tally->parameters[i].count;
    struct tally *copies = scratch_memory(count * sizeof *copies);
    for (size_t i = 0; i < count; i++) copies[i] = *tally_new(sizes, tally->count);
    return copies;
}

void tally_in_place(struct tally *tally)
{
    for (size_t i = 0; i < tally->count; i++) tally->gradients[i].values = tally->tensors[i].values;
    for (size_t i = 0; i < tally->total; i++) tally->values[i] = -1;
}

ps_status tally_init(const struct tally *tally, ps_client *client, ps_init_result *result, ps_error *err)
{
    return ps_init(client, tally->parameters, tally->count, result, err);
}

ps_status tally_push(const struct tally *tally, ps_client *client, ps_error *err)
{
    return ps_push(client, tally->gradients, tally->count, NULL, err);
}

ps_status tally_pull(const struct tally *tally, ps_client *client, ps_error *err)
{
    return ps_pull(client, tally->tensors, tally->count, err);
}

ps_status tally_push_pull(const struct tally *tally, ps_client *client, ps_error *err)
{
    return ps_push_pull(client, tally->gradients, tally->count, tally->tensors, tally->count, NULL, err);
}

ps_status tally_start_push_pull(const struct tally *tally, ps_client *client, ps_request **out, ps_error *err)
{
    return ps_start_push_pull(client, tally->gradients, tally->count, tally->tensors, tally->count, NULL, out,
                              err);
}

int64_t tally_step(const struct tally *tally)
{
    float step = tally->values[0];
    for (size_t i = 0; i < tally->total; i++)
        if (tally->values[i] != first_value(i) + step) return TALLY_TORN;
    return (int64_t)step;
}

ps_client *tally_join(const struct tally *tally, const char *address, const ps_options *options)
{
    ps_client *client;
    assert_ok(ps_connect(address, options, &client, &err));
    assert_ok(tally_init(tally, client, NULL, &err));
    return client;
}

ps_client *tally_serve(const struct tally *tally, struct fixture *server, const ps_options *options)
{
    fixture_start(server, LIST("--checkpoint_interval=0"));
    return tally_join(tally, server->address, options);
}

void tally_train(const struct tally *tally, ps_client *client, size_t pushes)
{
    for (size_t i = 0; i < pushes; i++) assert_ok(tally_push(tally, client, &err));
}

int64_t tally_read(const struct tally *tally, ps_client *client)
{
    for (size_t i = 0; i < tally->total; i++) tally->values[i] = -1;
    assert_ok(tally_pull(tally, client, &err));
    return tally_step(tally);
}
