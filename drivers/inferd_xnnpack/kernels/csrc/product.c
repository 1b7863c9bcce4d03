// Matrix products of floats, and exact ones of 8-bit and 16-bit integers.
//
// XNNPACK's integer kernels give no raw sums, and its float ones wait for every weight that is not in a cache. Here a
// piece of the weights serves all rows from the nearest cache, while the next piece is being fetched.
#include "kernels.h"

enum { TILE_ROWS = 6, STREAMS = 4 };
enum { PIECE_BYTES = 24576, PIECE_WORDS = PIECE_BYTES / (4 * PANEL) };

// A float, two 16-bit integers, or four bytes.
typedef int32_t word __attribute__((aligned(1), may_alias));
typedef enum { FLOATS, PAIRS, QUADS } kind;

typedef struct {
    const layer *layer;
    const char *left;
    const ints *weights;
    size_t words;
    float *sums;  // with the last piece, they get the type that the epilogue takes
    bool is_first, is_last, finishes;
    size_t pixel, channel;  // of the first sum
    const char *ahead;  // it is fetched, and moves on by its step at each word
    size_t ahead_step;
    // Fetching from a page that is not mapped walks the page tables each time, which in a virtual machine is slow.
    const char *weights_end;
} tile;

INLINE ints first_total(tile at, int row, int vector, kind of) {
    if (of != QUADS) return (ints){0};
    const row_terms *terms = terms_of(at.layer, at.left + row * left_row_bytes(at.layer));
    const ints *column_terms = at.weights - 2 * PANEL_VECTORS + vector;
    ints total = column_terms[0] * -terms->zero;
    if (at.layer->has_weight_zeros) total -= column_terms[PANEL_VECTORS] * terms->total;
    return total;
}

INLINE ints add_products(ints total, const char *left, ints weights, kind of) {
    const int32_t value = *(const word *)left;
    return of == PAIRS ? add_pairs(total, value - (ints){0}, weights) : add_one_quad(total, value, weights);
}

#define EACH_SUM UNROLLED (int row = 0; row < rows; row++) UNROLLED (int vector = 0; vector < vectors; vector++)
#define SUM (at.sums + row * sums_stride + vector * LANES)
#define EACH_WORD \
    for (const char *end = at.left + 4 * at.words; at.left < end; \
         at.left += 4, at.weights += PANEL_VECTORS, __builtin_prefetch(at.ahead += at.ahead_step, 0, 2))

INLINE void multiply_floats(tile at, int rows, int vectors) {
    const size_t stride = left_row_bytes(at.layer), sums_stride = at.layer->sums_stride;
    floats totals[TILE_ROWS][PANEL_VECTORS];
    if (at.is_first) EACH_SUM totals[row][vector] = splat(0);
    else EACH_SUM totals[row][vector] = load(SUM);
    EACH_WORD EACH_SUM totals[row][vector] += *(const float *)(at.left + row * stride) * (floats)at.weights[vector];
    const epilogue last = at.layer->epilogue;
#define FINISH(has_residual) \
    finish_floats(&last, totals[row][vector], at.channel + vector * LANES, \
                  (at.pixel + row) * last.channels + at.channel + vector * LANES, LANES, has_residual)
    if (!at.is_last) EACH_SUM store(SUM, totals[row][vector]);
    else if (!at.finishes) EACH_SUM store_sums(&last, SUM, totals[row][vector]);
    else if (last.residual.data) EACH_SUM FINISH(true);
    else EACH_SUM FINISH(false);
}

INLINE void multiply_integers(tile at, int rows, int vectors, kind of) {
    const size_t stride = left_row_bytes(at.layer), sums_stride = at.layer->sums_stride;
    ints totals[TILE_ROWS][PANEL_VECTORS];
    if (at.is_first) EACH_SUM totals[row][vector] = first_total(at, row, vector, of);
    else EACH_SUM totals[row][vector] = *(const ints *)SUM;
    EACH_WORD EACH_SUM
        totals[row][vector] = add_products(totals[row][vector], at.left + row * stride, at.weights[vector], of);
    if (at.is_last && !is_quantized(&at.layer->epilogue))
        EACH_SUM store(SUM, __builtin_convertvector(totals[row][vector], floats));
    else EACH_SUM *(ints *)SUM = totals[row][vector];
}

INLINE void multiply_rows(tile at, size_t rows, int vectors, kind of) {
#define TILES_OF(height, condition) \
    for (; rows >= height && (condition); rows -= height) { \
        if (at.ahead + at.words * at.ahead_step >= at.weights_end) { \
            at.ahead = (const char *)at.weights; \
            at.ahead_step = 0; \
        } \
        of == FLOATS ? multiply_floats(at, height, vectors) : multiply_integers(at, height, vectors, of); \
        at.left += height * left_row_bytes(at.layer), at.sums += height * at.layer->sums_stride; \
        at.ahead += at.words * at.ahead_step, at.pixel += height; \
    }
    TILES_OF(TILE_ROWS, rows != 7 && rows != 8)  // those are quicker as two middling tiles
    TILES_OF(4, true)
    TILES_OF(3, true)
    TILES_OF(1, true)
}

INLINE void multiply_piece(tile at, size_t rows, size_t vectors, kind of) {
    if (vectors >= PANEL_VECTORS) multiply_rows(at, rows, PANEL_VECTORS, of);
    else if (PANEL_VECTORS > 3 && vectors == 3) multiply_rows(at, rows, least(3, PANEL_VECTORS), of);
    else if (vectors == 2) multiply_rows(at, rows, 2, of);
    else multiply_rows(at, rows, 1, of);
}

// One row is paced by reading the weights. Several panels at a time keep more reads in flight, and more sums.
INLINE void multiply_one_row(const layer *self, const floats *weights, const float *left, float *sums, size_t pixel,
                             size_t first_panel, size_t depth, int panels) {
    floats totals[STREAMS][PANEL_VECTORS] = {0};
    for (size_t i = 0; i < depth; i++, weights += PANEL_VECTORS)
        UNROLLED (int panel = 0; panel < panels; panel++) {
            const floats *own = weights + panel * depth * PANEL_VECTORS;
            UNROLLED (int vector = 0; vector < PANEL_VECTORS; vector++) totals[panel][vector] += left[i] * own[vector];
        }
    const epilogue *last = &self->epilogue;
    UNROLLED (int i = 0; i < panels * PANEL_VECTORS; i++) {
        const size_t channel = first_panel * PANEL + i * LANES;
        const floats total = totals[i / PANEL_VECTORS][i % PANEL_VECTORS];
        if (channel >= last->channels) break;
        if (!product_finishes(self)) store_sums(last, sums + channel, total);
        else finish_floats(last, total, channel, pixel * last->channels + channel, LANES, last->residual.data);
    }
}

static void multiply_row(const layer *self, const char *weights, const char *left, float *sums, size_t pixel,
                         span panels, size_t depth) {
#define PANELS_BY(count_at_once) \
    for (; panels.count >= count_at_once; panels.first += count_at_once, panels.count -= count_at_once) \
        multiply_one_row(self, (const floats *)weights + panels.first * depth * PANEL_VECTORS, (const float *)left, \
                         sums, pixel, panels.first, depth, count_at_once);
    PANELS_BY(STREAMS)
    PANELS_BY(1)
}

void multiply_panels(const layer *self, const char *weights, const char *left, float *sums, span rows, span panels) {
    const bool of_bytes = HAS_QUADS && self->element_bytes == 1;
    const size_t words = divide_up(matrix_depth(self) * self->element_bytes, 4);
    if (rows.count == 1 && self->element_bytes == sizeof(float))
        return multiply_row(self, weights, left, sums, rows.first, panels, words);
    const size_t most = divide_up(words, divide_up(words, PIECE_WORDS)), terms = of_bytes ? 2 : 0;
    // The tiles of a piece share the fetching of the next one.
    const size_t step = least(LINE_BYTES, divide_up(4 * PANEL, divide_up(rows.count, TILE_ROWS)));
    for (size_t panel = panels.first; panel < panels.first + panels.count; panel++) {
        const ints *piece = (const ints *)weights + (panel * (terms + words) + terms) * PANEL_VECTORS;
        const size_t vectors = divide_up(self->epilogue.channels - panel * PANEL, LANES);
        for (size_t done = 0, count; done < words; done += count, piece += count * PANEL_VECTORS) {
            count = least(most, words - done);
            const bool is_last = done + count == words;
            tile at = {
                .layer = self, .left = left + 4 * done, .weights = piece, .words = count, .sums = sums + panel * PANEL,
                .is_first = !done, .is_last = is_last, .finishes = is_last && product_finishes(self),
                .pixel = rows.first, .channel = panel * PANEL,
                .ahead = (const char *)(piece + count * PANEL_VECTORS), .ahead_step = step,
                .weights_end = self->weights + matrix_count(self) * self->weights_bytes,
            };
            if (of_bytes) multiply_piece(at, rows.count, vectors, QUADS);
            else if (self->element_bytes == 2) multiply_piece(at, rows.count, vectors, PAIRS);
            else multiply_piece(at, rows.count, vectors, FLOATS);
        }
    }
}
