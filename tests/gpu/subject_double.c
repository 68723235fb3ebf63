/* The back end on the double's second card, which a thread uses only if the back end tells it to. */
#include "cuda/gpu.h"
#include "tests/gpu/double/control.h"
#include "tests/gpu/subject.h"
#include "tests/gpu/support.h"

struct backend *subject_open(void)
{
    struct double_settings settings = double_defaults();
    settings.devices = 2;
    double_reset(settings);
    struct backend *gpu = NULL;
    ps_error err;
    if (gpu_backend_open(1, &gpu, &err) != PS_OK) fail_msg("%s", err.text);
    return gpu;
}

void subject_check_closed(void)
{
    assert_int_equal(double_counts().misuses, 0);
    assert_int_equal(double_counts().live, 0);
}
