// GEMMs of floats, and exact ones of 8-bit and 16-bit integers.
//
// XNNPACK's integer kernels give no raw sums, and its float ones wait for every weight that is not in a cache. Here a
// piece of the weights serves all rows from the nearest cache, while the next piece is being fetched.
#include "kernels.h"

enum { TILE_ROWS = 6, STREAMS = 4 };
enum { PIECE_BYTES = 24576, PIECE_WORDS = PIECE_BYTES / (4 * PANEL) };

// A word is a float, two 16-bit integers, or four bytes.
typedef int32_t word __attribute__((aligned(1), may_alias));
typedef enum { FLOATS, INT16_PAIRS, INT8_QUADS } element_kind;

typedef struct {
    const layer *layer;
    const char *left;
    const ints *weights;
    size_t words;
    float *sums;  // With the last piece, they get the type that the epilogue takes.
    bool is_first, is_last, applies_epilogue;
    size_t pixel, channel;  // The first sum is of these.
    const char *prefetch;  // This address moves on by its stride at each word.
    size_t prefetch_stride;
    // Fetching from a page that is not mapped walks the page tables each time, which in a virtual machine is slow.
    const char *weights_end;
} tile;

INLINE ints first_total(tile at, int row, int vector, element_kind kind) {
    if (kind != INT8_QUADS) return (ints){0};
    const row_terms *terms = terms_of(at.layer, at.left + row * left_row_bytes(at.layer));
    const ints *column_terms = at.weights - 2 * PANEL_VECTORS + vector;
    ints total = column_terms[0] * -terms->zero_point;
    if (at.layer->has_weight_zero_points) total -= column_terms[PANEL_VECTORS] * terms->total;
    return total;
}

INLINE ints add_products(ints total, const char *left, ints weights, element_kind kind) {
    const int32_t value = *(const word *)left;
    return kind == INT16_PAIRS ? dot_int16(total, value - (ints){0}, weights) : dot_int8_splat(total, value, weights);
}

#define EACH_SUM UNROLLED (int row = 0; row < rows; row++) UNROLLED (int vector = 0; vector < vectors; vector++)
#define SUM (at.sums + row * sums_stride + vector * LANES)
#define EACH_WORD \
    for (const char *end = at.left + 4 * at.words; at.left < end; \
         at.left += 4, at.weights += PANEL_VECTORS, __builtin_prefetch(at.prefetch += at.prefetch_stride, 0, 2))

INLINE void multiply_floats(tile at, int rows, int vectors) {
    const size_t stride = left_row_bytes(at.layer);
    const size_t sums_stride = at.layer->sums_stride;
    floats totals[TILE_ROWS][PANEL_VECTORS];
    if (at.is_first) EACH_SUM totals[row][vector] = splat(0);
    else EACH_SUM totals[row][vector] = load(SUM);
    EACH_WORD EACH_SUM totals[row][vector] += *(const float *)(at.left + row * stride) * (floats)at.weights[vector];
    const epilogue post_ops = at.layer->epilogue;
#define EPILOGUE(has_residual) \
    float_epilogue(&post_ops, totals[row][vector], at.channel + vector * LANES, \
                   (at.pixel + row) * post_ops.channels + at.channel + vector * LANES, LANES, has_residual)
    if (!at.is_last) EACH_SUM store(SUM, totals[row][vector]);
    else if (!at.applies_epilogue) EACH_SUM store_sums(&post_ops, SUM, totals[row][vector]);
    else if (post_ops.residual.data) EACH_SUM EPILOGUE(true);
    else EACH_SUM EPILOGUE(false);
}

INLINE void multiply_integers(tile at, int rows, int vectors, element_kind kind) {
    const size_t stride = left_row_bytes(at.layer);
    const size_t sums_stride = at.layer->sums_stride;
    ints totals[TILE_ROWS][PANEL_VECTORS];
    if (at.is_first) EACH_SUM totals[row][vector] = first_total(at, row, vector, kind);
    else EACH_SUM totals[row][vector] = *(const ints *)SUM;
    EACH_WORD EACH_SUM
        totals[row][vector] = add_products(totals[row][vector], at.left + row * stride, at.weights[vector], kind);
    if (at.is_last && !is_quantized(&at.layer->epilogue))
        EACH_SUM store(SUM, __builtin_convertvector(totals[row][vector], floats));
    else EACH_SUM *(ints *)SUM = totals[row][vector];
}

INLINE void multiply_rows(tile at, size_t rows, int vectors, element_kind kind) {
#define TILES_OF(height, condition) \
    for (; rows >= height && (condition); rows -= height) { \
        if (at.prefetch + at.words * at.prefetch_stride >= at.weights_end) { \
            at.prefetch = (const char *)at.weights; \
            at.prefetch_stride = 0; \
        } \
        if (kind == FLOATS) multiply_floats(at, height, vectors); \
        else multiply_integers(at, height, vectors, kind); \
        at.left += height * left_row_bytes(at.layer); \
        at.sums += height * at.layer->sums_stride; \
        at.prefetch += at.words * at.prefetch_stride; \
        at.pixel += height; \
    }
    TILES_OF(TILE_ROWS, rows != 7 && rows != 8)  // Those are quicker as two middling tiles.
    TILES_OF(4, true)
    TILES_OF(3, true)
    TILES_OF(1, true)
}

INLINE void multiply_piece(tile at, size_t rows, size_t vectors, element_kind kind) {
    if (vectors >= PANEL_VECTORS) multiply_rows(at, rows, PANEL_VECTORS, kind);
    else if (PANEL_VECTORS > 3 && vectors == 3) multiply_rows(at, rows, min_size(3, PANEL_VECTORS), kind);
    else if (vectors == 2) multiply_rows(at, rows, 2, kind);
    else multiply_rows(at, rows, 1, kind);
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
    const epilogue *post_ops = &self->epilogue;
    UNROLLED (int i = 0; i < panels * PANEL_VECTORS; i++) {
        const size_t channel = first_panel * PANEL + i * LANES;
        const floats total = totals[i / PANEL_VECTORS][i % PANEL_VECTORS];
        if (channel >= post_ops->channels) break;
        if (!gemm_applies_epilogue(self))
            store_sums(post_ops, sums + channel, total);
        else
            float_epilogue(
                post_ops, total, channel, pixel * post_ops->channels + channel, LANES, post_ops->residual.data);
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
    const bool of_bytes = HAS_INT8_DOT && self->element_bytes == 1;
    const size_t words = divide_up(matrix_depth(self) * self->element_bytes, 4);
    if (rows.count == 1 && self->element_bytes == sizeof(float))
        return multiply_row(self, weights, left, sums, rows.first, panels, words);
    const size_t piece_words = divide_up(words, divide_up(words, PIECE_WORDS));
    const size_t terms = of_bytes ? 2 : 0;
    // The tiles of a piece share the fetching of the next one.
    const size_t prefetch_stride = min_size(CACHE_LINE_BYTES, divide_up(4 * PANEL, divide_up(rows.count, TILE_ROWS)));
    for (size_t panel = panels.first; panel < panels.first + panels.count; panel++) {
        const ints *piece = (const ints *)weights + (panel * (terms + words) + terms) * PANEL_VECTORS;
        const size_t vectors = divide_up(self->epilogue.channels - panel * PANEL, LANES);
        for (size_t done = 0, count; done < words; done += count, piece += count * PANEL_VECTORS) {
            count = min_size(piece_words, words - done);
            const bool is_last = done + count == words;
            tile at = {
                .layer = self, .left = left + 4 * done, .weights = piece, .words = count, .sums = sums + panel * PANEL,
                .is_first = !done, .is_last = is_last, .applies_epilogue = is_last && gemm_applies_epilogue(self),
                .pixel = rows.first, .channel = panel * PANEL,
                .prefetch = (const char *)(piece + count * PANEL_VECTORS), .prefetch_stride = prefetch_stride,
                .weights_end = self->weights + matrix_count(self) * self->weights_bytes,
            };
            if (of_bytes) multiply_piece(at, rows.count, vectors, INT8_QUADS);
            else if (self->element_bytes == 2) multiply_piece(at, rows.count, vectors, INT16_PAIRS);
            else multiply_piece(at, rows.count, vectors, FLOATS);
        }
    }
}
