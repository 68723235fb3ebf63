#include "tests/gpu/double/state.h"

#include <assert.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct state double_state;
_Thread_local int current_device;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t from_environment(const char *variable, uint64_t fallback)
{
    const char *text = getenv(variable);
    if (!text) return fallback;
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (end != text && !*end) return value;
    fprintf(stderr, "CUDA double: %s is '%s', expected a number\n", variable, text);
    abort();
}

struct double_settings double_defaults(void)
{
#define DOUBLE_DEFAULT(field, variable, fallback) .field = from_environment(variable, fallback),
    return (struct double_settings){DOUBLE_SETTINGS(DOUBLE_DEFAULT)};
}

void double_reset(struct double_settings settings)
{
    assert(settings.devices <= DOUBLE_MAX_DEVICES);
    double_state = (struct state){.settings = settings, .counts.live = double_state.counts.live};
    current_device = 0;
}

__attribute__((constructor)) static void start(void)
{
    double_reset(double_defaults());
}

struct double_counts double_counts(void)
{
    pthread_mutex_lock(&lock);
    struct double_counts counts = double_state.counts;
    pthread_mutex_unlock(&lock);
    return counts;
}

cudaError_t api_call_begin(enum call call)
{
    pthread_mutex_lock(&lock);
    const struct double_settings *settings = &double_state.settings;
    if (call == CALL_THAT_FREES) return cudaSuccess;
    if (++double_state.counts.calls == settings->fail_call) return cudaErrorUnknown;
    if (settings->driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    if (!settings->devices) return cudaErrorNoDevice;
    return call == CALL_ON_DEVICE ? double_state.ruin[current_device] : cudaSuccess;
}

cudaError_t api_call_end(cudaError_t result)
{
    pthread_mutex_unlock(&lock);
    return result;
}

cudaError_t misuse(cudaError_t result, const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "CUDA double: %s\n", text);
    double_state.counts.misuses++;
    return result;
}

void *allocate_or_abort(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory) abort();
    return memory;
}
