/* A 784-128-10 network with ReLU, laid out as two torch.nn.Linear layers named fc1 and fc2. */
#pragma once

#include "dataset.h"

enum { HIDDEN = 128 };

/* The weights, or a gradient with respect to them. */
struct network {
    float fc1_weight[HIDDEN][PIXELS];
    float fc1_bias[HIDDEN];
    float fc2_weight[CLASSES][HIDDEN];
    float fc2_bias[CLASSES];
};

/* PyTorch's default distribution, from a fixed seed. */
void network_randomise(struct network *weights);
/* Returns the mean cross-entropy of the batch, and overwrites *gradient with its gradient. */
double network_loss_and_gradient(const struct network *weights, const struct sample *batch, size_t count,
                                 struct network *gradient);
unsigned network_predict(const struct network *weights, const struct sample *sample);
