/* The pserver client library.
 *
 * Errors:  a call returns a ps_status and, unless `err` is NULL, fills *err with the same code and a
 *          sentence. The library never exits, aborts or raises a signal.
 * Memory:  the caller owns every argument, and may reuse it when the call returns, unless it says otherwise.
 * Threads: any threads may use a client at once; the server takes its calls in the order they were made.
 *          After fork(), the child's copy opens a connection of its own.
 * Retries: a call reconnects and resends by itself until its deadline. A push applies at most once.
 * Structs that begin with `size` only ever grow at their end; start them from their macro. The others never
 * change. */
#ifndef PSERVER_H
#define PSERVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PS_VERSION "0.1.0"
#define PS_API __attribute__((visibility("default")))

/* The numbers travel on the wire and never change. */
#define PS_STATUSES(X)                                                                                \
    X(PS_OK, 0, "ok")                                                                                 \
    X(PS_INVALID, 1, "invalid")             /* an argument or setting makes no sense */               \
    X(PS_NOT_FOUND, 2, "not_found")         /* no parameter, file or checkpoint of that name */       \
    X(PS_MISMATCH, 3, "mismatch")           /* size, shape, type or rule differs from the server's */ \
    X(PS_BAD_VALUE, 4, "bad_value")         /* NaN, infinity, or a value that would overflow */       \
    X(PS_UNINITIALIZED, 5, "uninitialized") /* the server has no model: call ps_init */               \
    X(PS_ROLLED_BACK, 6, "rolled_back")     /* the model was replaced; this push was not applied */   \
    X(PS_TIMEOUT, 7, "timeout")             /* the deadline passed; a push may have been applied */   \
    X(PS_UNAVAILABLE, 8, "unavailable")     /* the server is starting, stopping or out of reach */    \
    X(PS_DENIED, 9, "denied")               /* a missing or wrong token */                            \
    X(PS_PROTOCOL, 10, "protocol")          /* the peer does not speak this protocol */               \
    X(PS_WRONG_STORE, 11, "wrong_store")    /* the address now serves another store */                \
    X(PS_EXPIRED, 12, "expired")            /* too late to tell whether a resent push was applied */  \
    X(PS_EXISTS, 13, "exists")              /* a save of that name is already there */                \
    X(PS_TOO_LARGE, 14, "too_large")        /* past a stated limit */                                 \
    X(PS_NO_MEMORY, 15, "no_memory")        /* an allocation failed */                                \
    X(PS_IO, 16, "io")                      /* a file or disk operation failed */                     \
    X(PS_DAMAGED, 17, "damaged")            /* stored data failed its checks */                       \
    X(PS_IN_USE, 18, "in_use")              /* another process holds the folder or port */            \
    X(PS_DEVICE, 19, "device")              /* the GPU is missing or has failed */

typedef enum {
#define PS_STATUS_ENUM(symbol, number, name) symbol = (number),
    PS_STATUSES(PS_STATUS_ENUM)
#undef PS_STATUS_ENUM
} ps_status;

typedef struct {
    ps_status code;
    char text[512];
} ps_error;

/* A short, stable name such as "not_found". */
PS_API const char *ps_status_name(ps_status status);
/* The version of the library that is running, which may be newer than PS_VERSION. */
PS_API const char *ps_version(void);

/* Parameters are float32. Gradients and pulls may also be float16 or bfloat16; the rest are refused by name.
 */
typedef enum {
    PS_FLOAT32 = 0,
    PS_FLOAT64,
    PS_FLOAT16,
    PS_BFLOAT16,
    PS_INT8,
    PS_UINT8,
    PS_INT16,
    PS_UINT16,
    PS_INT32,
    PS_UINT32,
    PS_INT64,
    PS_UINT64,
    PS_BOOL,
} ps_dtype;

/* ---- Connecting ---- */

typedef struct ps_client ps_client;

#define PS_NO_TRAINER_ID (-1)

typedef struct {
    size_t size;
    /* How long a call may go without progress. If 0: PSERVER_TIMEOUT (seconds), else 30 s. */
    uint32_t timeout_ms;
    /* How long a pull waits for another trainer's ps_init. If 0: timeout_ms or PSERVER_TIMEOUT if
     * one is set, else 5 minutes. */
    uint32_t wait_timeout_ms;
    /* Whose blob this client stores and reads; below 65,536. PS_NO_TRAINER_ID takes RANK or SLURM_PROCID
     * from the environment, and failing those shares trainer 0's. */
    int32_t trainer_id;
    /* The server's token, or a file that holds it. Default: PSERVER_TOKEN. */
    const char *token;
    const char *token_file;
    /* Receives the few lines that the library logs, which otherwise go to stderr. It may run on any
     * thread, and must not call the library. */
    void (*log)(void *context, const char *line);
    void *log_context;
    /* For resuming exactly. Once the model has gone back behind anything that this client has seen, its
     * pushes, checkpoints and saves return PS_ROLLED_BACK instead of carrying on, until one of them has
     * returned that. It can then pull, read its blob and redo what was lost. */
    bool rewinds;
    /* Stay on TCP even where shared memory would work. Default: whether PSERVER_TRANSPORT is "tcp". */
    bool tcp_only;
    /* PS_BFLOAT16 or PS_FLOAT16: float32 gradients and pulled weights travel in that type, rounded to nearest
     * even. The server's weights, ps_init and saves stay float32. */
    ps_dtype wire_dtype;
} ps_options;
/* clang-format off */
#define PS_OPTIONS_INIT {sizeof(ps_options), 0, 0, PS_NO_TRAINER_ID, NULL, NULL, NULL, NULL, false, false, PS_FLOAT32}
/* clang-format on */

/* `address` is "HOST:PORT", "[IPV6]:PORT" or "HOST" (port 20134); `options` may be NULL. Waits until the
 * deadline for the server to come up. On failure *out is NULL and there is nothing to close. */
PS_API ps_status ps_connect(const char *address, const ps_options *options, ps_client **out, ps_error *err);
/* Waits for the requests in flight, and frees them. Accepts NULL. No other call on it may be running. */
PS_API void ps_close(ps_client *client);

/* "shm" if the latest connection was over shared memory, as it is by default on the server's host; else
 * "tcp". */
PS_API const char *ps_transport(ps_client *client);

/* Zeroed memory, aligned to a page, that a server on this host reads and writes directly, which saves copying
 * the tensors in it. Elsewhere it is just memory. It lasts until ps_free or ps_close. After fork() the child
 * shares it with the parent until its first call on the client. */
PS_API ps_status ps_allocate(ps_client *client, size_t bytes, void **out, ps_error *err);
/* Accepts NULL. No request in flight may be using the memory. */
PS_API ps_status ps_free(ps_client *client, void *memory, ps_error *err);

/* ---- Declaring a model ---- */

typedef enum { PS_RULE_SGD = 1, PS_RULE_ADAM, PS_RULE_ADAMW } ps_rule;

/* The fields mean what they mean in torch.optim. Those that the rule does not use must be zero. */
typedef struct {
    size_t size;
    ps_rule rule;
    bool nesterov; /* SGD */
    double lr;
    double weight_decay;
    double momentum, dampening; /* SGD */
    double beta1, beta2, eps;   /* Adam, AdamW */
} ps_optimizer;

/* Each of these has torch.optim's defaults; change fields afterwards as needed. */
static inline ps_optimizer ps_sgd(double lr)
{
    ps_optimizer optimizer = {sizeof(ps_optimizer), PS_RULE_SGD, false, lr, 0, 0, 0, 0, 0, 0};
    return optimizer;
}

static inline ps_optimizer ps_adam(double lr)
{
    ps_optimizer optimizer = {sizeof(ps_optimizer), PS_RULE_ADAM, false, lr, 0, 0, 0, 0.9, 0.999, 1e-8};
    return optimizer;
}

static inline ps_optimizer ps_adamw(double lr)
{
    ps_optimizer optimizer = {sizeof(ps_optimizer), PS_RULE_ADAMW, false, lr, 0.01, 0, 0, 0.9, 0.999, 1e-8};
    return optimizer;
}

typedef struct {
    const char *name;              /* UTF-8 without control characters, 1 to 1,024 bytes */
    const void *values;            /* the first values, row-major; read only if the model is new */
    size_t count;                  /* elements; the product of `shape` if there is one */
    const uint64_t *shape;         /* NULL for a length with no shape; a scalar has one, of rank 0 */
    size_t rank;                   /* at most 32 */
    const ps_optimizer *optimizer; /* NULL leaves it as it is; with none, pushes are refused */
    ps_dtype dtype;
} ps_parameter;

typedef struct {
    bool created;  /* true: these values are the model. false: resumed, and the stored values won. */
    uint64_t step; /* pushes that the model has taken */
} ps_init_result;

/* Declares the model, whole and at once; every trainer may call it, each time that it starts. PS_OK
 * means that the model is on disk. If the server has a model already, each parameter must be in it with
 * the same shape and rule; changed settings take effect and keep the optimizer's state. Pull afterwards
 * to get the weights. `result` may be NULL. */
PS_API ps_status ps_init(ps_client *client, const ps_parameter *parameters, size_t count,
                         ps_init_result *result, ps_error *err);

/* ---- Training ---- */

typedef struct {
    const char *name;
    const void *values;
    size_t count; /* elements: always the whole parameter */
    ps_dtype dtype;
} ps_gradient;

typedef struct {
    const char *name;
    void *values; /* filled by a pull; unspecified if the call fails */
    size_t count;
    ps_dtype dtype;
} ps_tensor;

#define PS_MAX_BLOB_BYTES 4096

typedef struct {
    size_t size;
    bool durable;     /* return only when a checkpoint holds this push */
    double scale;     /* multiplies every gradient first; positive, and 1 to begin with */
    uint64_t samples; /* added to the server's count of samples */
    /* Stored with this push under the client's trainer_id, and so in the same checkpoints: a data
     * cursor, say. NULL keeps the previous one. */
    const void *blob;
    size_t blob_bytes;
} ps_push_options;
/* clang-format off */
#define PS_PUSH_OPTIONS_INIT {sizeof(ps_push_options), false, 1, 0, NULL, 0}
/* clang-format on */

/* One step: all of the gradients are applied, or none. PS_OK means applied once, and on disk by the next
 * checkpoint. After an error nothing changed, unless its text says that the push was, or may have
 * been, applied, as it may after PS_TIMEOUT. `options` may be NULL. */
PS_API ps_status ps_push(ps_client *client, const ps_gradient *gradients, size_t count,
                         const ps_push_options *options, ps_error *err);
/* Reads all of `tensors` from one step. If there is no model yet, waits for another trainer's ps_init. */
PS_API ps_status ps_pull(ps_client *client, const ps_tensor *tensors, size_t count, ps_error *err);
/* A push, then a pull that includes it, in one round trip. The two may share their buffers. */
PS_API ps_status ps_push_pull(ps_client *client, const ps_gradient *gradients, size_t gradient_count,
                              const ps_tensor *tensors, size_t tensor_count, const ps_push_options *options,
                              ps_error *err);

/* The same three calls, without waiting: each starts a request, which a thread of the library carries on
 * while the caller computes. The tensors' values stay in use until ps_wait; nothing else does. Starting
 * blocks only while the request made 256 before this one is still in flight. On failure *out is NULL. */
typedef struct ps_request ps_request;
PS_API ps_status ps_start_push(ps_client *client, const ps_gradient *gradients, size_t count,
                               const ps_push_options *options, ps_request **out, ps_error *err);
PS_API ps_status ps_start_pull(ps_client *client, const ps_tensor *tensors, size_t count, ps_request **out,
                               ps_error *err);
PS_API ps_status ps_start_push_pull(ps_client *client, const ps_gradient *gradients, size_t gradient_count,
                                    const ps_tensor *tensors, size_t tensor_count,
                                    const ps_push_options *options, ps_request **out, ps_error *err);
/* Returns what the blocking call would have, and frees the request. */
PS_API ps_status ps_wait(ps_request *request, ps_error *err);
/* Whether ps_wait would return at once. */
PS_API bool ps_test(ps_request *request);

/* The server's step in its latest answer to this client: after a pull, the step that was pulled. */
PS_API uint64_t ps_step(ps_client *client);
/* How many of this client's acknowledged pushes a crash of the server has undone. */
PS_API uint64_t ps_lost_pushes(ps_client *client);
/* Copies out the blob that the model holds for this trainer_id; *bytes is 0 if there is none. */
PS_API ps_status ps_read_blob(ps_client *client, void *blob, size_t capacity, size_t *bytes, ps_error *err);

/* ---- Keeping the result ---- */

/* Returns when every push that the model holds is on the server's disk. */
PS_API ps_status ps_checkpoint(ps_client *client, ps_error *err);
/* Writes one step of the whole model to FOLDER/model.safetensors on this machine, creating the folder
 * if need be. The file is replaced atomically and synced; the folder's other files are left alone. */
PS_API ps_status ps_save_model(ps_client *client, const char *folder, ps_error *err);

#ifdef __cplusplus
}
#endif
#endif
