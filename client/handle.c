#include "client/handle.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/forks.h"

static ps_status take_identity(ps_client *client, ps_error *err)
{
    if (client->wake_fd < 0) client->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (client->wake_fd < 0) return ps_fail(err, PS_IO, "cannot create an eventfd: %s", strerror(errno));
    ps_status status = session_take_identity(&client->pipeline.session, err);
    client->needs_identity = status != PS_OK;
    return status;
}

ps_status handle_enter(ps_client *client, const char *function, ps_error *err)
{
    if (!client)
        return ps_fail(err, PS_INVALID, "%s: the client is NULL, expected one from ps_connect", function);
    if (!client->needs_identity) return PS_OK;
    pthread_mutex_lock(&client->lock);
    ps_status status = client->needs_identity ? take_identity(client, err) : PS_OK;
    pthread_mutex_unlock(&client->lock);
    return status;
}

static void destroy(ps_client *client)
{
    client_free_requests(client);
    session_free(&client->pipeline.session);
    if (client->wake_fd >= 0) close(client->wake_fd);
    free(client);
}

ps_status handle_create(const char *address, const ps_options *options, ps_client **out, ps_error *err)
{
    ps_client *client = malloc(sizeof *client);
    if (!client) return ps_fail_memory(err, "a client");
    *client = (ps_client){.wake_fd = -1,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .work_arrived = PTHREAD_COND_INITIALIZER};
    ps_status status = session_init(&client->pipeline.session, address, options, err);
    if (!status) status = take_identity(client, err);
    if (!status) status = forks_watch(client, err);
    if (status)
        destroy(client);
    else
        *out = client;
    return status;
}

void ps_close(ps_client *client)
{
    if (!client) return;
    client_drain(client);
    forks_forget(client);
    destroy(client);
}

uint64_t ps_step(ps_client *client)
{
    return client ? client->pipeline.session.history.step : 0;
}

uint64_t ps_lost_pushes(ps_client *client)
{
    return handle_enter(client, __func__, NULL) ? 0 : client->pipeline.session.history.lost_pushes;
}

const char *ps_transport(ps_client *client)
{
    return client ? client->pipeline.session.transport_name : "none";
}

ps_status ps_allocate(ps_client *client, size_t bytes, void **out, ps_error *err)
{
    if (!out) return ps_fail(err, PS_INVALID, "ps_allocate: `out` is NULL");
    *out = NULL;
    ps_status status = handle_enter(client, __func__, err);
    return status ? status : heap_allocate(&client->pipeline.session.heap, bytes, out, err);
}

ps_status ps_free(ps_client *client, void *memory, ps_error *err)
{
    ps_status status = handle_enter(client, __func__, err);
    if (status || !memory || heap_release(&client->pipeline.session.heap, memory)) return status;
    return ps_fail(err, PS_INVALID, "ps_free: got %p, expected memory from this client's ps_allocate",
                   memory);
}
