// Looks bytes up in a table of 256.
#pragma once

#include "kernels.h"

// `shuffle_row` looks up 16 entries, and gives 0 for an index with its top bit set.
// `by_bit` takes each byte from `set` or from `clear`, as that bit of its selector is.
#if defined(__AVX512BW__)
INLINE all_bytes shuffle_row(const uint8_t *row, all_bytes indices) {
    return (all_bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)row)), (__m512i)indices);
}
INLINE all_bytes by_bit(all_bytes selectors, int bit, all_bytes set, all_bytes clear) {
    const __mmask64 are_set = _mm512_test_epi8_mask((__m512i)selectors, _mm512_set1_epi8(1 << bit));
    return (all_bytes)_mm512_mask_blend_epi8(are_set, (__m512i)clear, (__m512i)set);
}
#elif defined(__AVX2__)
INLINE all_bytes shuffle_row(const uint8_t *row, all_bytes indices) {
    const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)row));
    return (all_bytes)_mm256_shuffle_epi8(entries, (__m256i)indices);
}
INLINE all_bytes by_bit(all_bytes selectors, int bit, all_bytes set, all_bytes clear) {
    return (all_bytes)_mm256_blendv_epi8((__m256i)clear, (__m256i)set, _mm256_slli_epi16((__m256i)selectors, 7 - bit));
}
#endif

// Replaces each byte by its entry of the table.
INLINE void look_up(const uint8_t *table, all_bytes *values, size_t count) {
#if defined(__aarch64__)
    uint8x16x4_t quarters[4];
    UNROLLED (int i = 0; i < 4; i++) quarters[i] = vld1q_u8_x4(table + 64 * i);
    for (size_t at = 0; at < count; at++) {
        all_bytes result = {0};
        UNROLLED (int i = 0; i < 4; i++) result |= vqtbl4q_u8(quarters[i], values[at] - (uint8_t)(64 * i));
        values[at] = result;
    }
#elif defined(__AVX2__)
    for (size_t at = 0; at < count; at++) {
        const all_bytes low_half = values[at] & 0x8f;
        const all_bytes high_half = low_half ^ 0x80;
        all_bytes rows[8];
        UNROLLED (int i = 0; i < 8; i++)
            rows[i] = shuffle_row(table + 16 * i, low_half) | shuffle_row(table + 128 + 16 * i, high_half);
        UNROLLED (int bit = 6, half = 4; half; bit--, half /= 2)
            UNROLLED (int i = 0; i < half; i++) rows[i] = by_bit(values[at], bit, rows[i + half], rows[i]);
        values[at] = rows[0];
    }
#else
    for (uint8_t *each = (uint8_t *)values; each < (uint8_t *)(values + count); each++) *each = table[*each];
#endif
}
