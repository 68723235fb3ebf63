/* The back end on the real runtime and the first real card. */
#include <stdlib.h>

#include "cuda/gpu.h"
#include "tests/gpu/subject.h"
#include "tests/gpu/support.h"

struct backend *subject_open(void)
{
    struct backend *gpu = NULL;
    ps_error err;
    if (gpu_backend_open(0, &gpu, &err) == PS_OK) return gpu;
    if (getenv("PSERVER_TEST_REQUIRE_GPU")) fail_msg("no usable GPU: %s", err.text);
    print_message("skipped for lack of a GPU: %s\n", err.text);
    skip();
    abort(); /* cmocka has jumped away. */
}

void subject_check_closed(void)
{
    /* Here that is compute-sanitizer's job. */
}
