/* Timing what touches the disk, on a server of the benchmark's own, for a model of `bytes` with its state. */
#pragma once

#include "cli/bench/steps.h"

/* With Adam: a checkpoint of an idle server, one under full load, and a restart. */
ps_status storage_measure_checkpoints(uint64_t bytes, const struct bench_settings *settings,
                                      struct report *report, ps_error *err);
/* POST /save_model, and ps_save_model. */
ps_status storage_measure_saves(uint64_t bytes, const struct bench_settings *settings, struct report *report,
                                ps_error *err);
