/* Element types. */
#pragma once

#include "pserver.h"

/* Takes any number, since it may come from a peer or a file. The others take only known types. */
bool dtype_is_known(uint32_t dtype);
/* Whether gradients may come, and weights go, in this type. */
bool dtype_is_trained(ps_dtype dtype);
size_t dtype_bytes(ps_dtype dtype);
const char *dtype_name(ps_dtype dtype);
const char *dtype_safetensors_name(ps_dtype dtype);
