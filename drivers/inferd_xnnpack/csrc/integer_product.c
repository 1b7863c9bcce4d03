// Exact products of 8-bit and of 16-bit integers. XNNPACK's integer kernels give no raw sums; its unsigned ones use no
// dot product of bytes; and where a processor has none, they widen both operands again for every tile.
#include "glue.h"

enum { TILE_ROWS = 6, PANEL = PANEL_VECTORS * LANES };

// Two 16-bit integers, or four bytes.
typedef int32_t word __attribute__((aligned(1), may_alias));

typedef struct { const layer *layer; const char *left; const ints *weights; size_t words; float *sums; } tile;

INLINE void multiply_tile(tile at, int rows, int vectors, bool of_bytes) {
    const size_t stride = left_row_bytes(at.layer), sums_stride = at.layer->sums_stride;
    const ints *weights = at.weights + (of_bytes ? 2 * PANEL_VECTORS : 0);
    ints totals[TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int row = 0; row < rows; row++) {
        const row_terms *terms = terms_of(at.layer, at.left + row * stride);
        UNROLLED (int vector = 0; vector < vectors; vector++)
            totals[row][vector] = at.weights[vector] * (of_bytes ? -terms->zero : 0);
        if (of_bytes && at.layer->has_weight_zeros)
            UNROLLED (int vector = 0; vector < vectors; vector++)
                totals[row][vector] -= at.weights[PANEL_VECTORS + vector] * terms->total;
    }
    for (const char *left = at.left, *end = left + 4 * at.words; left < end; left += 4, weights += PANEL_VECTORS)
        UNROLLED (int row = 0; row < rows; row++) {
            ints words = *(const word *)(left + row * stride) - (ints){0};
            UNROLLED (int vector = 0; vector < vectors; vector++)
                totals[row][vector] = of_bytes ? add_quads(totals[row][vector], words, weights[vector])
                                               : add_pairs(totals[row][vector], words, weights[vector]);
        }
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int vector = 0; vector < vectors; vector++)
            store(at.sums + row * sums_stride + vector * LANES, __builtin_convertvector(totals[row][vector], floats));
}

INLINE void multiply_rows(tile at, size_t rows, int vectors, bool of_bytes) {
#define TILES_OF(height) \
    for (; rows >= height; rows -= height) { \
        multiply_tile(at, height, vectors, of_bytes); \
        at.left += height * left_row_bytes(at.layer), at.sums += height * at.layer->sums_stride; \
    }
    TILES_OF(TILE_ROWS)
    TILES_OF(2)
    TILES_OF(1)
}

INLINE void multiply_panel(tile at, size_t rows, size_t vectors, bool of_bytes) {
    if (vectors >= PANEL_VECTORS) multiply_rows(at, rows, PANEL_VECTORS, of_bytes);
    else if (PANEL_VECTORS > 3 && vectors == 3) multiply_rows(at, rows, least(3, PANEL_VECTORS), of_bytes);
    else if (vectors == 2) multiply_rows(at, rows, 2, of_bytes);
    else multiply_rows(at, rows, 1, of_bytes);
}

void multiply_integers(const layer *self, const char *left, float *sums, size_t rows, span panels) {
    const bool of_bytes = HAS_QUADS && self->element_bytes == 1;
    const size_t words = divide_up(depth_of(self) * self->element_bytes, 4);
    for (size_t panel = panels.first; panel < panels.first + panels.count; panel++) {
        const ints *weights = (const ints *)self->weights + panel * (words + 2 * of_bytes) * PANEL_VECTORS;
        size_t vectors = divide_up(self->epilogue.channels - panel * PANEL, LANES);
        tile at = {self, left, weights, words, sums + panel * PANEL};
        if (of_bytes) multiply_panel(at, rows, vectors, true);
        else multiply_panel(at, rows, vectors, false);
    }
}
