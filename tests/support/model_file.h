/* A strict reader of safetensors files, which shares no code with the writer. */
#pragma once

#include "tests/support/tally.h"

/* Checks the format, and that FOLDER/model.safetensors holds these parameters' names and shapes and nothing
 * else. Copies their values to `values`, one after another, and returns the step in its metadata. */
int64_t model_file_read(const char *folder, const ps_parameter *parameters, size_t count, float *values);
/* Also checks that every value is from that step. */
int64_t model_file_step(const char *folder, const struct tally *tally);
/* The names in a folder, in order, with spaces between. */
const char *model_folder_listing(const char *folder);
