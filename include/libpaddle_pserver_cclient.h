/* PaddlePaddle's pserver client ABI, on top of pserver.h. A call that fails returns PSERVER_ERROR and
 * prints why on stderr, in up to ten lines a second. Any thread may use a handle. PSERVER_TOKEN and
 * PSERVER_TIMEOUT apply. */
#ifndef LIBPADDLE_PSERVER_CCLIENT_H
#define LIBPADDLE_PSERVER_CCLIENT_H

/* Paddle's callers rely on getting these two from here. */
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PSERVER_OK 0
#define PSERVER_ERROR (-1)
#define PADDLE_PSERVER_API __attribute__((visibility("default")))

typedef enum {
    PADDLE_ELEMENT_TYPE_INT32 = 0,
    PADDLE_ELEMENT_TYPE_UINT32 = 1,
    PADDLE_ELEMENT_TYPE_INT64 = 2,
    PADDLE_ELEMENT_TYPE_UINT64 = 3,
    PADDLE_ELEMENT_TYPE_FLOAT32 = 4,
    PADDLE_ELEMENT_TYPE_FLOAT64 = 5,
} paddle_element_type;

typedef struct {
    char *name;
    paddle_element_type element_type;
    unsigned char *content;
    int content_len; /* bytes */
} paddle_parameter, paddle_gradient;

/* Handles count up from 0 and are never reused. */
typedef int paddle_pserver_client;

/* Connects on first use. `selected` is nonzero in the trainer that initialises the model. */
PADDLE_PSERVER_API paddle_pserver_client paddle_new_pserver_client(const char *addresses, int selected);
/* pserver has no etcd discovery: this says so, and every call on its handle fails. */
PADDLE_PSERVER_API paddle_pserver_client paddle_new_etcd_pserver_client(const char *endpoints);
PADDLE_PSERVER_API void paddle_pserver_client_release(paddle_pserver_client client);

/* 1 if this trainer should declare the parameters. Once initialisation has failed, or the server never
 * answered, it is 0 and every other call fails, so that a loop that retries it ends. */
PADDLE_PSERVER_API int paddle_begin_init_params(paddle_pserver_client client);
/* Copies the parameter, which is trained by SGD at a rate of 0.005. A config is refused. */
PADDLE_PSERVER_API int paddle_init_param(paddle_pserver_client client, paddle_parameter parameter,
                                         const void *config, int config_len);
/* Returns when the model is on the server's disk. If it has one already, the stored values win. */
PADDLE_PSERVER_API int paddle_finish_init_params(paddle_pserver_client client);

/* Applies all of the gradients or none. */
PADDLE_PSERVER_API int paddle_send_grads(paddle_pserver_client client, paddle_gradient **gradients,
                                         int count);
/* Fills each `content`, which the caller allocates, from one step. Waits for initialisation. */
PADDLE_PSERVER_API int paddle_get_params(paddle_pserver_client client, paddle_parameter **parameters,
                                         int count);
/* Writes FOLDER/model.safetensors on the caller's machine, atomically. */
PADDLE_PSERVER_API int paddle_save_model(paddle_pserver_client client, const char *folder);

#ifdef __cplusplus
}
#endif
#endif
