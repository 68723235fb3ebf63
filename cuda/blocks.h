/* Blocks of a card's memory, carved from large slabs. Any thread may allocate and release. */
#pragma once

#include "cuda/card.h"

struct blocks {
    struct card *card;

    pthread_mutex_t lock;
    void **slabs;
    size_t slab_count;
    void **unused; /* With room for every block, so that releasing cannot fail. */
    size_t unused_count, block_count;
};

/* `blocks` starts zeroed. */
void blocks_open(struct blocks *blocks, struct card *card);
/* The card has been drained. */
void blocks_close(struct blocks *blocks);
/* NULL if there is no room, which is not a failure of the card. */
void *blocks_allocate(struct blocks *blocks);
/* The block may be handed out at once: its next user's work comes later in the same stream. */
void blocks_release(struct blocks *blocks, void *block);
