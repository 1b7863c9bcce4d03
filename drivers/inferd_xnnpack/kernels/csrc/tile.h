// A product of floats whose left matrix has any strides, and whose right one is a panel: [depth, PANEL].
#pragma once

#include "kernels.h"

enum { TILE_ROWS = 6 };

typedef struct {
    const float *data;
    int64_t row, column;
} matrix;

INLINE void multiply_tile(
    matrix left, const floats *right, floats *sums, size_t depth, bool adds, int rows, int vectors) {
    floats totals[TILE_ROWS][PANEL_VECTORS];
#define EACH_TOTAL UNROLLED (int row = 0; row < rows; row++) UNROLLED (int vector = 0; vector < vectors; vector++)
    EACH_TOTAL totals[row][vector] = adds ? sums[row * PANEL_VECTORS + vector] : splat(0);
    for (size_t i = 0; i < depth; i++, left.data += left.column, right += PANEL_VECTORS)
        EACH_TOTAL totals[row][vector] += left.data[row * left.row] * right[vector];
    EACH_TOTAL sums[row * PANEL_VECTORS + vector] = totals[row][vector];
#undef EACH_TOTAL
}

INLINE void multiply_tiles(
    matrix left, const floats *right, floats *sums, size_t rows, size_t depth, bool adds, int vectors) {
#define TILES_OF(height, condition) \
    for (; rows >= height && (condition); \
         rows -= height, left.data += height * left.row, sums += height * PANEL_VECTORS) \
        multiply_tile(left, right, sums, depth, adds, height, vectors);
    TILES_OF(TILE_ROWS, rows != 8)  // That is quicker as two middling tiles.
    TILES_OF(4, true)
    TILES_OF(2, true)
    TILES_OF(1, true)
#undef TILES_OF
}

// The sums are [rows, PANEL]. The product is added to them, or takes their place. Only the first `vectors` count.
static void multiply_panel(
    matrix left, const floats *right, floats *sums, size_t rows, size_t depth, bool adds, size_t vectors) {
    if (vectors == PANEL_VECTORS) multiply_tiles(left, right, sums, rows, depth, adds, PANEL_VECTORS);
    else if (vectors == 1) multiply_tiles(left, right, sums, rows, depth, adds, 1);
    else if (vectors == 2) multiply_tiles(left, right, sums, rows, depth, adds, 2);
    else multiply_tiles(left, right, sums, rows, depth, adds, PANEL_VECTORS - 1);
}
