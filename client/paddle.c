/* PaddlePaddle's client ABI, as a face on pserver.h. */
#include "libpaddle_pserver_cclient.h"

#include <limits.h>
#include <pthread.h>

#include "common/arena.h"
#include "common/array.h"
#include "common/base.h"
#include "common/log.h"
#include "common/optim/dtype.h"

#define DEFAULT_RATE 0.005
enum { TENSORS_ON_STACK = 16 };

struct handle {
    char *address;
    bool selected;
    unsigned references; /* under the table's lock */

    pthread_mutex_t lock;
    ps_client *client;
    bool failed;                  /* for good; the reason has been printed */
    ARRAY(ps_parameter) declared; /* since paddle_begin_init_params; they point into the arena */
    struct arena arena;
};

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(struct handle *) table;

static void lock_table(void)
{
    pthread_mutex_lock(&table_lock);
}

static void unlock_table(void)
{
    pthread_mutex_unlock(&table_lock);
}

static void forget_declared(struct handle *handle)
{
    array_free(&handle->declared);
    arena_free(&handle->arena);
    handle->arena = ARENA_UNLIMITED;
}

static void let_go(struct handle *handle)
{
    lock_table();
    bool last = --handle->references == 0;
    unlock_table();
    if (!last) return;
    ps_close(handle->client);
    forget_declared(handle);
    free(handle->address);
    free(handle);
}

/* With `remove`, the table's own reference passes to the caller. */
static struct handle *look_up(paddle_pserver_client number, bool remove, const char *function)
{
    lock_table();
    struct handle *handle = number >= 0 && (size_t)number < table.count ? table.items[number] : NULL;
    if (handle && remove) table.items[number] = NULL;
    if (handle && !remove) handle->references++;
    unlock_table();
    if (!handle)
        log_limited("%s: got handle %d, expected an open one from paddle_new_pserver_client", function,
                    number);
    return handle;
}

/* A thread that held a handle's lock, perhaps while it waited for the server, is not in the child. */
static void unlock_in_child(void)
{
    for (size_t i = 0; i < table.count; i++)
        if (table.items[i]) pthread_mutex_init(&table.items[i]->lock, NULL);
    unlock_table();
}

static void watch_forks(void)
{
    pthread_atfork(lock_table, unlock_table, unlock_in_child);
}

static paddle_pserver_client add_handle(const char *address, bool selected, bool failed)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    struct handle *handle = malloc(sizeof *handle);
    char *copy = strdup(address ? address : "");
    paddle_pserver_client number = PSERVER_ERROR;
    lock_table();
    if (handle && copy && table.count < INT_MAX && array_reserve(&table, 1)) {
        *handle = (struct handle){.address = copy,
                                  .selected = selected,
                                  .references = 1,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .failed = failed,
                                  .arena = ARENA_UNLIMITED};
        number = (int)table.count;
        array_append(&table, handle);
    }
    unlock_table();
    if (number != PSERVER_ERROR) return number;
    log_line("paddle_new_pserver_client: out of memory");
    free(handle);
    free(copy);
    return number;
}

paddle_pserver_client paddle_new_pserver_client(const char *addresses, int selected)
{
    return add_handle(addresses, selected != 0, false);
}

paddle_pserver_client paddle_new_etcd_pserver_client(const char *endpoints)
{
    log_line("%s: pserver " PS_VERSION
             " cannot find servers through etcd; give paddle_new_pserver_client an address",
             __func__);
    return add_handle(endpoints, false, true);
}

void paddle_pserver_client_release(paddle_pserver_client client)
{
    struct handle *handle = look_up(client, true, __func__);
    if (handle) let_go(handle);
}

/* Returns it locked, or NULL if it is unknown or has failed. */
static struct handle *enter(paddle_pserver_client number, const char *function)
{
    struct handle *handle = look_up(number, false, function);
    if (!handle) return NULL;
    pthread_mutex_lock(&handle->lock);
    if (!handle->failed) return handle;
    pthread_mutex_unlock(&handle->lock);
    let_go(handle);
    return NULL;
}

/* Unlocks it. An error here is for good: the library has already retried whatever could pass. */
static int settle(struct handle *handle, const char *function, ps_status status, const ps_error *err)
{
    handle->failed = status != PS_OK;
    if (status) log_line("%s: %s; every later call on this handle will fail", function, err->text);
    if (status) forget_declared(handle);
    pthread_mutex_unlock(&handle->lock);
    return status ? PSERVER_ERROR : PSERVER_OK;
}

static ps_status connect_once(struct handle *handle, ps_error *err)
{
    return handle->client ? PS_OK : ps_connect(handle->address, NULL, &handle->client, err);
}

/* Returns it connected and unlocked, or NULL. */
static struct handle *enter_connected(paddle_pserver_client number, const char *function)
{
    struct handle *handle = enter(number, function);
    ps_error err;
    if (!handle || settle(handle, function, connect_once(handle, &err), &err) == PSERVER_OK) return handle;
    let_go(handle);
    return NULL;
}

static int leave(struct handle *handle, const char *function, ps_status status, const ps_error *err)
{
    if (status) log_limited("%s: %s", function, err->text);
    let_go(handle);
    return status && status != PS_ROLLED_BACK ? PSERVER_ERROR : PSERVER_OK;
}

static ps_status to_tensor(const paddle_parameter *parameter, paddle_element_type type, ps_tensor *tensor,
                           ps_error *err)
{
    static const ps_dtype dtypes[] = {PS_INT32, PS_UINT32, PS_INT64, PS_UINT64, PS_FLOAT32, PS_FLOAT64};
    if (!parameter->name) return ps_fail(err, PS_INVALID, "a parameter's name is NULL");
    if ((unsigned)type >= COUNT_OF(dtypes))
        return ps_fail(err, PS_INVALID, "'%.200s' has element_type %d, expected 0 to 5", parameter->name,
                       (int)type);
    int width = (int)dtype_bytes(dtypes[type]);
    if (parameter->content_len < 0 || parameter->content_len % width)
        return ps_fail(err, PS_MISMATCH, "'%.200s' has content_len %d, expected a multiple of %d bytes",
                       parameter->name, parameter->content_len, width);
    if (!parameter->content && parameter->content_len)
        return ps_fail(err, PS_INVALID, "the content of '%.200s' is NULL, expected %d bytes", parameter->name,
                       parameter->content_len);
    *tensor = (ps_tensor){parameter->name, parameter->content, (size_t)(parameter->content_len / width),
                          dtypes[type]};
    return PS_OK;
}

int paddle_begin_init_params(paddle_pserver_client client)
{
    struct handle *handle = enter(client, __func__);
    if (!handle) return 0;
    bool selected = handle->selected;
    forget_declared(handle);
    pthread_mutex_unlock(&handle->lock);
    let_go(handle);
    return selected;
}

static ps_status declare(struct handle *handle, const paddle_parameter *parameter, int config_len,
                         ps_error *err)
{
    ps_tensor tensor;
    ps_status status = to_tensor(parameter, parameter->element_type, &tensor, err);
    if (status) return status;
    if (config_len)
        return ps_fail(err, PS_INVALID,
                       "'%.200s' came with a config of %d bytes, which pserver " PS_VERSION
                       " cannot honour: pass "
                       "NULL for SGD at 0.005, or choose the optimizer with ps_init",
                       tensor.name, config_len);
    ps_parameter declared = {.name = arena_copy(&handle->arena, tensor.name, strlen(tensor.name)),
                             .values =
                                 arena_copy(&handle->arena, tensor.values, (size_t)parameter->content_len),
                             .count = tensor.count,
                             .dtype = tensor.dtype};
    if (!declared.name || !declared.values || !array_reserve(&handle->declared, 1))
        return ps_fail_memory(err, "a parameter");
    array_append(&handle->declared, declared);
    return PS_OK;
}

int paddle_init_param(paddle_pserver_client client, paddle_parameter parameter, const void *config,
                      int config_len)
{
    struct handle *handle = enter(client, __func__);
    if (!handle) return PSERVER_ERROR;
    ps_error err;
    int result = settle(handle, __func__, declare(handle, &parameter, config ? config_len : 0, &err), &err);
    let_go(handle);
    return result;
}

static int by_name_then_age(const void *a, const void *b)
{
    const ps_parameter *x = *(ps_parameter *const *)a, *y = *(ps_parameter *const *)b;
    int order = strcmp(x->name, y->name);
    return order ? order : (x > y) - (x < y);
}

/* Of two parameters with one name, Paddle keeps the later. */
static ps_status initialise(struct handle *handle, ps_error *err)
{
    ps_parameter *declared = handle->declared.items;
    size_t count = handle->declared.count, kept = 0;
    ps_parameter **sorted = arena_array(&handle->arena, count, sizeof(ps_parameter *));
    if (!sorted) return ps_fail_memory(err, "the list of parameters");
    for (size_t i = 0; i < count; i++) sorted[i] = &declared[i];
    qsort(sorted, count, sizeof(ps_parameter *), by_name_then_age);
    ps_optimizer sgd = ps_sgd(DEFAULT_RATE);
    for (size_t i = 0; i < count; i++)
        if (i + 1 == count || strcmp(sorted[i]->name, sorted[i + 1]->name) != 0) sorted[i]->optimizer = &sgd;
    for (size_t i = 0; i < count; i++)
        if (declared[i].optimizer) declared[kept++] = declared[i];
    return ps_init(handle->client, declared, kept, NULL, err);
}

int paddle_finish_init_params(paddle_pserver_client client)
{
    struct handle *handle = enter(client, __func__);
    if (!handle) return PSERVER_ERROR;
    ps_error err;
    ps_status status = connect_once(handle, &err);
    if (!status && handle->declared.count) status = initialise(handle, &err);
    forget_declared(handle);
    int result = settle(handle, __func__, status, &err);
    let_go(handle);
    return result;
}

static ps_status transfer(ps_client *client, paddle_parameter **parameters, int count, bool push,
                          ps_error *err)
{
    if (count < 0 || (count && !parameters))
        return ps_fail(err, PS_INVALID, "got %s array of %d entries", parameters ? "an" : "a NULL", count);
    union item {
        ps_tensor tensor;
        ps_gradient gradient; /* the same, with const values */
    } few[TENSORS_ON_STACK], *items = count <= TENSORS_ON_STACK ? few : calloc((size_t)count, sizeof *items);
    ps_status status = items ? PS_OK : ps_fail_memory(err, "the list of parameters");
    for (int i = 0; i < count && !status; i++) {
        const paddle_parameter *parameter = parameters[i];
        if (!parameter)
            status = ps_fail(err, PS_INVALID, "entry %d of %d is NULL", i, count);
        else
            status = to_tensor(parameter, push ? parameter->element_type : PADDLE_ELEMENT_TYPE_FLOAT32,
                               &items[i].tensor, err);
    }
    if (!status && count)
        status = push ? ps_push(client, &items->gradient, (size_t)count, NULL, err)
                      : ps_pull(client, &items->tensor, (size_t)count, err);
    for (int i = 0; i < count && !status && !push; i++)
        parameters[i]->element_type = PADDLE_ELEMENT_TYPE_FLOAT32;
    if (items != few) free(items);
    return status;
}

int paddle_send_grads(paddle_pserver_client client, paddle_gradient **gradients, int count)
{
    struct handle *handle = enter_connected(client, __func__);
    ps_error err;
    return handle ? leave(handle, __func__, transfer(handle->client, gradients, count, true, &err), &err)
                  : PSERVER_ERROR;
}

int paddle_get_params(paddle_pserver_client client, paddle_parameter **parameters, int count)
{
    struct handle *handle = enter_connected(client, __func__);
    ps_error err;
    return handle ? leave(handle, __func__, transfer(handle->client, parameters, count, false, &err), &err)
                  : PSERVER_ERROR;
}

int paddle_save_model(paddle_pserver_client client, const char *folder)
{
    struct handle *handle = enter_connected(client, __func__);
    ps_error err;
    return handle ? leave(handle, __func__, ps_save_model(handle->client, folder, &err), &err)
                  : PSERVER_ERROR;
}
