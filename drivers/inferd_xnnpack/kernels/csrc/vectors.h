// Vectors, in the compiler's own types. Only what those cannot say well is written for each instruction set.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32") for

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#if defined(__AVX512VNNI__)
enum { LANES = 16, PANEL_VECTORS = 4, HAS_INT8_DOT = true };
#elif defined(__AVX512BW__)
enum { LANES = 16, PANEL_VECTORS = 4, HAS_INT8_DOT = false };
#elif defined(__AVX2__)
enum { LANES = 8, PANEL_VECTORS = 2, HAS_INT8_DOT = false };
#elif defined(__ARM_FEATURE_DOTPROD)
enum { LANES = 4, PANEL_VECTORS = 4, HAS_INT8_DOT = true };
#else
enum { LANES = 4, PANEL_VECTORS = 2, HAS_INT8_DOT = false };
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int16_t few_shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint8_t all_bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint8_t bytes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef uint8_t few_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

// `clamp` keeps a NaN. `narrow` keeps the lowest bytes.
// `dot_int16` and `dot_int8` add, to each lane, the products of its two 16-bit integers or of its four bytes.
#if defined(__AVX512BW__)
INLINE floats clamp(floats x, floats low, floats high) { return _mm512_min_ps(high, _mm512_max_ps(low, x)); }
INLINE shorts widen(const uint8_t *at) { return (shorts)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)at)); }
INLINE ints widen_few(const uint8_t *from) { return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)); }
INLINE few_bytes narrow(ints x) { return (few_bytes)_mm512_cvtepi32_epi8((__m512i)x); }
#if defined(__AVX512VNNI__)
// With the intrinsics, GCC 12 copies every sum from register to register in each iteration.
INLINE ints dot_int16(ints sums, ints a, ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
INLINE ints dot_int8(ints sums, ints a, ints b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#else
INLINE ints dot_int16(ints sums, ints a, ints b) { return sums + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#endif
#elif defined(__AVX2__)
INLINE floats clamp(floats x, floats low, floats high) { return _mm256_min_ps(high, _mm256_max_ps(low, x)); }
INLINE ints dot_int16(ints sums, ints a, ints b) { return sums + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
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
INLINE ints dot_int16(ints sums, ints a, ints b) { return sums + (ints)_mm_madd_epi16((__m128i)a, (__m128i)b); }
#else
INLINE floats clamp(floats x, floats low, floats high) { return vminq_f32(high, vmaxq_f32(low, x)); }
INLINE ints dot_int16(ints sums, ints a, ints b) {
    int16x8_t x = (int16x8_t)a;
    int16x8_t y = (int16x8_t)b;
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#endif
INLINE shorts widen(const uint8_t *from) { return __builtin_convertvector(*(const bytes *)from, shorts); }
INLINE ints widen_few(const uint8_t *from) { return __builtin_convertvector(*(const few_bytes *)from, ints); }
INLINE few_bytes narrow(ints x) { return __builtin_convertvector(x, few_bytes); }
#endif

// The right bytes of `dot_int8` are signed. Its left ones are so much less than unsigned ones.
// `dot_int8_splat` has the same left bytes for all lanes.
#if defined(__ARM_FEATURE_DOTPROD)
enum { DOT_BIAS = 128 };
INLINE ints dot_int8(ints sums, ints a, ints b) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }
INLINE ints dot_int8_splat(ints sums, int32_t a, ints b) {
    __asm__("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}
#else
enum { DOT_BIAS = 0 };
#if !defined(__AVX512VNNI__)
// Code that lacks `HAS_INT8_DOT` never calls it.
INLINE ints dot_int8(ints sums, ints a, ints b) {
    (void)sums, (void)a, (void)b;
    __builtin_trap();
}
#endif
INLINE ints dot_int8_splat(ints sums, int32_t a, ints b) { return dot_int8(sums, a - (ints){0}, b); }
#endif

INLINE int32_t reduce_add_ints(ints x) {
#if defined(__AVX512BW__)
    return _mm512_reduce_add_epi32((__m512i)x);
#else
    int32_t total = 0;
    UNROLLED (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
#endif
}

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t round_up(size_t count, size_t multiple) { return divide_up(count, multiple) * multiple; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats x) { *(floats *)to = x; }

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats where(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats vector_abs(floats x) { return (floats)((ints)x & INT32_MAX); }

#if defined(__AVX512BW__)
INLINE ints widen_shorts(const uint16_t *from) {
    return (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}
#elif defined(__AVX2__)
INLINE ints widen_shorts(const uint16_t *from) {
    return (ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}
#else
INLINE ints widen_shorts(const uint16_t *from) {
    return __builtin_convertvector(*(const few_shorts *)from, ints) & 0xffff;
}
#endif

// SSE2 cannot, so its code never calls `widen_halves`.
#if defined(__AVX512BW__)
enum { WIDENS_HALVES = true };
INLINE floats widen_halves(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from)); }
#elif defined(__AVX2__)
enum { WIDENS_HALVES = true };
INLINE floats widen_halves(const uint16_t *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from)); }
#elif defined(__aarch64__)
enum { WIDENS_HALVES = true };
INLINE floats widen_halves(const uint16_t *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
#else
enum { WIDENS_HALVES = false };
INLINE floats widen_halves(const uint16_t *from) {
    (void)from;
    __builtin_trap();
}
#endif

// These two give the second operand, or a NaN, if either is one.
#if defined(__AVX512BW__)
INLINE floats vector_max(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats vector_min(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE float reduce_add(floats x) { return _mm512_reduce_add_ps(x); }
#elif defined(__AVX2__)
INLINE floats vector_max(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats vector_min(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE float reduce_add(floats x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
#elif defined(__x86_64__)
INLINE floats vector_max(floats a, floats b) { return _mm_max_ps(a, b); }
INLINE floats vector_min(floats a, floats b) { return _mm_min_ps(a, b); }
INLINE float reduce_add(floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
#else
INLINE floats vector_max(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE floats vector_min(floats a, floats b) { return vminq_f32(a, b); }
INLINE float reduce_add(floats x) { return vaddvq_f32(x); }
#endif

INLINE float reduce_max(floats x) {
    float result = x[0];
    UNROLLED (int lane = 1; lane < LANES; lane++) result = x[lane] > result ? x[lane] : result;
    return result;
}

INLINE bool any_of(ints mask) { return reduce_add_ints(mask) != 0; }

INLINE ints lane_numbers(void) {
    ints numbers;
    UNROLLED (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Lanes from `count` on are 0.
INLINE floats load_partial(const float *from, size_t count) {
    return count >= LANES ? load(from) : (floats)((ints)load(from) & (lane_numbers() < (int32_t)count));
}

// Added to a float below 2^22, it leaves the nearest whole number in the lowest bits, with ties to even.
#define MAGIC_BIAS 12582912.0f

INLINE ints nearest(floats x) { return (ints)(x + MAGIC_BIAS) - (ints)splat(MAGIC_BIAS); }

// Loads quantised values, less their zero point.
INLINE ints load_centered(operand from, size_t at) {
    return (widen_few((const uint8_t *)from.data + at) ^ from.sign_flip) - from.zero_point;
}

INLINE shorts load_centered_int16(operand from, size_t at) {
    return (widen((const uint8_t *)from.data + at) ^ (int16_t)from.sign_flip) - (int16_t)from.zero_point;
}

// Stores the first `size` bytes, which are less than all, with no call.
INLINE void store_bytes_of(void *to, all_bytes x, size_t size) {
#if defined(__AVX512BW__)
    _mm512_mask_storeu_epi8(to, (1ull << size) - 1, (__m512i)x);
#else
    size_t done = 0;
    UNROLLED (size_t piece = sizeof x / 2; piece; piece /= 2)
        if (size & piece) {
            memcpy((char *)to + done, (const char *)&x + done, piece);
            done += piece;
        }
#endif
}

INLINE void store_partial(float *to, floats x, size_t count) {
    if (count == LANES) store(to, x);
    else store_bytes_of(to, (all_bytes)x, count % LANES * sizeof(float));
}

INLINE void store_few_bytes(uint8_t *to, few_bytes x, size_t count) {
    if (count == LANES) *(few_bytes *)to = x;
#if defined(__AVX512BW__)
    else _mm_mask_storeu_epi8(to, (1u << count) - 1, (__m128i)x);
#else
    else store_bytes_of(to, (union { few_bytes few; all_bytes all; }){x}.all, count % LANES);
#endif
}

// Rounds to the nearest whole numbers, adds the zero point, and stores bytes.
INLINE void store_quantized(operand to, size_t at, floats x, size_t count) {
    store_few_bytes((uint8_t *)to.data + at, narrow((ints)(x + MAGIC_BIAS) + (to.zero_point + to.sign_flip)), count);
}
