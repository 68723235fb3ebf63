#include "cuda/blocks.h"

#include <assert.h>
#include <stdlib.h>

#include "store/backend.h"

#define LARGEST_SLAB_BLOCKS ((size_t)128)
#define SMALLEST_SLAB_BLOCKS ((size_t)8)

void blocks_open(struct blocks *blocks, struct card *card)
{
    blocks->card = card;
    pthread_mutex_init(&blocks->lock, NULL);
}

void blocks_close(struct blocks *blocks)
{
    for (size_t i = 0; i < blocks->slab_count; i++) cudaFree(blocks->slabs[i]);
    free(blocks->slabs);
    free(blocks->unused);
    pthread_mutex_destroy(&blocks->lock);
}

static bool resize(void ***list, size_t count)
{
    void **resized = (void **)reallocarray(*list, count, sizeof(void *));
    if (resized) *list = resized;
    return resized != NULL;
}

static void add_slab(struct blocks *blocks)
{
    if (!resize(&blocks->slabs, blocks->slab_count + 1) ||
        !resize(&blocks->unused, blocks->block_count + LARGEST_SLAB_BLOCKS) || !card_enter(blocks->card))
        return;
    /* Smaller slabs use up the last of the card. */
    for (size_t count = LARGEST_SLAB_BLOCKS; count >= SMALLEST_SLAB_BLOCKS; count /= 2) {
        void *slab = NULL;
        cudaError_t result = cudaMalloc(&slab, count * BLOCK_BYTES);
        if (result == cudaErrorMemoryAllocation) continue;
        if (!card_check(blocks->card, result, "allocating memory")) return;
        blocks->slabs[blocks->slab_count++] = slab;
        blocks->block_count += count;
        for (size_t i = count; i--;) blocks->unused[blocks->unused_count++] = (char *)slab + i * BLOCK_BYTES;
        return;
    }
}

void *blocks_allocate(struct blocks *blocks)
{
    pthread_mutex_lock(&blocks->lock);
    if (!blocks->unused_count) add_slab(blocks);
    void *block = blocks->unused_count ? blocks->unused[--blocks->unused_count] : NULL;
    pthread_mutex_unlock(&blocks->lock);
    return block;
}

void blocks_release(struct blocks *blocks, void *block)
{
    pthread_mutex_lock(&blocks->lock);
    assert(blocks->unused_count < blocks->block_count);
    blocks->unused[blocks->unused_count++] = block;
    pthread_mutex_unlock(&blocks->lock);
}
