/* The training loop: everything that talks to pserver. */
#pragma once

#include "flags.h"
#include "network.h"

/* Trains this trainer's share of `dataset`, from wherever the server says that it had got to. On return
 * its work is on the server's disk, and *weights is the model. Exits with a message on an error. */
void train(const struct flags *flags, const struct dataset *dataset, struct network *weights);
