/* The GPU back end. */
#pragma once

#include "store/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* PS_DEVICE, with the reason, if there is no such card, no driver, or no CUDA in this build. */
ps_status gpu_backend_open(int gpu_id, struct backend **out, ps_error *err);

#ifdef __cplusplus
}
#endif
