// The activations that a layer applies to its own sums, which are finite. They are cheaper than those of `functions.h`.
// In float32 each is within 3e-7 of the true value, or of that share of its argument if that is more.
#pragma once

#include "reals.h"

// The coefficients run from the highest power down.
#define SERIES(x, ...) series(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

INLINE reals series(reals x, const float *coefficients, int count) {
    reals result = all(coefficients[0]);
    UNROLLED (int i = 1; i < count; i++) result = result * x + all(coefficients[i]);
    return result;
}

#if defined(__AVX512DQ__)
enum { LOWEST_POWER = -1000 };
#else
enum { LOWEST_POWER = -EXPONENT_BIAS };
#endif

// This takes `x` from `LOWEST_POWER` on, where it gives 0, up to one past the exponent's bias, where it gives infinity.
// The series here and below are minimax fits.
INLINE reals power_of_two(reals x) {
#if defined(__AVX512DQ__)
    const reals fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(
        SERIES(fraction, 0.00186714172f, 0.00901700565f, 0.0557999308f, 0.240164445f, 0.693151312f, 1), x);
#else
    // The sum has the nearest whole number in its lowest bits, with the exponent's bias.
    const reals shift = all((3 << (FRACTION_BITS - 1)) + EXPONENT_BIAS);
    const reals shifted = x + shift;
    const reals rest = x - (shifted - shift);
    const reals whole_power = (reals)((reals_bits)shifted << FRACTION_BITS);
    if (IS_HALF) return whole_power * SERIES(rest, 0.0550088462f, 0.242211174f, 0.69328296f, 1);
    return whole_power * SERIES(rest, 0.00132647369f, 0.00967151657f, 0.0555073376f, 0.24022242f, 0.693146978f, 1);
#endif
}

// This takes any `x` up to 0, and gives 0 for minus infinity.
INLINE reals vanishing_power_of_two(reals x) { return power_of_two(larger(all(LOWEST_POWER), x)); }

// Returns `value / (1 + 2^exponent)`.
INLINE reals gated(reals value, reals exponent) {
#if defined(__AVX512DQ__)
    // A division takes longer than all the rest. The bound keeps the estimate of the inverse finite.
    const reals divisor = 1 + power_of_two(smaller(all(126), exponent));
    const reals inverse = _mm512_rcp14_ps(divisor);
    const reals estimate = value * inverse;
    return estimate + estimate * (1 - divisor * inverse);
#else
    return value / (all(1) + power_of_two(within(exponent, all(LOWEST_POWER), all(EXPONENT_BIAS + 1))));
#endif
}

#define LOG2_E 1.44269504f

INLINE reals gelu(reals x) {
    // The series is the binary logarithm of the normal distribution's tail, which is too thin to count past the bound.
    const reals size = smaller(all(IS_HALF ? 4 : 8), magnitude(x));
    const reals tail = IS_HALF ? SERIES(size, -0.027793757f, -0.48773862f, -1.1412916f, -1)
                               : SERIES(size, 2.79811347e-5f, -7.22886878e-4f, 0.00792235883f, -0.0531561368f,
                                        -0.458971019f, -1.1511338f, -1);
    return larger(all(0), x) - size * power_of_two(tail);
}

// `low` and `high` are the bounds of a clamp, and `slopes` are those of a leaky ReLU.
INLINE reals activated(reals x, activation function, reals low, reals high, reals slopes) {
    switch (function) {
    case ACTIVATION_CLAMP: return within(x, low, high);
    case ACTIVATION_PRELU: return larger(all(0), x) + slopes * smaller(all(0), x);
    case ACTIVATION_SIGMOID: return gated(all(1), x * all(-LOG2_E));
    case ACTIVATION_SILU: return gated(x, x * all(-LOG2_E));
    case ACTIVATION_HARD_SWISH: return x * within(x * all(1.f / 6) + all(0.5f), all(0), all(1));
    case ACTIVATION_GELU: return gelu(x);
    case ACTIVATION_GELU_TANH: return gated(x, x * SERIES(x * x, -0.0713548163f * LOG2_E, -1.59576912f * LOG2_E));
    default: return x;
    }
}
