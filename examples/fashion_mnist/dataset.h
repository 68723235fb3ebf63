/* Zalando Research's Fashion-MNIST: 28 x 28 grey pictures of clothes, in ten classes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { IMAGE_SIDE = 28, PIXELS = IMAGE_SIDE * IMAGE_SIDE, CLASSES = 10 };

struct dataset {
    size_t count;
    uint8_t *images; /* count x PIXELS */
    uint8_t *labels;
};

struct sample {
    float pixels[PIXELS]; /* from 0 to 1, as torchvision's ToTensor gives them */
    unsigned label;
};

extern const char *const class_names[CLASSES];

/* `part` is "train" or "t10k". Exits with a message if the files are missing or damaged. */
struct dataset dataset_load(const char *folder, const char *part);
void dataset_free(struct dataset *dataset);
void dataset_get(const struct dataset *dataset, size_t index, struct sample *sample);
