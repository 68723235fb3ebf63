#include "cuda/gpu.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"
#include "common/optim/loops.h"
#include "cuda/blocks.h"
#include "cuda/kernel.h"
#include "cuda/staging.h"

/* What one launch is sent: a table of updates, then their gradients. */
#define BATCH_BYTES (8 * MIB)
#define GRADIENT_ALIGNMENT ((size_t)128) /* what a warp reads at once */

/* With two, the host fills one batch while the card takes the other. */
enum { BATCH_STAGES = 2 };

struct gpu {
    struct backend backend;
    struct card card;
    struct blocks blocks;
    struct staging transfers, batches;
    char *batch_on_card; /* One is enough: the stream runs each launch before the next upload. */
};

static void *gpu_allocate(struct backend *backend)
{
    return blocks_allocate(&((struct gpu *)backend)->blocks);
}

static void gpu_release(struct backend *backend, void *block)
{
    blocks_release(&((struct gpu *)backend)->blocks, block);
}

static ps_status write_zeros(struct card *card, void *memory, size_t bytes, ps_error *err)
{
    if (card_enter(card)) card_check(card, cudaMemsetAsync(memory, 0, bytes, card->stream), "zeroing memory");
    return card_status(card, err);
}

static ps_status gpu_write(struct backend *backend, void *memory, const void *host, size_t bytes,
                           ps_error *err)
{
    assert(bytes <= BLOCK_BYTES);
    struct gpu *gpu = (struct gpu *)backend;
    if (!host) return write_zeros(&gpu->card, memory, bytes, err);
    struct stage *stage = staging_take(&gpu->transfers);
    if (stage) {
        memcpy(stage->bytes, host, bytes);
        stage_upload(&gpu->card, stage, memory, bytes);
        staging_give_back(stage);
    }
    return card_status(&gpu->card, err);
}

static ps_status gpu_read(struct backend *backend, void *host, const void *memory, size_t bytes,
                          ps_error *err)
{
    assert(bytes <= BLOCK_BYTES);
    struct gpu *gpu = (struct gpu *)backend;
    struct stage *stage = staging_take(&gpu->transfers);
    if (stage) {
        if (stage_download(&gpu->card, stage, memory, bytes)) memcpy(host, stage->bytes, bytes);
        staging_give_back(stage);
    }
    return card_status(&gpu->card, err);
}

static ps_status gpu_copy(struct backend *backend, void *to, const void *from, size_t bytes, ps_error *err)
{
    struct card *card = &((struct gpu *)backend)->card;
    if (card_enter(card))
        card_check(card, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, card->stream),
                   "copying memory");
    return card_status(card, err);
}

/* How many of the first updates fit in one batch: at least one. */
static size_t batch_length(const struct update *updates, size_t count)
{
    size_t bytes = GRADIENT_ALIGNMENT; /* the most that can pad the table */
    for (size_t i = 0; i < count; i++) {
        assert(updates[i].count <= BLOCK_BYTES / sizeof(float));
        bytes += sizeof *updates + round_up(updates[i].count * sizeof(float), GRADIENT_ALIGNMENT);
        if (bytes > BATCH_BYTES) return i;
    }
    return count;
}

static bool run_batch(struct gpu *gpu, const struct update *updates, size_t count)
{
    struct stage *stage = staging_take(&gpu->batches);
    if (!stage) return false;
    struct update *table = (struct update *)stage->bytes;
    size_t used = count * sizeof *table;
    uint32_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        size_t at = round_up(used, GRADIENT_ALIGNMENT), bytes = updates[i].count * sizeof(float);
        assert(!updates[i].echo);
        loops_best()->widen((float *)(stage->bytes + at), updates[i].gradient, updates[i].gradient_dtype,
                            updates[i].count);
        table[i] = updates[i];
        table[i].gradient = gpu->batch_on_card + at;
        used = at + bytes;
        longest = MAX(longest, updates[i].count);
    }
    struct card *card = &gpu->card;
    bool uploading = stage_upload(card, stage, gpu->batch_on_card, used);
    staging_give_back(stage);
    const struct update *table_on_card = (const struct update *)gpu->batch_on_card;
    return uploading && card_check(card, launch_updates(table_on_card, count, longest, card->stream),
                                   "launching a kernel");
}

static ps_status gpu_update(struct backend *backend, const struct update *updates, size_t count,
                            ps_error *err)
{
    struct gpu *gpu = (struct gpu *)backend;
    for (size_t done = 0; done < count;) {
        size_t length = batch_length(updates + done, count - done);
        if (!run_batch(gpu, updates + done, length)) break;
        done += length;
    }
    return card_status(&gpu->card, err);
}

static void gpu_close(struct backend *backend)
{
    struct gpu *gpu = (struct gpu *)backend;
    card_drain(&gpu->card);
    cudaFree(gpu->batch_on_card);
    staging_close(&gpu->batches);
    staging_close(&gpu->transfers);
    blocks_close(&gpu->blocks);
    card_close(&gpu->card);
    free(gpu);
}

static bool allocate_buffers(struct gpu *gpu)
{
    struct card *card = &gpu->card;
    void *batch = NULL;
    if (!card_check(card, cudaMalloc(&batch, BATCH_BYTES), "allocating memory")) return false;
    gpu->batch_on_card = (char *)batch;
    return staging_open(&gpu->transfers, card, MAX_STAGES, BLOCK_BYTES) &&
           staging_open(&gpu->batches, card, BATCH_STAGES, BATCH_BYTES);
}

static void describe(struct gpu *gpu)
{
    struct card *card = &gpu->card;
    struct backend *backend = &gpu->backend;
    size_t free_bytes = 0, total_bytes = 0;
    card_check(card, cudaMemGetInfo(&free_bytes, &total_bytes), "measuring its memory");
    backend->capacity_bytes = free_bytes;
    snprintf(backend->name, sizeof backend->name, "gpu %d (%.48s, sm_%d%d)", card->id, card->properties.name,
             card->properties.major, card->properties.minor);
    backend->allocate = gpu_allocate;
    backend->release = gpu_release;
    backend->write = gpu_write;
    backend->read = gpu_read;
    backend->copy = gpu_copy;
    backend->update = gpu_update;
    backend->close = gpu_close;
}

ps_status gpu_backend_open(int gpu_id, struct backend **out, ps_error *err)
{
    struct gpu *gpu = (struct gpu *)calloc(1, sizeof *gpu);
    if (!gpu) return ps_fail_memory(err, "the GPU back end");
    ps_status status = card_open(&gpu->card, gpu_id, err);
    if (status != PS_OK) {
        free(gpu);
        return status;
    }
    blocks_open(&gpu->blocks, &gpu->card);
    if (allocate_buffers(gpu)) describe(gpu);
    status = card_status(&gpu->card, err);
    if (status == PS_OK)
        *out = &gpu->backend;
    else
        gpu_close(&gpu->backend);
    return status;
}
