// Turns sums into a layer's output: bias, activation, residual and rounding in one pass.
#pragma once

#include "reals.h"

// A quantised layer's sums are int32, whichever way they were multiplied.
INLINE bool is_quantized(const epilogue *self) { return !IS_HALF && self->output.is_bytes; }
INLINE size_t vector_count(const epilogue *self) { return divide_up(self->channels, REALS); }

// The sums of a quantised layer that were multiplied as floats are whole, so they lose nothing.
INLINE reals as_sums(reals totals, bool are_quantized) {
    return are_quantized ? (reals)__builtin_convertvector((floats)totals, ints) : totals;
}

// A rectangle of sums, which an epilogue may overwrite. Its stride counts vectors, and leads from pixel to pixel.
typedef struct {
    reals *data;
    size_t stride;
    span pixels, vectors;
} sums_block;

// The epilogue's functions take at most so many vectors of each pixel.
enum { EPILOGUE_VECTORS = 4 };

// Whether these vectors need only a bias, a clamp and perhaps rounding. A kernel applies those in its registers.
INLINE bool is_simple(const epilogue *self, span vectors) {
    if (IS_HALF || self->residual.data || (vectors.first + vectors.count) * REALS > self->channels) return false;
    if (is_quantized(self)) return !self->table && self->requantization == FP32;
    return self->activation <= ACTIVATION_CLAMP && !self->scale && !self->gives_halves;
}

INLINE real *place_of_output(const epilogue *self, size_t pixel, size_t vector) {
    return (real *)self->output.data + pixel * self->output.stride + vector * (REALS + self->gap);
}

// This applies a simple epilogue to one vector of some pixels. The sums are `step` apart, and stay in registers.
INLINE void finish_simply(
    const epilogue *self, const reals *sums, int step, size_t pixel, int pixels, size_t vector, bool gives_bytes) {
    const operand output = self->output;
    const reals low = all(self->low);
    const reals high = all(self->high);
    const reals bias = ((const reals *)self->bias)[vector];
    if (gives_bytes) {
        const floats scale = ((const floats *)self->scale)[vector];
        UNROLLED (int i = 0; i < pixels; i++) {
            const floats y = clamp(to_floats((ints)sums[i * step] + (ints)bias) * scale, (floats)low, (floats)high);
            store_quantized(output, (pixel + i) * output.stride + vector * LANES, y, LANES);
        }
    } else {
        real *to = place_of_output(self, pixel, vector);
        UNROLLED (int i = 0; i < pixels; i++)
            store_reals(to + i * output.stride, within(sums[i * step] + bias, low, high));
    }
}

void finish_reals(const epilogue *, const sums_block *);
void finish_bytes(const epilogue *, const sums_block *);

INLINE void finish_narrow(const epilogue *self, const sums_block *sums) {
    if (is_quantized(self)) finish_bytes(self, sums);
    else finish_reals(self, sums);
}

INLINE void finish(const epilogue *self, sums_block sums) {
    for (const size_t end = sums.vectors.first + sums.vectors.count; sums.vectors.first < end;) {
        sums.vectors.count = min_size(EPILOGUE_VECTORS, end - sums.vectors.first);
        finish_narrow(self, &sums);
        sums.data += sums.vectors.count;
        sums.vectors.first += sums.vectors.count;
    }
}

// Calls the function with the block's number of vectors as a constant, after its other arguments.
#define WITH_VECTOR_COUNT(count, function, ...) \
    switch (count) { \
    case 1: function(__VA_ARGS__, 1); break; \
    case 2: function(__VA_ARGS__, 2); break; \
    case 3: function(__VA_ARGS__, 3); break; \
    default: function(__VA_ARGS__, 4); \
    }
#define EACH_OF_VECTORS UNROLLED (int vector = 0; vector < vectors; vector++)
