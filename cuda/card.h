/* One card, the stream that orders its work, and its first failure. Any thread may use it. */
#pragma once

#include <cuda_runtime.h>
#include <pthread.h>

#include "common/error.h"

struct card {
    int id;
    cudaDeviceProp properties;
    cudaStream_t stream;

    pthread_mutex_t lock;
    ps_error failure; /* PS_OK until something fails */
};

/* `card` starts zeroed. If this fails, there is nothing to close. */
ps_status card_open(struct card *card, int id, ps_error *err);
void card_close(struct card *card);

/* Makes this the calling thread's card. False if it has failed. */
bool card_enter(struct card *card);
/* Whether `result` is a success. If not, the card has failed for good while `doing` that. */
bool card_check(struct card *card, cudaError_t result, const char *doing);
/* PS_OK, or PS_DEVICE and the first failure. */
ps_status card_status(struct card *card, ps_error *err);
/* Waits for the stream even if the card has failed, so that the memory it uses can be freed. */
void card_drain(struct card *card);
