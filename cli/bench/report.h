/* The benchmark's results, as a table while it runs or as JSON when it ends. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>

enum { MAX_ROUNDS = 99 };

/* One measurement in each round, beside the ceiling's in the same round. */
struct result {
    const char *name;
    const char *unit; /* "s" for times */
    size_t rounds;
    double values[MAX_ROUNDS], ceilings[MAX_ROUNDS]; /* a ceiling of 0 is none */

    /* For steps; otherwise zero. */
    double p99s[MAX_ROUNDS], steps_per_second[MAX_ROUNDS];
    size_t trainers, step_bytes;
    const char *transport;
};

struct report {
    json_t *rows; /* NULL for a table */
    bool has_heading;
};

void report_add(struct report *report, struct result *result);
void report_finish(struct report *report);
/* Sorts the values. */
double quantile(double *values, size_t count, double share);
