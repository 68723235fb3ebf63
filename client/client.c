#include "client/client.h"

#include <signal.h>
#include <sys/eventfd.h>

#include "common/bounds.h"
#include "common/waiter.h"

/* A request of up to this size is sent by its caller, which is quicker than waking the helper. */
#define INLINE_BYTES (64 * KIB)
/* How long requests may lie undriven before the helper notices by itself. */
#define HELPER_POLL_NS NS_PER_MS
#define HELPER_POLLS_BEFORE_PARKING 50

static bool has_work(const ps_client *client)
{
    return client->finished_sequence != client->last_sequence;
}

static void wake_driver(ps_client *client)
{
    client->driver_wanted = true;
    if (client->driver_sleeps) eventfd_write(client->wake_fd, 1);
}

/* The driver's dealings with the other threads, under the lock. */
static void hand_over(ps_client *client)
{
    struct pipeline *pipeline = &client->pipeline;
    atomic_store_explicit(&client->driver_wanted, false, memory_order_relaxed);
    for (struct call *call; (call = call_queue_take(&client->submitted));) pipeline_add(pipeline, call);
    if (pipeline->finished.first && client->waiting_callers) pthread_cond_broadcast(&client->changed);
    for (struct call *call; (call = call_queue_take(&pipeline->finished));) {
        client->finished_sequence = call->frame.sequence;
        atomic_store_explicit(&call->done, true, memory_order_release);
    }
}

/* Returns with the lock held, once there is something to hand over. */
static void work_pipeline(ps_client *client)
{
    struct pipeline *pipeline = &client->pipeline;
    pthread_mutex_unlock(&client->lock);
    bool lively = true;
    while (lively && !pipeline->finished.first && !client->driver_wanted)
        lively = pipeline_pump(pipeline) || pipeline_spin(pipeline);
    pthread_mutex_lock(&client->lock);
    if (pipeline->finished.first || client->driver_wanted) return;
    client->driver_sleeps = true;
    pthread_mutex_unlock(&client->lock);
    pipeline_wait(pipeline, client->wake_fd);
    pthread_mutex_lock(&client->lock);
    client->driver_sleeps = false;
    if (client->driver_wanted) eventfd_read(client->wake_fd, &(eventfd_t){0});
}

static void stop_driving(ps_client *client)
{
    client->has_driver = false;
    client->drives++;
    if (client->waiting_callers) pthread_cond_broadcast(&client->changed);
}

/* With the lock held. */
static void await_sequence(ps_client *client, uint64_t sequence)
{
    while (client->finished_sequence < sequence) {
        if (client->has_driver) {
            client->waiting_callers++;
            wake_driver(client);
            pthread_cond_wait(&client->changed, &client->lock);
            client->waiting_callers--;
            continue;
        }
        client->has_driver = true;
        for (hand_over(client); client->finished_sequence < sequence; hand_over(client))
            work_pipeline(client);
        stop_driving(client);
    }
}

static void *helper_main(void *argument)
{
    ps_client *client = argument;
    pthread_mutex_lock(&client->lock);
    for (unsigned idle_polls = 0; !client->closing;) {
        uint64_t drives = client->drives;
        if (has_work(client) && !client->has_driver && !client->waiting_callers) {
            client->has_driver = true;
            for (hand_over(client); has_work(client) && !client->waiting_callers; hand_over(client))
                work_pipeline(client);
            stop_driving(client);
        }
        idle_polls = has_work(client) || drives != client->drives ? 0 : idle_polls + 1;
        client->helper_parked = idle_polls > HELPER_POLLS_BEFORE_PARKING;
        if (!client->closing)
            wait_until(&client->work_arrived, &client->lock,
                       client->helper_parked ? INT64_MAX : now_ns() + HELPER_POLL_NS);
    }
    pthread_mutex_unlock(&client->lock);
    return NULL;
}

/* The host's signals are for the host's threads. */
static ps_status start_helper(ps_client *client, ps_error *err)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&client->helper, NULL, helper_main, client);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    client->has_helper = !failure;
    return failure ? ps_fail(err, PS_NO_MEMORY, "cannot start the library's thread: %s", strerror(failure))
                   : PS_OK;
}

static void nudge(ps_client *client)
{
    if (client->has_driver) return;
    client->has_driver = true;
    hand_over(client);
    pthread_mutex_unlock(&client->lock);
    pipeline_pump(&client->pipeline);
    pthread_mutex_lock(&client->lock);
    hand_over(client);
    stop_driving(client);
}

void client_nudge(ps_client *client)
{
    pthread_mutex_lock(&client->lock);
    nudge(client);
    pthread_mutex_unlock(&client->lock);
}

static void enqueue(ps_client *client, struct call *call)
{
    while (client->last_sequence - client->finished_sequence >= RETRY_WINDOW)
        await_sequence(client, client->last_sequence - RETRY_WINDOW + 1);
    call->frame.sequence = ++client->last_sequence;
    call->frame.epoch = client->pipeline.session.history.told_epoch;
    call_queue_append(&client->submitted, call);
    if (client->has_driver) wake_driver(client);
}

ps_status client_start(ps_client *client, struct call *call, ps_error *err)
{
    bool is_small = call->tensor_bytes <= INLINE_BYTES;
    pthread_mutex_lock(&client->lock);
    ps_status status = client->has_helper ? PS_OK : start_helper(client, err);
    if (!status) {
        enqueue(client, call);
        if (is_small && client->last_sequence == client->finished_sequence + 1) nudge(client);
        if (client->helper_parked || (!is_small && !client->has_driver))
            pthread_cond_signal(&client->work_arrived);
    }
    pthread_mutex_unlock(&client->lock);
    return status;
}

static ps_status result_of(ps_client *client, const struct call *call, ps_error *err)
{
    if (call->error.code == PS_ROLLED_BACK)
        history_tell(&client->pipeline.session.history, call->reply_epoch);
    if (call->error.code && err) *err = call->error;
    return call->error.code;
}

ps_status client_wait(ps_client *client, struct call *call, ps_error *err)
{
    if (!call->done) {
        pthread_mutex_lock(&client->lock);
        await_sequence(client, call->frame.sequence);
        pthread_mutex_unlock(&client->lock);
    }
    return result_of(client, call, err);
}

ps_status client_run(ps_client *client, struct call *call, ps_error *err)
{
    pthread_mutex_lock(&client->lock);
    enqueue(client, call);
    await_sequence(client, call->frame.sequence);
    pthread_mutex_unlock(&client->lock);
    return result_of(client, call, err);
}

ps_request *client_take_request(ps_client *client)
{
    pthread_mutex_lock(&client->lock);
    ps_request *request = LIST_FIRST(&client->spare_requests);
    if (request)
        LIST_REMOVE(request, link);
    else
        request = calloc(1, sizeof *request);
    if (request) {
        request->client = client;
        LIST_INSERT_HEAD(&client->requests, request, link);
    }
    pthread_mutex_unlock(&client->lock);
    return request;
}

void client_return_request(ps_request *request)
{
    ps_client *client = request->client;
    pthread_mutex_lock(&client->lock);
    LIST_REMOVE(request, link);
    LIST_INSERT_HEAD(&client->spare_requests, request, link);
    pthread_mutex_unlock(&client->lock);
}

static void free_requests(ps_request *request)
{
    while (request) {
        ps_request *next = LIST_NEXT(request, link);
        call_free(&request->call);
        arena_free(&request->arena);
        free(request);
        request = next;
    }
}

void client_drain(ps_client *client)
{
    pthread_mutex_lock(&client->lock);
    await_sequence(client, client->last_sequence);
    client->closing = true;
    pthread_cond_signal(&client->work_arrived);
    pthread_mutex_unlock(&client->lock);
    if (client->has_helper) pthread_join(client->helper, NULL);
}

void client_free_requests(ps_client *client)
{
    free_requests(LIST_FIRST(&client->requests));
    free_requests(LIST_FIRST(&client->spare_requests));
}
