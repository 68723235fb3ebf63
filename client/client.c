#include "client/client.h"

#include <errno.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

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
    call->frame.epoch = client->pipeline.session.epoch;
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

static ps_status result_of(const struct call *call, ps_error *err)
{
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
    return result_of(call, err);
}

ps_status client_run(ps_client *client, struct call *call, ps_error *err)
{
    pthread_mutex_lock(&client->lock);
    enqueue(client, call);
    await_sequence(client, call->frame.sequence);
    pthread_mutex_unlock(&client->lock);
    return result_of(call, err);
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

static ps_status prepare_for_process(ps_client *client, ps_error *err)
{
    pthread_mutex_init(&client->lock, NULL);
    pthread_cond_init(&client->changed, NULL);
    pthread_cond_init(&client->work_arrived, NULL);
    client->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return client->wake_fd >= 0 ? PS_OK
                                : ps_fail(err, PS_IO, "cannot create an eventfd: %s", strerror(errno));
}

/* The parent's threads are gone, and its connection and requests are its own. */
static ps_status leave_parent(ps_client *client, ps_error *err)
{
    for (ps_request *request = LIST_FIRST(&client->requests); request; request = LIST_NEXT(request, link)) {
        error_set(&request->call.error, PS_INVALID,
                  "this request was started before fork(), and belongs to the parent");
        request->call.done = true;
    }
    struct pipeline *pipeline = &client->pipeline;
    *pipeline = (struct pipeline){.session = pipeline->session};
    client->submitted = (struct call_queue){0};
    client->finished_sequence = client->last_sequence;
    client->has_driver = client->driver_sleeps = client->has_helper = client->helper_parked = false;
    client->waiting_callers = 0;
    if (client->wake_fd >= 0) close(client->wake_fd);
    ps_status status = prepare_for_process(client, err);
    return status ? status : session_renew(&pipeline->session, err);
}

ps_status client_enter(ps_client *client, const char *function, ps_error *err)
{
    if (!client)
        return ps_fail(err, PS_INVALID, "%s: the client is NULL, expected one from ps_connect", function);
    for (pid_t self = getpid(), owner; (owner = client->owner) != self;) {
        if (!owner || !atomic_compare_exchange_strong(&client->owner, &owner, 0)) continue;
        ps_status status = leave_parent(client, err);
        client->owner = status ? owner : self;
        return status;
    }
    return PS_OK;
}

ps_status client_create(const char *address, const ps_options *options, ps_client **out, ps_error *err)
{
    ps_client *client = calloc(1, sizeof *client);
    if (!client) return ps_fail_memory(err, "a client");
    client->owner = getpid();
    ps_status status = session_init(&client->pipeline.session, address, options, err);
    if (!status) status = prepare_for_process(client, err);
    if (status)
        free(client);
    else
        *out = client;
    return status;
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

void ps_close(ps_client *client)
{
    if (!client) return;
    client_enter(client, __func__, NULL);
    pthread_mutex_lock(&client->lock);
    await_sequence(client, client->last_sequence);
    client->closing = true;
    pthread_cond_signal(&client->work_arrived);
    pthread_mutex_unlock(&client->lock);
    if (client->has_helper) pthread_join(client->helper, NULL);
    free_requests(LIST_FIRST(&client->requests));
    free_requests(LIST_FIRST(&client->spare_requests));
    session_free(&client->pipeline.session);
    if (client->wake_fd >= 0) close(client->wake_fd);
    free(client);
}

uint64_t ps_step(ps_client *client)
{
    return client ? client->pipeline.session.step : 0;
}

uint64_t ps_lost_pushes(ps_client *client)
{
    return client_enter(client, __func__, NULL) ? 0 : client->pipeline.session.lost_pushes;
}

const char *ps_transport(ps_client *client)
{
    return client ? client->pipeline.session.transport_name : "none";
}

ps_status ps_allocate(ps_client *client, size_t bytes, void **out, ps_error *err)
{
    if (!out) return ps_fail(err, PS_INVALID, "ps_allocate: `out` is NULL");
    *out = NULL;
    ps_status status = client_enter(client, __func__, err);
    return status ? status : heap_allocate(&client->pipeline.session.heap, bytes, out, err);
}

ps_status ps_free(ps_client *client, void *memory, ps_error *err)
{
    ps_status status = client_enter(client, __func__, err);
    if (status || !memory || heap_release(&client->pipeline.session.heap, memory)) return status;
    return ps_fail(err, PS_INVALID, "ps_free: got %p, expected memory from this client's ps_allocate",
                   memory);
}
