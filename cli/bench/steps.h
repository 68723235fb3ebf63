/* Timing steps: the gradient goes to the server, the rule runs, the weights come back. */
#pragma once

#include "cli/bench/ceilings.h"
#include "cli/bench/report.h"
#include "cli/bench/trainer.h"

struct bench_settings {
    const char *server; /* NULL to start our own */
    const char *folder; /* a fresh one, for stores */
    uint64_t trainers, rounds;
    double seconds; /* of each round */
};

struct workload {
    const char *name;
    struct model_plan model;
    struct trainer_plan trainer;
};

ps_status steps_measure(const struct workload *workload, const struct bench_settings *settings,
                        struct report *report, ps_error *err);
