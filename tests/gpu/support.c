#include "tests/gpu/support.h"

#include <string.h>

#include "store/cpu.h"

struct workers *test_workers;
struct backend *test_cpu;

int start_cpu(void **state)
{
    (void)state;
    return workers_start(1, &test_workers, NULL) || cpu_backend_open(test_workers, 0, &test_cpu, NULL);
}

int stop_cpu(void **state)
{
    (void)state;
    test_cpu->close(test_cpu);
    workers_stop(test_workers);
    return 0;
}

void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part)) fail_msg("\"%s\" lacks \"%s\"", text, part);
}

struct update plain_step(float *weights, const float *gradient, uint32_t count, float step)
{
    return (struct update){.coefficients = {.kernel = KERNEL_sgd, .scale = 1, .rate = step},
                           .count = count,
                           .gradient = gradient,
                           .from = {weights},
                           .to = {weights}};
}
