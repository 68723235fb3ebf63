#include "cli/backends.h"

#include "cuda/gpu.h"
#include "store/cpu.h"
#include "store/selftest.h"

static ps_status open_tested_gpu(int gpu_id, struct backends *backends, ps_error *err)
{
    struct backend *gpu = NULL;
    ps_status status = gpu_backend_open(gpu_id, &gpu, err);
    if (status != PS_OK) return status;
    status = backend_selftest(gpu, backends->cpu, err);
    if (status == PS_OK)
        backends->gpu = gpu;
    else
        gpu->close(gpu);
    return status;
}

ps_status backends_open(const struct backend_options *options, struct workers *workers, struct backends *out,
                        ps_error *no_gpu, ps_error *err)
{
    *out = (struct backends){.all_on_gpu = options->use_gpu == USE_GPU_TRUE};
    *no_gpu = (ps_error){.code = PS_OK};
    ps_status status = cpu_backend_open(workers, options->parallel_elements, &out->cpu, err);
    if (status != PS_OK || options->use_gpu == USE_GPU_FALSE) return status;

    ps_error reason;
    if (open_tested_gpu(options->gpu_id, out, &reason) == PS_OK) return PS_OK;
    if (options->use_gpu == USE_GPU_AUTO) {
        *no_gpu = reason;
        return PS_OK;
    }
    backends_close(out);
    return ps_fail(err, PS_DEVICE,
                   "--use_gpu=true needs a usable GPU, but %s. To run on the CPU, pass --use_gpu=false",
                   reason.text);
}

void backends_close(struct backends *backends)
{
    if (backends->gpu) backends->gpu->close(backends->gpu);
    if (backends->cpu) backends->cpu->close(backends->cpu);
    *backends = (struct backends){0};
}
