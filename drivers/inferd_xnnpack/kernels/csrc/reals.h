// The numbers that layers compute in: floats, or halves in the build that defines `IN_HALF`. A vector has one size.
#pragma once

#include "kernels.h"

#if defined(IN_HALF)
typedef float16_t real;
typedef int16_t real_bits;
enum { IS_HALF = true, FRACTION_BITS = 10, EXPONENT_BIAS = 15 };
#else
typedef float real;
typedef int32_t real_bits;
enum { IS_HALF = false, FRACTION_BITS = 23, EXPONENT_BIAS = 127 };
#endif

typedef real reals __attribute__((vector_size(sizeof(floats)), aligned(sizeof(real)), may_alias));
typedef real_bits reals_bits __attribute__((vector_size(sizeof(floats))));
enum { REALS = sizeof(reals) / sizeof(real) };

INLINE reals load_reals(const real *from) { return *(const reals *)from; }
INLINE void store_reals(real *to, reals x) { *(reals *)to = x; }

// Callers pass `is_bytes` as a constant, to get a loop for each kind.
INLINE reals load_operand(operand from, size_t at, bool is_bytes) {
    return is_bytes ? (reals)to_floats(load_centered(from, at)) : load_reals((const real *)from.data + at);
}

// The compiler would otherwise load the value again for each use.
INLINE reals in_register(reals x) {
#if defined(__x86_64__)
    __asm__("" : "+v"(x));
#endif
    return x;
}

// Returns `sum + a * b`. On NEON, GCC would copy some sums of a short loop from register to register.
INLINE reals accumulated(reals sum, reals a, reals b) {
#if defined(IN_HALF)
    __asm__("fmla %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#elif defined(__aarch64__)
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#else
    sum += a * b;
#endif
    return sum;
}

// `larger` and `smaller` keep a NaN in their second operand.
#if defined(IN_HALF)
INLINE reals all(real x) { return vdupq_n_f16(x); }
INLINE reals larger(reals a, reals b) { return vmaxq_f16(a, b); }
INLINE reals smaller(reals a, reals b) { return vminq_f16(a, b); }
#else
INLINE reals all(real x) { return splat(x); }
INLINE reals larger(reals a, reals b) { return vector_max(a, b); }
INLINE reals smaller(reals a, reals b) { return vector_min(a, b); }
#endif

INLINE reals within(reals x, reals low, reals high) { return smaller(high, larger(low, x)); }

// The other lanes become 0.
INLINE reals first_lanes_of(reals x, size_t count) {
    reals_bits numbers;
    UNROLLED (int lane = 0; lane < REALS; lane++) numbers[lane] = lane;
    return (reals)((reals_bits)x & (numbers < (real_bits)count));
}

INLINE reals magnitude(reals x) { return (reals)((reals_bits)x & (IS_HALF ? INT16_MAX : INT32_MAX)); }
