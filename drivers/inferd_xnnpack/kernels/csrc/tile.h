// A product of floats whose left matrix has any strides, and whose right one is a panel: [depth, PANEL].
#pragma once

#include "kernels.h"

enum { TILE_ROWS = 6 };

typedef struct {
    const float *data;
    int64_t row, column;
} matrix;

INLINE void multiply_tile(matrix left, const floats *right, floats *sums, size_t depth, bool adds, int rows) {
    floats totals[TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int vector = 0; vector < PANEL_VECTORS; vector++)
            totals[row][vector] = adds ? sums[row * PANEL_VECTORS + vector] : splat(0);
    for (size_t i = 0; i < depth; i++, left.data += left.column, right += PANEL_VECTORS)
        UNROLLED (int row = 0; row < rows; row++)
            UNROLLED (int vector = 0; vector < PANEL_VECTORS; vector++)
                totals[row][vector] += left.data[row * left.row] * right[vector];
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int vector = 0; vector < PANEL_VECTORS; vector++)
            sums[row * PANEL_VECTORS + vector] = totals[row][vector];
}

// The sums are [rows, PANEL]. The product is added to them, or takes their place.
static void multiply_panel(matrix left, const floats *right, floats *sums, size_t rows, size_t depth, bool adds) {
#define TILES_OF(height, condition) \
    for (; rows >= height && (condition); \
         rows -= height, left.data += height * left.row, sums += height * PANEL_VECTORS) \
        multiply_tile(left, right, sums, depth, adds, height);
    TILES_OF(TILE_ROWS, rows != 8)  // That is quicker as two middling tiles.
    TILES_OF(4, true)
    TILES_OF(2, true)
    TILES_OF(1, true)
#undef TILES_OF
}
