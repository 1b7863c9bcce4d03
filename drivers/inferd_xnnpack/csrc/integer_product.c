// An exact product of 16-bit integers. XNNPACK's integer kernels give no raw sums, and where a processor has no dot
// product of bytes, they widen both operands again for every tile.
#include "glue.h"

enum { TILE_ROWS = 6, PANEL_VECTORS = 2, PANEL = PANEL_VECTORS * LANES };

typedef int32_t pair __attribute__((aligned(2), may_alias));

INLINE void multiply_tile(
    const layer *self, const int16_t *left, const shorts *weights, size_t pairs, float *sums, int rows, int vectors) {
    ints totals[TILE_ROWS][PANEL_VECTORS] = {0};
    size_t stride = self->left_stride;
#pragma GCC unroll 2
    for (size_t step = 0; step < pairs; step++, left += 2, weights += PANEL_VECTORS)
        UNROLLED (int row = 0; row < rows; row++) {
            shorts both = (shorts)(*(const pair *)(left + row * stride) - (ints){0});
            UNROLLED (int vector = 0; vector < vectors; vector++)
                totals[row][vector] += dot_pairs(both, weights[vector]);
        }
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int vector = 0; vector < vectors; vector++)
            store(sums + row * self->sums_stride + vector * LANES, __builtin_convertvector(totals[row][vector], floats));
}

INLINE void multiply_panel(
    const layer *self, const int16_t *left, const shorts *weights, size_t pairs, float *sums, size_t rows, int vectors) {
    size_t row = 0;
#define TILES_OF(height) \
    for (; row + height <= rows; row += height) \
        multiply_tile(self, left + row * self->left_stride, weights, pairs, sums + row * self->sums_stride, height, vectors)
    TILES_OF(TILE_ROWS);
    TILES_OF(2);
    TILES_OF(1);
}

void multiply_integers(const layer *self, const int16_t *left, float *sums, size_t rows, span panels) {
    size_t pairs = divide_up(self->y.kernel * self->x.kernel * self->channels, 2);
    for (size_t panel = panels.first; panel < panels.first + panels.count; panel++) {
        const shorts *weights = (const shorts *)self->weights + panel * pairs * PANEL_VECTORS;
        if (self->epilogue.channels - panel * PANEL > LANES)
            multiply_panel(self, left, weights, pairs, sums + panel * PANEL, rows, PANEL_VECTORS);
        else
            multiply_panel(self, left, weights, pairs, sums + panel * PANEL, rows, 1);
    }
}
