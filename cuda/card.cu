#include "cuda/card.h"

/* The runtime says "insufficient driver" both for an old driver and for none. */
static ps_status explain_no_cards(cudaError_t result, ps_error *err)
{
    if (result == cudaErrorNoDevice)
        return ps_fail(err, PS_DEVICE,
                       "the NVIDIA driver shows no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    int driver = 0;
    if (result != cudaErrorInsufficientDriver || cudaDriverGetVersion(&driver) != cudaSuccess)
        return ps_fail(err, PS_DEVICE, "CUDA did not start: %s", cudaGetErrorString(result));
    if (!driver) return ps_fail(err, PS_DEVICE, "no NVIDIA driver is installed (libcuda.so.1 did not load)");
    return ps_fail(err, PS_DEVICE,
                   "the NVIDIA driver supports CUDA %d.%d and this build needs %d; update the driver, or "
                   "build with an older nvcc",
                   driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
}

ps_status card_open(struct card *card, int id, ps_error *err)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result != cudaSuccess) return explain_no_cards(result, err);
    if (id < 0 || id >= count)
        return ps_fail(err, PS_DEVICE, "there is no GPU %d: the driver shows %d, and --gpu_id counts from 0",
                       id, count);
    result = cudaSetDevice(id);
    if (result == cudaSuccess) result = cudaGetDeviceProperties(&card->properties, id);
    if (result == cudaSuccess) result = cudaStreamCreateWithFlags(&card->stream, cudaStreamNonBlocking);
    if (result != cudaSuccess)
        return ps_fail(err, PS_DEVICE, "GPU %d did not open: %s", id, cudaGetErrorString(result));
    card->id = id;
    pthread_mutex_init(&card->lock, NULL);
    return PS_OK;
}

void card_close(struct card *card)
{
    cudaStreamDestroy(card->stream);
    pthread_mutex_destroy(&card->lock);
}

bool card_enter(struct card *card)
{
    return card_status(card, NULL) == PS_OK && card_check(card, cudaSetDevice(card->id), "being selected");
}

bool card_check(struct card *card, cudaError_t result, const char *doing)
{
    if (result == cudaSuccess) return true;
    pthread_mutex_lock(&card->lock);
    if (card->failure.code == PS_OK)
        error_set(&card->failure, PS_DEVICE, "GPU %d (%s) failed while %s: %s", card->id,
                  card->properties.name, doing, cudaGetErrorString(result));
    pthread_mutex_unlock(&card->lock);
    return false;
}

ps_status card_status(struct card *card, ps_error *err)
{
    pthread_mutex_lock(&card->lock);
    ps_status status = card->failure.code;
    if (status != PS_OK && err) *err = card->failure;
    pthread_mutex_unlock(&card->lock);
    return status;
}

void card_drain(struct card *card)
{
    cudaSetDevice(card->id);
    cudaStreamSynchronize(card->stream);
}
