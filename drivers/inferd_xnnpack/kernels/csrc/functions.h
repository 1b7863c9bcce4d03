// Elementary functions of vectors. Each is within a few units of the last place, and is right for infinities and NaN.
// Near a result of zero the bound is absolute instead: 1e-10 for the sine, and 3e-7 for the two GELUs.
#pragma once

#include "kernels.h"

#define INFINITE __builtin_inff()
#define EACH_LANE UNROLLED (int lane = 0; lane < LANES; lane++)

// The coefficients run from the highest power down.
#define POLYNOMIAL(x, ...) polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

INLINE floats polynomial(floats x, const float *coefficients, int count) {
    floats result = splat(coefficients[0]);
    UNROLLED (int i = 1; i < count; i++) result = result * x + coefficients[i];
    return result;
}

INLINE floats with_sign_of(floats size, floats x) { return (floats)((ints)size | ((ints)x & INT32_MIN)); }

// The logarithm of 2 is split in two parts, of which the first times any exponent is exact.
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f
#define LOWEST_EXPONENT -87.33f

// This is Taylor's series for `(exp(x) - 1) / x`. It holds within half the logarithm of 2 of zero.
INLINE floats exp_slope(floats x) { return POLYNOMIAL(x, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1); }

// This takes `x` up to 88. A result that would be subnormal is 0.
INLINE floats small_exp(floats x) {
    const floats shifted = x * 1.44269504f + MAGIC_BIAS;
    const floats exponent = shifted - MAGIC_BIAS;
    const floats rest = x - exponent * LN2_HIGH - exponent * LN2_LOW;
    const floats power = (floats)(((ints)shifted + 127) << 23);
    return (floats)((ints)((exp_slope(rest) * rest + 1) * power) & ~(x < LOWEST_EXPONENT));
}

INLINE floats vector_exp(floats x) {
    const ints is_large = x > 64;
    const floats result = small_exp(where(is_large, vector_min(x, splat(96)) - 32, x));
    return where(is_large, result * 7.89629602e13f, result);  // The factor is exp(32).
}

INLINE floats vector_expm1(floats x) { return where(vector_abs(x) < 0.34f, exp_slope(x) * x, vector_exp(x) - 1); }

INLINE floats vector_log(floats x) {
    const ints is_subnormal = x < 0x1p-126f;
    const ints bits = (ints)where(is_subnormal, x * 0x1p24f, x);
    // This leaves a fraction between the square roots of 1/2 and of 2.
    const ints whole = (bits - (ints)splat(0.70710678f)) >> 23;
    const floats fraction = (floats)(bits - (whole << 23));
    const floats exponent = to_floats(whole - (is_subnormal & 24));
    const floats ratio = (fraction - 1) / (fraction + 1);
    const floats series = ratio * POLYNOMIAL(ratio * ratio, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2);
    const floats result = exponent * LN2_HIGH + (exponent * LN2_LOW + series);
    const floats negative_or_same = where(x < 0, splat(__builtin_nanf("")), x);
    const floats special = where(x == 0, splat(-INFINITE), negative_or_same);
    return where((x > 0) & (x < INFINITE), result, special);
}

INLINE floats vector_softplus(floats x) {
    const floats small = small_exp(-vector_abs(x));
    const floats sum = 1 + small;
    // The last factor makes up for the rounding of the sum.
    return where(x > 0, x, splat(0)) + where(sum == 1, small, vector_log(sum) * (small / (sum - 1)));
}

// Returns the sine of `x` plus so many quarter turns.
INLINE floats vector_sin(floats x, int quarters) {
    if (any_of(vector_abs(x) > 4096)) {
        EACH_LANE x[lane] = quarters ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
        return x;
    }
    const ints whole = nearest(x * 0.636619772f);
    const ints quadrant = whole + quarters;
    const floats turns = to_floats(whole);
    // A quarter turn is split in three, so that the first two products are exact.
    const floats rest = x - turns * 1.5703125f - turns * 4.83751297e-4f - turns * 7.54978995e-8f;
    const floats square = rest * rest;
    const floats sine = rest * POLYNOMIAL(square, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1);
    const floats cosine = POLYNOMIAL(square, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -.5f, 1);
    return (floats)((ints)where((quadrant & 1) != 0, cosine, sine) ^ ((quadrant & 2) << 30));
}

INLINE floats vector_sigmoid(floats x) {
    const floats small = small_exp(-vector_abs(x));
    return where(x < 0, small, splat(1)) / (1 + small);
}

INLINE floats vector_tanh(floats x) {
    const floats size = vector_abs(x);
    const floats small = small_exp(-2 * size);
    const floats series = size * POLYNOMIAL(x * x, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1);
    return with_sign_of(where(size < 0.25f, series, (1 - small) / (1 + small)), x);
}

// Returns `1 - erf(size)` within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
INLINE floats erf_tail(floats size) {
    const floats t = 1 / (1 + 0.3275911f * size);
    const floats factor = POLYNOMIAL(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
    return t * factor * small_exp(-size * size);
}

INLINE floats vector_erf(floats x) {
    const floats size = vector_abs(x);
    const floats series = POLYNOMIAL(x * x, -1.f / 1320, 1.f / 216, -1.f / 42, 1.f / 10, -1.f / 3, 1);
    return with_sign_of(where(size < 0.5f, 1.12837917f * size * series, 1 - erf_tail(size)), x);
}

INLINE floats vector_gelu(floats x) {
    const floats half_tail = 0.5f * erf_tail(vector_abs(x) * 0.707106781f);
    return x * where(x < 0, half_tail, 1 - half_tail);
}

INLINE floats vector_gelu_tanh(floats x) { return x * vector_sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
