/* A ring of pinned host buffers that copies to and from a card go through. Any thread may use it. */
#pragma once

#include "cuda/card.h"

enum { MAX_STAGES = 8 };

struct stage {
    pthread_mutex_t lock; /* held from staging_take to staging_give_back */
    char *bytes;
    cudaEvent_t idle; /* follows the last copy that uses `bytes` */
};

struct staging {
    struct card *card;
    struct stage stages[MAX_STAGES];
    unsigned count;
    unsigned turn; /* atomic */
};

/* `staging` starts zeroed. A failure is the card's, and leaves `staging` to be closed. */
bool staging_open(struct staging *staging, struct card *card, unsigned count, size_t stage_bytes);
/* The card has been drained. Accepts a zeroed struct. */
void staging_close(struct staging *staging);

/* Enters the card, and returns a buffer that it has finished with; NULL if the card has failed. */
struct stage *staging_take(struct staging *staging);
void staging_give_back(struct stage *stage);
/* Starts a copy of the buffer's first `bytes` to the card. */
bool stage_upload(struct card *card, struct stage *stage, void *memory, size_t bytes);
/* Fills the buffer's first `bytes` from the card, and waits for them. */
bool stage_download(struct card *card, struct stage *stage, const void *memory, size_t bytes);
