/* The double catches each mistake that it claims to. The lines that it prints here are expected. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/gpu/double/control.h"
#include "tests/gpu/double/cuda_runtime.h"
#include "tests/gpu/support.h"

#define OK(call) assert_int_equal(call, cudaSuccess)

enum { FLOATS = 1024, BYTES = FLOATS * sizeof(float) };

static cudaStream_t stream;
static cudaEvent_t event;
static float *device, *pinned, pageable[FLOATS];
static struct update *device_table, *pinned_table;

static void start_afresh(void)
{
    struct double_settings settings = double_defaults();
    settings.devices = 2;
    settings.memory_mib = 1;
    double_reset(settings);
}

static int set_up(void **state)
{
    (void)state;
    start_afresh();
    return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) ||
           cudaEventCreateWithFlags(&event, cudaEventDisableTiming) || cudaMalloc((void **)&device, BYTES) ||
           cudaMallocHost((void **)&pinned, BYTES) ||
           cudaMalloc((void **)&device_table, sizeof *device_table) ||
           cudaMallocHost((void **)&pinned_table, sizeof *pinned_table);
}

static int tear_down(void **state)
{
    (void)state;
    return double_counts().live < 5 || cudaStreamDestroy(stream) || cudaEventDestroy(event) ||
           cudaFree(device) || cudaFreeHost(pinned) || cudaFree(device_table) || cudaFreeHost(pinned_table) ||
           double_counts().live;
}

static cudaError_t upload(float *to, const float *from, size_t bytes)
{
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream);
}

static void the_host_faults_on_device_memory(void **state)
{
    (void)state;
    pid_t child = fork();
    assert_true(child >= 0);
    if (!child) {
        signal(SIGSEGV, SIG_DFL); /* Not cmocka's handler, or a sanitizer's. */
        prctl(PR_SET_DUMPABLE, 0);
        _exit(*(volatile char *)device);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void work_runs_only_as_far_as_it_is_waited_for(void **state)
{
    (void)state;
    pinned[0] = 1;
    pinned[1] = pinned[2] = 0;
    OK(upload(device, pinned, sizeof(float)));
    pinned[0] = 2; /* Reused too early, so this is what arrives. */
    OK(cudaMemcpyAsync(pinned + 1, device, sizeof(float), cudaMemcpyDeviceToHost, stream));
    OK(cudaEventRecord(event, stream));
    OK(cudaMemcpyAsync(pinned + 2, device + 1, sizeof(float), cudaMemcpyDeviceToHost, stream));
    assert_true(pinned[1] == 0);
    OK(cudaEventSynchronize(event));
    assert_true(pinned[1] == 2 && pinned[2] == 0);
    OK(cudaStreamSynchronize(stream));
    assert_true(isnan(pinned[2])); /* It was never written. */
}

static void transfers_check_both_ends(void **state)
{
    (void)state;
    const cudaError_t results[] = {
        upload(pinned, pinned + 1, sizeof(float)),
        upload(device, device + 1, sizeof(float)),
        upload(device, pageable, BYTES),
        upload(device + 1, pinned, BYTES),
        upload(device, pinned + 1, BYTES),
        cudaMemcpyAsync(pageable, device, BYTES, cudaMemcpyDeviceToHost, stream),
        cudaMemcpyAsync(device, device + 1, 2 * sizeof(float), cudaMemcpyDeviceToDevice, stream),
        cudaMemsetAsync(pinned, 0, BYTES, stream),
        cudaMemsetAsync(device, 0, BYTES + 1, stream),
        cudaFree(pinned),
        cudaFreeHost(device),
    };
    for (size_t i = 0; i < COUNT_OF(results); i++) assert_int_equal(results[i], cudaErrorInvalidValue);
    assert_int_equal(double_counts().misuses, COUNT_OF(results));
}

static void queued_work_cannot_use_freed_memory(void **state)
{
    (void)state;
    OK(upload(device, pinned, BYTES));
    OK(cudaFreeHost(pinned));
    pinned = NULL;
    assert_int_equal(cudaStreamSynchronize(stream), cudaErrorIllegalAddress);
}

static unsigned threads_run;

static void count_threads(const struct update *table)
{
    (void)table;
    threads_run++;
}

static cudaError_t launch(const struct update *table, struct update update, dim3 grid)
{
    start_afresh();
    threads_run = 0;
    *pinned_table = update;
    OK(cudaMemcpyAsync(device_table, pinned_table, sizeof update, cudaMemcpyHostToDevice, stream));
    void *arguments[] = {&table};
    cudaError_t result =
        cudaLaunchKernel((const void *)count_threads, grid, (dim3){32, 1, 1}, arguments, 0, stream);
    return result ? result : cudaStreamSynchronize(stream);
}

static void kernels_reach_only_device_memory(void **state)
{
    (void)state;
    const struct update good = plain_step(device, device, FLOATS, 1);
    const dim3 grid = {1, 3, 1};
    OK(launch(device_table, good, grid));
    assert_int_equal(threads_run, 3 * 32);

    struct update bad[] = {good, good, good, good, good, good};
    bad[0].gradient = pageable;
    bad[1].from[0] = pinned;
    bad[2].to[0] = device + 1;
    bad[3].coefficients.kernel = KERNEL_momentum; /* It has no plane for that. */
    bad[4].coefficients.kernel = KERNEL_COUNT;
    bad[5] = plain_step((float *)((char *)device + 2), device, 1, 1);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_int_equal(launch(device_table, bad[i], grid), cudaErrorIllegalAddress);
    assert_int_equal(launch(pinned_table, good, grid), cudaErrorIllegalAddress);
    assert_int_equal(launch(device_table, good, (dim3){2, 1, 1}), cudaErrorIllegalAddress);
    assert_int_equal(upload(device, pinned, BYTES), cudaErrorIllegalAddress); /* The device stays ruined. */
    assert_int_equal(launch(device_table, good, (dim3){1, 0, 1}), cudaErrorInvalidConfiguration);
    assert_int_equal(launch(device_table, good, (dim3){1, 65536, 1}), cudaErrorInvalidConfiguration);
}

static void *upload_from_new_thread(void *result)
{
    *(cudaError_t *)result = upload(device, pinned, BYTES);
    return NULL;
}

static void each_thread_has_its_own_device(void **state)
{
    (void)state;
    OK(cudaSetDevice(1));
    assert_int_equal(upload(device, pinned, BYTES), cudaErrorInvalidResourceHandle);
    assert_int_equal(cudaEventSynchronize(event), cudaErrorInvalidResourceHandle);
    pthread_t thread;
    cudaError_t result = cudaErrorUnknown;
    assert_int_equal(pthread_create(&thread, NULL, upload_from_new_thread, &result), 0);
    pthread_join(thread, NULL);
    OK(result);

    void *second;
    OK(cudaMalloc(&second, MIB));
    OK(cudaSetDevice(0));
    assert_int_equal(upload(second, pinned, BYTES), cudaErrorInvalidValue);
    OK(cudaSetDevice(1));
    OK(cudaFree(second));
    OK(cudaSetDevice(0));
}

static void settings_come_from_the_environment(void **state)
{
    (void)state;
#define CHECK_VARIABLE(field, variable, fallback) \
    setenv(variable, "7", 1);                     \
    assert_int_equal(double_defaults().field, 7); \
    unsetenv(variable);                           \
    assert_int_equal(double_defaults().field, fallback);
    DOUBLE_SETTINGS(CHECK_VARIABLE)
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_host_faults_on_device_memory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(work_runs_only_as_far_as_it_is_waited_for, set_up, tear_down),
        cmocka_unit_test_setup_teardown(transfers_check_both_ends, set_up, tear_down),
        cmocka_unit_test_setup_teardown(queued_work_cannot_use_freed_memory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(kernels_reach_only_device_memory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(each_thread_has_its_own_device, set_up, tear_down),
        cmocka_unit_test(settings_come_from_the_environment),
    };
    return cmocka_run_group_tests_name("the CUDA double", tests, NULL, NULL);
}
