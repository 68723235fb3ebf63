#include "tests/support/model_file.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

static void check_shape(const json_t *shape, const ps_parameter *parameter)
{
    assert_true(json_is_array(shape));
    assert_int_equal(json_array_size(shape), parameter->shape ? parameter->rank : 1);
    for (size_t i = 0; i < json_array_size(shape); i++) {
        assert_true(json_is_integer(json_array_get(shape, i)));
        assert_int_equal(json_integer_value(json_array_get(shape, i)),
                         parameter->shape ? parameter->shape[i] : parameter->count);
    }
}

int64_t model_file_read(const char *folder, const ps_parameter *parameters, size_t count, float *values)
{
    size_t file_bytes;
    const char *file = read_file(text_of("%s/model.safetensors", folder), &file_bytes);
    uint64_t header_bytes;
    assert_true(file_bytes > sizeof header_bytes);
    memcpy(&header_bytes, file, sizeof header_bytes);
    assert_true(header_bytes % 8 == 0 && header_bytes <= file_bytes - 8 && file[8] == '{');
    json_t *header = json_loadb(file + 8, header_bytes, JSON_REJECT_DUPLICATES, NULL);
    assert_int_equal(json_object_size(header), count + 1);

    size_t at = 0, data_bytes = file_bytes - 8 - header_bytes;
    for (size_t i = 0; i < count; i++) {
        const char *dtype;
        json_t *shape;
        json_int_t begin, end;
        if (json_unpack(json_object_get(header, parameters[i].name), "{s:s, s:o, s:[II!]!}", "dtype", &dtype,
                        "shape", &shape, "data_offsets", &begin, &end))
            fail_msg("the file has no proper entry for '%s'", parameters[i].name);
        assert_string_equal(dtype, "F32");
        check_shape(shape, &parameters[i]);
        assert_int_equal(begin, at);
        at += parameters[i].count * sizeof(float);
        assert_int_equal(end, at);
    }
    assert_int_equal(at, data_bytes);
    memcpy(values, file + 8 + header_bytes, data_bytes);

    const char *format, *step_text;
    assert_int_equal(
        json_unpack(header, "{s:{s:s, s:s}}", "__metadata__", "format", &format, "step", &step_text), 0);
    assert_string_equal(format, "pt");
    int64_t step = strtoll(step_text, NULL, 10);
    json_decref(header);
    return step;
}

int64_t model_file_step(const char *folder, const struct tally *tally)
{
    int64_t step = model_file_read(folder, tally->parameters, tally->count, tally->values);
    assert_int_equal(tally_step(tally), step);
    return step;
}

const char *model_folder_listing(const char *folder)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort);
    assert_true(count >= 0);
    const char *listing = "";
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            listing = text_of("%s%s%s", listing, *listing ? " " : "", name);
        free(entries[i]);
    }
    free(entries);
    return listing;
}
