// What the files of the quantised fully connected layer share.
#pragma once

#include "kernels.h"

// What is known of one block of a rounded row. Its real values are `step * unit + offset`.
// The correction is what the zero point of the weights takes from a sum of products, if all have the same one.
typedef struct { float unit; int32_t total, correction; float offset; } block_terms;

// A row has its signed steps, and then the terms of its blocks.
typedef struct { char *data; size_t row_bytes, terms_offset; } rounded_rows;

// With no dot product of bytes, weights of 8 bits are multiplied as 16-bit integers. That never saturates.
INLINE size_t step_bytes(const quantized_linear *self) { return HAS_QUADS || self->has_nibbles ? 1 : 2; }
// So much is taken from each weight, where the dot product wants it signed.
INLINE int32_t weight_bias(const quantized_linear *self) { return self->has_nibbles ? 0 : QUAD_BIAS; }

void round_input(const quantized_linear *, rounded_rows, environment *);
