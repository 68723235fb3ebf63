/* float32 to and from its 16-bit forms, rounding to nearest even. Without branches, so that loops vectorise.
 */
#pragma once

#include <string.h>

#include "common/optim/rules.h"

RULE uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

RULE float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

RULE uint32_t choose(int condition, uint32_t if_true, uint32_t if_false)
{
    uint32_t mask = 0u - (uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

/* Drops `count` low bits. */
RULE uint32_t round_off(uint32_t bits, int count)
{
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

RULE float bfloat16_widen(uint32_t half)
{
    return float_of_bits(half << 16);
}

RULE uint32_t bfloat16_narrow(float value)
{
    uint32_t bits = bits_of_float(value);
    return (isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

enum { FLOAT16_REBIAS = (127 - 15) << 23, FLOAT16_LEAST_NORMAL = (127 - 14) << 23 };

RULE float float16_widen(uint32_t half)
{
    uint32_t magnitude = half & 0x7fff, normal = (magnitude << 13) + FLOAT16_REBIAS;
    uint32_t subnormal = bits_of_float((float)(int32_t)magnitude * 0x1p-24f);
    uint32_t bits =
        choose(magnitude < 0x400, subnormal, choose(magnitude < 0x7c00, normal, normal | 0x7f800000));
    return float_of_bits(bits | (half & 0x8000) << 16);
}

RULE uint32_t float16_narrow(float value)
{
    uint32_t bits = bits_of_float(value), magnitude = bits & 0x7fffffff;
    uint32_t normal = round_off(magnitude - FLOAT16_REBIAS, 13);
    /* Next to 0.5, floats are spaced as subnormal halves are, so the addition does the rounding. */
    uint32_t subnormal = bits_of_float(float_of_bits(magnitude) + 0.5f) - bits_of_float(0.5f);
    uint32_t half =
        choose(magnitude < FLOAT16_LEAST_NORMAL, subnormal, choose(normal < 0x7c00, normal, 0x7c00));
    return choose(magnitude > 0x7f800000, 0x7e00, half) | (bits >> 16 & 0x8000);
}
