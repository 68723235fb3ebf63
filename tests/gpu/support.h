/* What the GPU tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/base.h"
#include "store/backend.h"
#include "store/workers.h"

#define BLOCK_FLOATS (BLOCK_BYTES / sizeof(float))

/* A group's set-up and tear-down: between them, these two exist. */
int start_cpu(void **state);
int stop_cpu(void **state);
extern struct workers *test_workers;
extern struct backend *test_cpu;

void assert_contains(const char *text, const char *part);
/* Takes `step` from each weight for each unit of gradient, in place. */
struct update plain_step(float *weights, const float *gradient, uint32_t count, float step);
