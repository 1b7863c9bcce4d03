// Vectors, in the compiler's own types. Only what those cannot say well is written for each instruction set.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#if defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int16_t few_shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint8_t bytes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef uint8_t few_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

// `clamp` keeps a NaN. `dot_pairs` multiplies lane by lane, and adds neighbours. `narrow` keeps the lowest bytes.
#if defined(__AVX2__)
INLINE floats clamp(floats x, floats low, floats high) { return _mm256_min_ps(high, _mm256_max_ps(low, x)); }
INLINE ints dot_pairs(shorts a, shorts b) { return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE shorts widen(const uint8_t *from) { return (shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from)); }
INLINE ints widen_few(const uint8_t *from) { return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)); }
INLINE few_bytes narrow(ints x) {
    __m256i picked = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
    return (few_bytes)_mm_cvtsi128_si64(joined);
}
#else
#if defined(__x86_64__)
INLINE floats clamp(floats x, floats low, floats high) { return _mm_min_ps(high, _mm_max_ps(low, x)); }
INLINE ints dot_pairs(shorts a, shorts b) { return (ints)_mm_madd_epi16((__m128i)a, (__m128i)b); }
#else
INLINE floats clamp(floats x, floats low, floats high) { return vminq_f32(high, vmaxq_f32(low, x)); }
INLINE ints dot_pairs(shorts a, shorts b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
#endif
INLINE shorts widen(const uint8_t *from) { return __builtin_convertvector(*(const bytes *)from, shorts); }
INLINE ints widen_few(const uint8_t *from) { return __builtin_convertvector(*(const few_bytes *)from, ints); }
INLINE few_bytes narrow(ints x) { return __builtin_convertvector(x, few_bytes); }
#endif

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats x) { *(floats *)to = x; }

// Added to a float below 2^22, it leaves the nearest whole number in the lowest bits, with ties to even.
#define ROUNDER 12582912.0f

// Callers pass `is_bytes` as a constant, to get a loop for each kind.
INLINE floats load_operand(operand from, size_t at, bool is_bytes) {
    if (!is_bytes) return load((const float *)from.data + at);
    return __builtin_convertvector((widen_few((const uint8_t *)from.data + at) ^ from.flip) - from.zero, floats);
}

// Copies fewer than 32 bytes, with no call.
INLINE void copy_few(void *to, const void *from, size_t size) {
    size_t done = 0;
    UNROLLED (size_t piece = 16; piece; piece /= 2)
        if (size & piece) memcpy((char *)to + done, (const char *)from + done, piece), done += piece;
}

INLINE void store_some(float *to, floats x, size_t count) {
    if (count == LANES) store(to, x);
    else copy_few(to, &x, count % LANES * sizeof(float));
}

INLINE void store_operand(operand to, size_t at, floats x, size_t count, bool is_bytes) {
    if (!is_bytes) return store_some((float *)to.data + at, x, count);
    few_bytes stored = narrow((ints)(x + ROUNDER) + (to.zero + to.flip));
    if (count == LANES) *(few_bytes *)((uint8_t *)to.data + at) = stored;
    else copy_few((uint8_t *)to.data + at, &stored, count % LANES);
}
