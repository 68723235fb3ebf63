/* The command line. */
#pragma once

struct flags {
    const char *pservers, *dataset_dir;
    const char *predict_file; /* NULL for none */
    unsigned trainer_id, num_gradient_servers, num_passes, log_period;
};

/* Exits after --help, and with a message on a mistake. */
struct flags flags_parse(int argc, char **argv);
