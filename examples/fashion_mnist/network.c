#include "network.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LANES = 16 };
_Static_assert(PIXELS % LANES == 0 && HIDDEN % LANES == 0, "dot takes whole lanes");

struct activations {
    float hidden[HIDDEN], logits[CLASSES];
};

/* A sum for each lane lets the compiler use vectors without reordering any addition. */
static float dot(const float *a, const float *b, size_t count)
{
    float lanes[LANES] = {0}, sum = 0;
    for (size_t at = 0; at < count; at += LANES)
        for (size_t i = 0; i < LANES; i++) lanes[i] += a[at + i] * b[at + i];
    for (size_t i = 0; i < LANES; i++) sum += lanes[i];
    return sum;
}

static void add_scaled(float *restrict sums, const float *restrict values, float scale, size_t count)
{
    for (size_t i = 0; i < count; i++) sums[i] += scale * values[i];
}

static float uniform(unsigned short random_state[3], unsigned fan_in)
{
    return (float)((2 * erand48(random_state) - 1) / sqrt(fan_in));
}

void network_randomise(struct network *weights)
{
    unsigned short random_state[3] = {1, 2, 3};
    for (size_t h = 0; h < HIDDEN; h++) {
        for (size_t p = 0; p < PIXELS; p++) weights->fc1_weight[h][p] = uniform(random_state, PIXELS);
        weights->fc1_bias[h] = uniform(random_state, PIXELS);
    }
    for (size_t c = 0; c < CLASSES; c++) {
        for (size_t h = 0; h < HIDDEN; h++) weights->fc2_weight[c][h] = uniform(random_state, HIDDEN);
        weights->fc2_bias[c] = uniform(random_state, HIDDEN);
    }
}

static void forward(const struct network *weights, const struct sample *sample, struct activations *out)
{
    for (size_t h = 0; h < HIDDEN; h++) {
        float sum = dot(weights->fc1_weight[h], sample->pixels, PIXELS) + weights->fc1_bias[h];
        out->hidden[h] = sum > 0 ? sum : 0;
    }
    for (size_t c = 0; c < CLASSES; c++)
        out->logits[c] = dot(weights->fc2_weight[c], out->hidden, HIDDEN) + weights->fc2_bias[c];
}

static unsigned best_class(const float logits[CLASSES])
{
    unsigned best = 0;
    for (unsigned c = 1; c < CLASSES; c++)
        if (logits[c] > logits[best]) best = c;
    return best;
}

static float cross_entropy(const float logits[CLASSES], unsigned label, float logit_gradient[CLASSES])
{
    float peak = logits[best_class(logits)], sum = 0; /* Without the peak, expf could overflow. */
    for (size_t c = 0; c < CLASSES; c++) sum += expf(logits[c] - peak);
    float log_sum = peak + logf(sum);
    for (size_t c = 0; c < CLASSES; c++) logit_gradient[c] = expf(logits[c] - log_sum);
    logit_gradient[label] -= 1;
    return log_sum - logits[label];
}

/* Adds one sample's part to *gradient. */
static void backward(const struct network *weights, const struct sample *sample, const float hidden[HIDDEN],
                     const float logit_gradient[CLASSES], struct network *gradient)
{
    float hidden_gradient[HIDDEN] = {0};
    for (size_t c = 0; c < CLASSES; c++) {
        add_scaled(gradient->fc2_weight[c], hidden, logit_gradient[c], HIDDEN);
        gradient->fc2_bias[c] += logit_gradient[c];
        add_scaled(hidden_gradient, weights->fc2_weight[c], logit_gradient[c], HIDDEN);
    }
    for (size_t h = 0; h < HIDDEN; h++) {
        if (hidden[h] == 0) continue; /* ReLU passes no gradient here. */
        add_scaled(gradient->fc1_weight[h], sample->pixels, hidden_gradient[h], PIXELS);
        gradient->fc1_bias[h] += hidden_gradient[h];
    }
}

double network_loss_and_gradient(const struct network *weights, const struct sample *batch, size_t count,
                                 struct network *gradient)
{
    memset(gradient, 0, sizeof *gradient);
    double loss = 0;
    for (size_t i = 0; i < count; i++) {
        struct activations activations;
        float logit_gradient[CLASSES];
        forward(weights, &batch[i], &activations);
        loss += cross_entropy(activations.logits, batch[i].label, logit_gradient);
        for (size_t c = 0; c < CLASSES; c++) logit_gradient[c] /= (float)count;
        backward(weights, &batch[i], activations.hidden, logit_gradient, gradient);
    }
    return loss / (double)count;
}

unsigned network_predict(const struct network *weights, const struct sample *sample)
{
    struct activations activations;
    forward(weights, sample, &activations);
    return best_class(activations.logits);
}
