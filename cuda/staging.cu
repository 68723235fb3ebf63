#include "cuda/staging.h"

#include <assert.h>

bool staging_open(struct staging *staging, struct card *card, unsigned count, size_t stage_bytes)
{
    assert(count <= MAX_STAGES);
    staging->card = card;
    while (staging->count < count) {
        void *bytes = NULL;
        cudaEvent_t idle = NULL;
        if (!card_check(card, cudaMallocHost(&bytes, stage_bytes), "pinning host memory")) return false;
        if (!card_check(card, cudaEventCreateWithFlags(&idle, cudaEventDisableTiming), "creating an event")) {
            cudaFreeHost(bytes);
            return false;
        }
        struct stage *stage = &staging->stages[staging->count++];
        pthread_mutex_init(&stage->lock, NULL);
        stage->bytes = (char *)bytes;
        stage->idle = idle;
    }
    return true;
}

void staging_close(struct staging *staging)
{
    for (unsigned i = 0; i < staging->count; i++) {
        cudaEventDestroy(staging->stages[i].idle);
        cudaFreeHost(staging->stages[i].bytes);
        pthread_mutex_destroy(&staging->stages[i].lock);
    }
}

static bool wait_until_idle(struct card *card, struct stage *stage)
{
    return card_check(card, cudaEventSynchronize(stage->idle), "finishing its work");
}

struct stage *staging_take(struct staging *staging)
{
    unsigned turn = __atomic_fetch_add(&staging->turn, 1, __ATOMIC_RELAXED);
    struct stage *stage = &staging->stages[turn % staging->count];
    pthread_mutex_lock(&stage->lock);
    /* Entered under the lock: if the last holder failed, `idle` may not cover its copy. */
    if (card_enter(staging->card) && wait_until_idle(staging->card, stage)) return stage;
    staging_give_back(stage);
    return NULL;
}

void staging_give_back(struct stage *stage)
{
    pthread_mutex_unlock(&stage->lock);
}

static bool start_copy(struct card *card, struct stage *stage, void *to, const void *from, size_t bytes,
                       cudaMemcpyKind kind)
{
    return card_check(card, cudaMemcpyAsync(to, from, bytes, kind, card->stream), "starting a transfer") &&
           card_check(card, cudaEventRecord(stage->idle, card->stream), "recording an event");
}

bool stage_upload(struct card *card, struct stage *stage, void *memory, size_t bytes)
{
    return start_copy(card, stage, memory, stage->bytes, bytes, cudaMemcpyHostToDevice);
}

bool stage_download(struct card *card, struct stage *stage, const void *memory, size_t bytes)
{
    return start_copy(card, stage, stage->bytes, memory, bytes, cudaMemcpyDeviceToHost) &&
           wait_until_idle(card, stage);
}
