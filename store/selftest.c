#include "store/selftest.h"

#include <stdlib.h>
#include <string.h>

#include "common/base.h"

#define KERNEL_ROW(name, slots) {#name, 1 + (slots)},
static const struct {
    const char *name;
    unsigned planes;
} kernels[] = {KERNELS(KERNEL_ROW)};

/* Around the widths of vectors, warps and tiles. An untouched element lies before and after each run. */
static const uint32_t run_lengths[] = {1, 2, 7, 33, 255, 256, 1021, 4097, 8195};

enum { CANDIDATE, REFERENCE, SIDES };
enum { SPAN = 14000, STEPS = 4, BLOCKS = 2 * MAX_PLANES };

struct trial {
    struct backend *backends[SIDES];
    char *blocks[SIDES][BLOCKS]; /* Two sets of planes, for updates that are not in place. */
    uint64_t random;
    float values[BLOCK_BYTES / sizeof(float)];
    uint32_t seen[SIDES][BLOCK_BYTES / sizeof(uint32_t)];
};

/* From 1/16 to 15/16, with every bit of the mantissa in use. */
static float random_fraction(struct trial *trial)
{
    trial->random = trial->random * 6364136223846793005u + 1442695040888963407u;
    return (float)(0.0625 + 0.875 * 0x1p-32 * (double)(trial->random >> 32));
}

/* An element has the same scale in every plane and gradient, so that denormals are not rounded away. */
static void randomize_values(struct trial *trial, size_t count, bool with_signs)
{
    static const double scales[] = {1, 1e-3,  1, 1e6, 1, 1e-20 /* its square is denormal */,
                                    1, 1e-39, 1, 0,   1};
    for (size_t i = 0; i < count; i++) {
        double sign = with_signs && random_fraction(trial) < 0.5f ? -1 : 1;
        trial->values[i] = (float)(sign * scales[i % COUNT_OF(scales)] * random_fraction(trial));
    }
}

/* No real optimizer's: here no factor is 0 or 1, so each one counts, whatever the kernel. */
static struct coefficients random_coefficients(struct trial *trial, uint32_t kernel)
{
    struct coefficients coefficients;
    float factors[sizeof coefficients / sizeof(float)];
    for (size_t i = 0; i < COUNT_OF(factors); i++) factors[i] = random_fraction(trial);
    memcpy(&coefficients, factors, sizeof coefficients);
    coefficients.kernel = kernel;
    return coefficients;
}

static ps_status write_both(struct trial *trial, unsigned block, size_t at, const void *host, size_t bytes,
                            ps_error *err)
{
    ps_status status = PS_OK;
    for (unsigned side = 0; side < SIDES && status == PS_OK; side++) {
        struct backend *backend = trial->backends[side];
        status = backend->write(backend, trial->blocks[side][block] + at, host, bytes, err);
    }
    return status;
}

static ps_status compare(struct trial *trial, unsigned block, size_t count, const char *what, ps_error *err)
{
    for (unsigned side = 0; side < SIDES; side++) {
        struct backend *backend = trial->backends[side];
        ps_status status =
            backend->read(backend, trial->seen[side], trial->blocks[side][block], count * sizeof(float), err);
        if (status != PS_OK) return status;
    }
    for (size_t i = 0; i < count; i++)
        if (trial->seen[CANDIDATE][i] != trial->seen[REFERENCE][i])
            return ps_fail(err, PS_DEVICE,
                           "%s failed the self-test: %s gave the bits 0x%08x at element %zu, expected 0x%08x",
                           trial->backends[CANDIDATE]->name, what, trial->seen[CANDIDATE][i], i,
                           trial->seen[REFERENCE][i]);
    return PS_OK;
}

static ps_status try_transfers(struct trial *trial, ps_error *err)
{
    ps_status status = PS_OK;
    for (unsigned block = 0; block < 2 && status == PS_OK; block++) {
        randomize_values(trial, COUNT_OF(trial->values), true);
        status = write_both(trial, block, 0, trial->values, BLOCK_BYTES, err);
    }
    if (status == PS_OK) status = write_both(trial, 0, 1001, NULL, 4099, err);
    if (status == PS_OK) status = write_both(trial, 0, 7, trial->values, 333, err);
    if (status == PS_OK) status = compare(trial, 0, COUNT_OF(trial->values), "a write", err);
    for (unsigned side = 0; side < SIDES && status == PS_OK; side++) {
        struct backend *backend = trial->backends[side];
        status = backend->copy(backend, trial->blocks[side][1] + 5, trial->blocks[side][0] + 2, 70001, err);
    }
    return status == PS_OK ? compare(trial, 1, COUNT_OF(trial->values), "a copy", err) : status;
}

/* `from` and `to` are the first blocks of two sets of planes, or of the same set. */
static ps_status step_both(struct trial *trial, uint32_t kernel, unsigned from, unsigned to, ps_error *err)
{
    struct update updates[SIDES][COUNT_OF(run_lengths)];
    randomize_values(trial, SPAN, true);
    size_t at = 1;
    for (size_t run = 0; run < COUNT_OF(run_lengths); at += run_lengths[run++] + 1) {
        struct update update = {.coefficients = random_coefficients(trial, kernel),
                                .count = run_lengths[run],
                                .gradient = trial->values + at};
        for (unsigned side = 0; side < SIDES; side++) {
            for (unsigned plane = 0; plane < kernels[kernel].planes; plane++) {
                update.from[plane] = (float *)trial->blocks[side][from + plane] + at;
                update.to[plane] = (float *)trial->blocks[side][to + plane] + at;
            }
            updates[side][run] = update;
        }
    }
    ps_status status = PS_OK;
    for (unsigned side = 0; side < SIDES && status == PS_OK; side++)
        status =
            trial->backends[side]->update(trial->backends[side], updates[side], COUNT_OF(run_lengths), err);
    return status;
}

static ps_status try_kernel(struct trial *trial, uint32_t kernel, ps_error *err)
{
    ps_status status = PS_OK;
    for (unsigned block = 0; block < BLOCKS && status == PS_OK; block++) {
        /* Rules take square roots of their state, and the bits of a NaN differ between devices. */
        randomize_values(trial, SPAN, block % MAX_PLANES == 0);
        status = write_both(trial, block, 0, trial->values, SPAN * sizeof(float), err);
    }
    unsigned from = 0;
    for (unsigned step = 0; step < STEPS && status == PS_OK; step++) {
        unsigned to = step % 2 ? MAX_PLANES - from : from;
        status = step_both(trial, kernel, from, to, err);
        for (unsigned block = 0; block < BLOCKS && status == PS_OK; block++)
            status = compare(trial, block, SPAN, kernels[kernel].name, err);
        from = to;
    }
    return status;
}

static ps_status allocate_blocks(struct trial *trial, ps_error *err)
{
    for (unsigned side = 0; side < SIDES; side++) {
        struct backend *backend = trial->backends[side];
        for (unsigned block = 0; block < BLOCKS; block++) {
            trial->blocks[side][block] = backend->allocate(backend);
            if (!trial->blocks[side][block])
                return ps_fail(err, PS_DEVICE, "%s has no memory for the self-test", backend->name);
        }
    }
    return PS_OK;
}

ps_status backend_selftest(struct backend *candidate, struct backend *reference, ps_error *err)
{
    struct trial *trial = calloc(1, sizeof *trial);
    if (!trial) return ps_fail_memory(err, "the self-test");
    trial->backends[CANDIDATE] = candidate;
    trial->backends[REFERENCE] = reference;
    ps_status status = allocate_blocks(trial, err);
    if (status == PS_OK) status = try_transfers(trial, err);
    for (uint32_t kernel = 0; kernel < KERNEL_COUNT && status == PS_OK; kernel++)
        status = try_kernel(trial, kernel, err);
    for (unsigned side = 0; side < SIDES; side++)
        for (unsigned block = 0; block < BLOCKS && trial->blocks[side][block]; block++)
            trial->backends[side]->release(trial->backends[side], trial->blocks[side][block]);
    free(trial);
    return status;
}
