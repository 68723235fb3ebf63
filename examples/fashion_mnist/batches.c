#include "batches.h"

#include <err.h>
#include <stdlib.h>

static void shuffle(struct batches *batches, uint64_t pass)
{
    unsigned short random_state[3] = {(unsigned short)pass, (unsigned short)(pass >> 16), 0};
    for (size_t i = 0; i < batches->dataset->count; i++) {
        size_t other = (size_t)nrand48(random_state) % (i + 1);
        batches->order[i] = batches->order[other];
        batches->order[other] = i;
    }
    batches->shuffled_pass = pass;
}

struct batches batches_create(const struct dataset *dataset, unsigned trainer_id, unsigned trainers)
{
    if (trainers > dataset->count)
        errx(EXIT_FAILURE, "%u trainers cannot share %zu images", trainers, dataset->count);
    struct batches batches = {.dataset = dataset, .first = dataset->count * trainer_id / trainers};
    batches.count = dataset->count * (trainer_id + 1) / trainers - batches.first;
    batches.per_pass = (batches.count + BATCH_SIZE - 1) / BATCH_SIZE;
    batches.order = calloc(dataset->count, sizeof *batches.order);
    if (!batches.order) err(EXIT_FAILURE, "the order of the images");
    shuffle(&batches, 0);
    return batches;
}

void batches_free(struct batches *batches)
{
    free(batches->order);
}

size_t batches_get(struct batches *batches, uint64_t number, struct sample batch[BATCH_SIZE])
{
    uint64_t pass = number / batches->per_pass;
    if (pass != batches->shuffled_pass) shuffle(batches, pass);
    size_t start = number % batches->per_pass * BATCH_SIZE, count = 0;
    for (; count < BATCH_SIZE && start + count < batches->count; count++)
        dataset_get(batches->dataset, batches->order[batches->first + start + count], &batch[count]);
    return count;
}
