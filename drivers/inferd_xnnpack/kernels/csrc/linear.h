// What the files of the quantised fully connected layer share.
#pragma once

#include "kernels.h"

// These terms describe one block of a quantised row, whose real values are `value * scale + offset`.
// The correction is what the zero point of the weights takes from a sum of products, if all have the same one.
typedef struct {
    float scale;
    int32_t total, correction;
    float offset;
} block_terms;

// A row has its signed values, perhaps the initial values of 16-bit sums, and then the terms of its blocks.
typedef struct {
    char *data;
    size_t row_bytes, initial_offset, terms_offset;
} quantized_rows;

INLINE bool has_nibbles(const quantized_linear *self) { return self->format == IN_NIBBLES; }
INLINE bool has_short_floats(const quantized_linear *self) {
    return self->format == IN_HALVES || self->format == IN_BFLOATS;
}

// With no dot product of bytes, the products of small bytes are summed in 16 bits, four at a time. Those sums may wrap.
// A row then also has what each must start from so that it ends at its true value, less the zero point's part.
INLINE bool sums_in_shorts(const quantized_linear *self) { return !HAS_INT8_DOT && self->has_small_bytes; }
// Other bytes are then multiplied as 16-bit integers, which never saturates.
INLINE size_t input_element_bytes(const quantized_linear *self) {
    return HAS_INT8_DOT || has_nibbles(self) || self->has_small_bytes ? 1 : 2;
}
// So much is taken from each weight, where the dot product wants it signed.
INLINE int32_t weight_bias(const quantized_linear *self) { return has_nibbles(self) ? 0 : DOT_BIAS; }

// Adds the products of weights from 0 to 128 and signed inputs to 16-bit sums, of which each lane has two.
INLINE shorts dot_small_int8(shorts sums, ints weights, ints inputs) {
#if defined(__AVX512BW__)
    return sums + (shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
    return sums + (shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
#else
    const shorts left = (shorts)weights;
    const shorts right = (shorts)inputs;
    return sums + (left & 255) * (right << 8 >> 8) + (left >> 8 & 255) * (right >> 8);
#endif
}

void quantize_input(const quantized_linear *, quantized_rows, environment *);
