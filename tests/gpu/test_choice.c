/* Which back ends --use_gpu and --gpu_id give, and what they say when there is no card to give. */
#include "cli/backends.h"
#include "tests/gpu/double/control.h"
#include "tests/gpu/support.h"

struct choice {
    ps_status status;
    struct backends backends;
    ps_error no_gpu, err;
};

static struct choice choose(struct double_settings settings, enum use_gpu use_gpu, int gpu_id)
{
    double_reset(settings);
    struct backend_options options = {.use_gpu = use_gpu, .gpu_id = gpu_id};
    struct choice choice = {.no_gpu.code = PS_INVALID};
    choice.status = backends_open(&options, test_workers, &choice.backends, &choice.no_gpu, &choice.err);
    return choice;
}

static void close_and_check(struct choice *choice)
{
    backends_close(&choice->backends);
    assert_int_equal(double_counts().misuses, 0);
    assert_int_equal(double_counts().live, 0);
}

static void assert_card_refused(struct double_settings settings, int gpu_id, const char *reason)
{
    struct choice choice = choose(settings, USE_GPU_AUTO, gpu_id);
    assert_int_equal(choice.status, PS_OK);
    assert_true(choice.backends.cpu && !choice.backends.gpu && !choice.backends.all_on_gpu);
    assert_int_equal(choice.no_gpu.code, PS_DEVICE);
    assert_contains(choice.no_gpu.text, reason);
    close_and_check(&choice);

    choice = choose(settings, USE_GPU_TRUE, gpu_id);
    assert_int_equal(choice.status, PS_DEVICE);
    assert_true(!choice.backends.cpu && !choice.backends.gpu);
    assert_contains(choice.err.text, reason);
    assert_contains(choice.err.text, "pass --use_gpu=false");
    close_and_check(&choice);
}

static void false_never_touches_cuda(void **state)
{
    (void)state;
    struct choice choice = choose(double_defaults(), USE_GPU_FALSE, 0);
    assert_int_equal(choice.status, PS_OK);
    assert_int_equal(choice.no_gpu.code, PS_OK);
    assert_true(choice.backends.cpu && !choice.backends.gpu && !choice.backends.all_on_gpu);
    close_and_check(&choice);
    assert_int_equal(double_counts().calls, 0);
}

static void true_and_auto_take_the_card_asked_for(void **state)
{
    (void)state;
    struct double_settings settings = double_defaults();
    settings.devices = 3;
    for (enum use_gpu use_gpu = USE_GPU_TRUE; use_gpu <= USE_GPU_AUTO; use_gpu++) {
        struct choice choice = choose(settings, use_gpu, 2);
        assert_int_equal(choice.status, PS_OK);
        assert_int_equal(choice.no_gpu.code, PS_OK);
        assert_true(choice.backends.cpu && choice.backends.gpu);
        assert_string_equal(choice.backends.gpu->name, "gpu 2 (CUDA test double, sm_75)");
        assert_int_equal(choice.backends.all_on_gpu, use_gpu == USE_GPU_TRUE);
        close_and_check(&choice);
    }
}

static void a_missing_card_or_driver_is_named(void **state)
{
    (void)state;
    struct double_settings settings = double_defaults();
    assert_card_refused(settings, 1, "there is no GPU 1: the driver shows 1");
    assert_card_refused(settings, -1, "there is no GPU -1");
    settings.devices = 0;
    assert_card_refused(settings, 0, "the NVIDIA driver shows no GPU");
    settings.driver = 12040;
    assert_card_refused(settings, 0, "supports CUDA 12.4 and this build needs 13");
    settings.driver = 0;
    assert_card_refused(settings, 0, "no NVIDIA driver is installed");
}

static void a_full_card_is_refused(void **state)
{
    (void)state;
    struct double_settings settings = double_defaults();
    settings.memory_mib = 1;
    assert_card_refused(settings, 0, "failed while allocating memory: out of memory");
    settings.memory_mib = 9;
    assert_card_refused(settings, 0, "has no memory for the self-test");
}

static void one_wrong_bit_or_failure_in_any_launch_refuses_the_card(void **state)
{
    (void)state;
    struct double_settings settings = double_defaults();
    settings.memory_mib = 10;
    struct choice choice = choose(settings, USE_GPU_TRUE, 0);
    uint64_t launches = double_counts().launches;
    assert_true(launches >= KERNEL_COUNT);
    close_and_check(&choice);
    for (settings.wrong_launch = 1; settings.wrong_launch <= launches; settings.wrong_launch++)
        assert_card_refused(settings, 0, "failed the self-test");
    settings.fail_launch = launches;
    assert_card_refused(settings, 0, "launch failure");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(false_never_touches_cuda),
        cmocka_unit_test(true_and_auto_take_the_card_asked_for),
        cmocka_unit_test(a_missing_card_or_driver_is_named),
        cmocka_unit_test(a_full_card_is_refused),
        cmocka_unit_test(one_wrong_bit_or_failure_in_any_launch_refuses_the_card),
    };
    return cmocka_run_group_tests_name("choosing back ends", tests, start_cpu, stop_cpu);
}
