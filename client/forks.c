#include "client/forks.h"

#include <unistd.h>

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ps_client) clients;

static void lock_all(void)
{
    pthread_mutex_lock(&registry_lock);
    for (ps_client *client = LIST_FIRST(&clients); client; client = LIST_NEXT(client, link)) {
        pthread_mutex_lock(&client->lock);
        pthread_mutex_lock(&client->pipeline.session.heap.lock);
    }
}

static void unlock_all(void)
{
    for (ps_client *client = LIST_FIRST(&clients); client; client = LIST_NEXT(client, link)) {
        pthread_mutex_unlock(&client->pipeline.session.heap.lock);
        pthread_mutex_unlock(&client->lock);
    }
    pthread_mutex_unlock(&registry_lock);
}

/* A driver works without the lock, so what it had may be in mid-change: that is dropped instead of freed. */
static void drop_connection(ps_client *client)
{
    struct session *session = &client->pipeline.session;
    if (client->has_driver) {
        if (session_is_connected(session)) close(session->stream.transport.fd);
        session->stream = (struct stream){.transport.fd = -1};
        session->arena = (struct arena){0};
    }
    session_disconnect(session);
    pipeline_forget_calls(&client->pipeline);
}

static void disown(ps_client *client)
{
    drop_connection(client);
    for (ps_request *request = LIST_FIRST(&client->requests); request; request = LIST_NEXT(request, link)) {
        error_set(&request->call.error, PS_INVALID,
                  "this request was started before fork(), and belongs to the parent");
        request->call.done = true;
    }
    client->submitted = (struct call_queue){0};
    client->finished_sequence = client->last_sequence;
    client->has_driver = client->driver_sleeps = client->has_helper = client->helper_parked = false;
    client->waiting_callers = 0;
    pthread_cond_init(&client->changed, NULL);
    pthread_cond_init(&client->work_arrived, NULL);
    if (client->wake_fd >= 0) close(client->wake_fd);
    client->wake_fd = -1;
    client->needs_identity = true;
}

static void disown_all(void)
{
    for (ps_client *client = LIST_FIRST(&clients); client; client = LIST_NEXT(client, link)) disown(client);
    unlock_all();
}

static int registration_failure;

static void register_handlers(void)
{
    registration_failure = pthread_atfork(lock_all, unlock_all, disown_all);
}

ps_status forks_watch(ps_client *client, ps_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_handlers);
    if (registration_failure) return ps_fail_memory(err, "the handlers for fork()");
    pthread_mutex_lock(&registry_lock);
    LIST_INSERT_HEAD(&clients, client, link);
    pthread_mutex_unlock(&registry_lock);
    return PS_OK;
}

void forks_forget(ps_client *client)
{
    pthread_mutex_lock(&registry_lock);
    LIST_REMOVE(client, link);
    pthread_mutex_unlock(&registry_lock);
}
