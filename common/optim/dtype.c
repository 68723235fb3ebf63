#include "common/optim/dtype.h"

#include "common/base.h"

static const struct {
    const char *name, *safetensors_name;
    size_t bytes;
} dtypes[] = {
    [PS_FLOAT32] = {"float32", "F32", 4}, [PS_FLOAT64] = {"float64", "F64", 8},
    [PS_FLOAT16] = {"float16", "F16", 2}, [PS_BFLOAT16] = {"bfloat16", "BF16", 2},
    [PS_INT8] = {"int8", "I8", 1},        [PS_UINT8] = {"uint8", "U8", 1},
    [PS_INT16] = {"int16", "I16", 2},     [PS_UINT16] = {"uint16", "U16", 2},
    [PS_INT32] = {"int32", "I32", 4},     [PS_UINT32] = {"uint32", "U32", 4},
    [PS_INT64] = {"int64", "I64", 8},     [PS_UINT64] = {"uint64", "U64", 8},
    [PS_BOOL] = {"bool", "BOOL", 1},
};

bool dtype_is_known(uint32_t dtype)
{
    return dtype < COUNT_OF(dtypes);
}

bool dtype_is_trained(ps_dtype dtype)
{
    return dtype == PS_FLOAT32 || dtype == PS_FLOAT16 || dtype == PS_BFLOAT16;
}

size_t dtype_bytes(ps_dtype dtype)
{
    return dtypes[dtype].bytes;
}

const char *dtype_name(ps_dtype dtype)
{
    return dtypes[dtype].name;
}

const char *dtype_safetensors_name(ps_dtype dtype)
{
    return dtypes[dtype].safetensors_name;
}
