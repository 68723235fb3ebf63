/* Timing the CPU back end's Adam by itself, with no transport. */
#pragma once

#include "cli/bench/steps.h"

/* On one thread and on two. */
ps_status kernel_measure(uint64_t bytes, const struct bench_settings *settings, struct report *report,
                         ps_error *err);
