/* The GPU back end of a build without nvcc. */
#include "cuda/gpu.h"

ps_status gpu_backend_open(int gpu_id, struct backend **out, ps_error *err)
{
    (void)gpu_id, (void)out;
    return ps_fail(err, PS_DEVICE, "this build has no CUDA; for that, run make again with nvcc on the PATH");
}
