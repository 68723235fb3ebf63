/* Arithmetic and clocks that every part uses. */
#pragma once

#include <stdint.h>
#include <sys/param.h> /* MIN, MAX */
#include <time.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define NS_PER_US ((int64_t)1000)
#define NS_PER_MS ((int64_t)1000000)
#define NS_PER_S ((int64_t)1000000000)

static inline uint64_t divide_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return divide_up(value, unit) * unit;
}

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * NS_PER_S + time.tv_nsec;
}

static inline int64_t now_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

static inline int64_t unix_ms(void)
{
    return clock_ns(CLOCK_REALTIME) / NS_PER_MS;
}

static inline double to_seconds(int64_t ns)
{
    return (double)ns / (double)NS_PER_S;
}

static inline struct timespec to_timespec(int64_t ns)
{
    struct timespec time = {ns / NS_PER_S, ns % NS_PER_S};
    return time;
}
