/* Writing model.safetensors, as a stream, so that no copy of the model is needed. */
#pragma once

#include "common/array.h"
#include "common/files.h"
#include "common/model/spec.h"

#define SAFETENSORS_FILE "model.safetensors"

struct safetensors_writer {
    struct atomic_file file;
    const char *folder_name; /* for messages */
    json_t *header;
    ARRAY(char) pending; /* small tensors, which are written together */
    uint64_t data_bytes, total_bytes;
};

/* The order is: begin, describe each tensor, write all of their bytes in that order, publish. Close
 * follows in any case, and removes what was not published. */
ps_status safetensors_begin(struct safetensors_writer *writer, int folder, const char *folder_name,
                            uint64_t step, ps_error *err);
ps_status safetensors_describe(struct safetensors_writer *writer, const struct spec *spec, ps_error *err);
ps_status safetensors_write(struct safetensors_writer *writer, const void *data, size_t bytes, ps_error *err);
ps_status safetensors_publish(struct safetensors_writer *writer, ps_error *err);
void safetensors_close(struct safetensors_writer *writer);
