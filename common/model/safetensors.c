#include "common/model/safetensors.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"
#include "common/optim/dtype.h"

enum { SMALL_WRITE_BYTES = 32 << 10, PENDING_BYTES = 256 << 10 };
enum { MAX_HEADER_BYTES = 100000000 }; /* Readers refuse more. */

static ps_status file_status(const struct safetensors_writer *writer, int failure, ps_error *err)
{
    if (!failure) return PS_OK;
    return ps_fail(err, PS_IO, "cannot write " SAFETENSORS_FILE " in %.300s: %s", writer->folder_name,
                   strerror(failure));
}

ps_status safetensors_begin(struct safetensors_writer *writer, int folder, const char *folder_name,
                            uint64_t step, ps_error *err)
{
    *writer = (struct safetensors_writer){.folder_name = folder_name};
    int failure = atomic_file_begin(&writer->file, folder, SAFETENSORS_FILE, 0666);
    if (failure) return file_status(writer, failure, err);
    char step_text[24];
    snprintf(step_text, sizeof step_text, "%" PRIu64, step);
    writer->header = json_pack("{s:{s:s, s:s}}", "__metadata__", "format", "pt", "step", step_text);
    return writer->header ? PS_OK : ps_fail_memory(err, "a safetensors header");
}

ps_status safetensors_describe(struct safetensors_writer *writer, const struct spec *spec, ps_error *err)
{
    json_int_t begin = (json_int_t)writer->data_bytes;
    writer->data_bytes += spec_bytes(spec);
    json_t *entry = json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtype_safetensors_name(spec->dtype), "shape",
                              spec_shape_json(spec), "data_offsets", begin, (json_int_t)writer->data_bytes);
    if (json_object_set_new(writer->header, spec->name, entry) == 0) return PS_OK;
    return ps_fail_memory(err, "a safetensors header");
}

static ps_status write_header(struct safetensors_writer *writer, ps_error *err)
{
    if (!writer->header) return PS_OK;
    char *text = json_dumps(writer->header, JSON_COMPACT);
    json_decref(writer->header);
    writer->header = NULL;
    if (!text) return ps_fail_memory(err, "a safetensors header");
    uint64_t length = strlen(text), padded = round_up(length, 8);
    writer->total_bytes = sizeof padded + padded + writer->data_bytes;
    int failure = atomic_file_write(&writer->file, &padded, sizeof padded);
    if (!failure) failure = atomic_file_write(&writer->file, text, length);
    if (!failure) failure = atomic_file_write(&writer->file, "        ", padded - length);
    free(text);
    if (padded > MAX_HEADER_BYTES)
        return ps_fail(err, PS_TOO_LARGE,
                       "the names and shapes take %" PRIu64 " bytes; safetensors allows %d", padded,
                       MAX_HEADER_BYTES);
    return file_status(writer, failure, err);
}

static ps_status write_pending(struct safetensors_writer *writer, ps_error *err)
{
    ps_status status = write_header(writer, err);
    size_t bytes = writer->pending.count;
    writer->pending.count = 0;
    return status || !bytes
               ? status
               : file_status(writer, atomic_file_write(&writer->file, writer->pending.items, bytes), err);
}

ps_status safetensors_write(struct safetensors_writer *writer, const void *data, size_t bytes, ps_error *err)
{
    bool is_small = bytes < SMALL_WRITE_BYTES;
    ps_status status = is_small && writer->pending.count < PENDING_BYTES ? PS_OK : write_pending(writer, err);
    if (status || !bytes) return status;
    if (!is_small) return file_status(writer, atomic_file_write(&writer->file, data, bytes), err);
    if (!array_reserve(&writer->pending, bytes)) return ps_fail_memory(err, "a save");
    memcpy(writer->pending.items + writer->pending.count, data, bytes);
    writer->pending.count += bytes;
    return PS_OK;
}

ps_status safetensors_publish(struct safetensors_writer *writer, ps_error *err)
{
    ps_status status = write_pending(writer, err);
    if (status) return status;
    assert(writer->file.written == writer->total_bytes);
    return file_status(writer, atomic_file_publish(&writer->file), err);
}

void safetensors_close(struct safetensors_writer *writer)
{
    json_decref(writer->header);
    writer->header = NULL;
    array_free(&writer->pending);
    atomic_file_close(&writer->file);
}
