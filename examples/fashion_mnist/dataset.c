#include "dataset.h"

#include <endian.h>
#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

#define IDX_OF_BYTES 0x800u /* An IDX file starts with this plus its rank, then its dimensions. */
#define MAX_ITEMS 1000000

const char *const class_names[CLASSES] = {"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
                                          "Sandal",      "Shirt",   "Sneaker",  "Bag",   "Ankle boot"};

static void read_exactly(gzFile file, const char *path, void *data, size_t bytes)
{
    if (gzfread(data, 1, bytes, file) != bytes) errx(EXIT_FAILURE, "%s is damaged or cut short", path);
}

static uint32_t read_number(gzFile file, const char *path)
{
    uint32_t number;
    read_exactly(file, path, &number, sizeof number);
    return be32toh(number);
}

/* Labels have rank 1, and images rank 3. */
static uint8_t *read_idx(const char *folder, const char *part, const char *kind, unsigned rank, size_t *count)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s-%s-idx%u-ubyte.gz", folder, part, kind, rank);
    gzFile file = gzopen(path, "rb");
    if (!file) err(EXIT_FAILURE, "install dataset-fashion-mnist or set --dataset_dir: cannot open %s", path);

    if (read_number(file, path) != IDX_OF_BYTES + rank)
        errx(EXIT_FAILURE, "%s is not an IDX file of %s", path, kind);
    *count = read_number(file, path);
    if (*count == 0 || *count > MAX_ITEMS)
        errx(EXIT_FAILURE, "%s holds %zu %s, expected 1 to %d", path, *count, kind, MAX_ITEMS);
    size_t bytes = *count;
    for (unsigned axis = 1; axis < rank; axis++, bytes *= IMAGE_SIDE)
        if (read_number(file, path) != IMAGE_SIDE)
            errx(EXIT_FAILURE, "the images in %s are not %d x %d", path, IMAGE_SIDE, IMAGE_SIDE);

    uint8_t *data = malloc(bytes);
    if (!data) err(EXIT_FAILURE, "%s", path);
    read_exactly(file, path, data, bytes);
    gzclose(file);
    return data;
}

struct dataset dataset_load(const char *folder, const char *part)
{
    struct dataset dataset;
    size_t label_count;
    dataset.images = read_idx(folder, part, "images", 3, &dataset.count);
    dataset.labels = read_idx(folder, part, "labels", 1, &label_count);
    if (label_count != dataset.count)
        errx(EXIT_FAILURE, "%s/%s has %zu images but %zu labels", folder, part, dataset.count, label_count);
    for (size_t i = 0; i < label_count; i++)
        if (dataset.labels[i] >= CLASSES)
            errx(EXIT_FAILURE, "%s/%s has the label %d, expected 0 to %d", folder, part, dataset.labels[i],
                 CLASSES - 1);
    return dataset;
}

void dataset_free(struct dataset *dataset)
{
    free(dataset->images);
    free(dataset->labels);
}

void dataset_get(const struct dataset *dataset, size_t index, struct sample *sample)
{
    const uint8_t *image = &dataset->images[index * PIXELS];
    for (size_t i = 0; i < PIXELS; i++) sample->pixels[i] = (float)image[i] / UINT8_MAX;
    sample->label = dataset->labels[index];
}
