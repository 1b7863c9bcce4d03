// What the files of convolutions and fully connected layers share.
#pragma once

#include "epilogue.h"

// A word is what one lane multiplies at a time: a real, two 16-bit integers, or four bytes.
enum { WORD_BYTES = sizeof(real) };

INLINE arithmetic arithmetic_of(const layer *self) {
    if (IS_HALF || self->arithmetic == OF_REALS) return OF_REALS;
    return HAS_INT8_DOT && self->arithmetic == OF_INT8 ? OF_INT8 : OF_INT16;
}

INLINE size_t element_bytes(const layer *self) {
    return arithmetic_of(self) == OF_REALS ? sizeof(real) : arithmetic_of(self) == OF_INT16 ? 2 : 1;
}

INLINE bool reads_bytes(const layer *self) { return !IS_HALF && self->input.is_bytes; }

// Returns where a tap of an output lies in the input. In the padding, on either side, that is `size` or more.
INLINE size_t tap_position(const axis *along, size_t output, size_t tap) {
    return output * along->stride + tap * along->dilation - along->pad_before;
}

// Returns those of `count` positions, `step` apart from `first` on, that lie within `size`. `first` may be negative.
INLINE span inside(int64_t first, size_t step, size_t count, int64_t size) {
    size_t start = 0;
    while (start < count && first + (int64_t)(start * step) < 0) start++;
    while (count > start && first + (int64_t)((count - 1) * step) >= size) count--;
    return (span){start, count - start};
}

INLINE size_t extent(const axis *along) { return (along->kernel - 1) * along->dilation + 1; }
INLINE size_t depth_of(const layer *self) { return self->y.kernel * self->x.kernel * self->channels; }

// With strides of 2, a tile has five positions for the even pixels along an axis, and then four that share one weight.
enum { STRIDED_POSITIONS = 9, STRIDED_WEIGHTS = 6 };

// Winograd's algorithm has one left matrix for each position of an input tile, and the direct one has one in all.
INLINE size_t matrix_count(const layer *self) {
    if (self->is_strided) return STRIDED_POSITIONS * STRIDED_POSITIONS;
    return self->tile ? (self->tile + 2) * (self->is_line ? 1 : self->tile + 2) : 1;
}

// Returns the number of the matrix of weights that goes with a left one.
INLINE size_t weights_for(const layer *self, size_t matrix) {
    if (!self->is_strided) return matrix;
    const size_t last = STRIDED_WEIGHTS - 1;
    return min_size(matrix / STRIDED_POSITIONS, last) * STRIDED_WEIGHTS + min_size(matrix % STRIDED_POSITIONS, last);
}

INLINE size_t all_weights_bytes(const layer *self) {
    return (weights_for(self, matrix_count(self) - 1) + 1) * self->weights_bytes;
}

INLINE size_t tiles_in_line(const layer *self) {
    return divide_up(self->x.output_size, self->tile * self->x.dilation) * self->x.dilation;
}

INLINE size_t panel_count(const layer *self) { return divide_up(vector_count(&self->epilogue), PANEL_VECTORS); }

// A panel of one vector keeps the multipliers waiting for loads, so a last one like that takes over a second vector.
INLINE size_t start_of_panel(size_t vectors, size_t panel) {
    const size_t first = min_size(panel * PANEL_VECTORS, vectors);
    return PANEL_VECTORS > 2 && panel && first + 1 == vectors ? first - 1 : first;
}

INLINE span vectors_of_panel(const layer *self, size_t panel) {
    const size_t vectors = vector_count(&self->epilogue);
    const size_t first = start_of_panel(vectors, panel);
    return (span){first, start_of_panel(vectors, panel + 1) - first};
}

// The products of a row of bytes are corrected by its zero point, and by its sum if the weights have zero points.
typedef struct { int32_t zero_point, total; } row_terms;

// The left operand of a product is given by pointers, so that it can lie anywhere. Each row is cut into the same runs.
typedef struct {
    const char **runs;  // This is [runs, rows].
    size_t offset;  // So many bytes are added to each pointer.
    row_terms *terms;
    span rows;
} left_matrix;

// Writes a panel's sums, as [rows, its vectors]. Unless the layer has tiles, it then applies the epilogue.
void multiply_weights(const layer *, const char *weights, const left_matrix *, size_t panel, reals *sums);
// Computes some panels of a direct layer whose left matrix is one run of reals.
void multiply_row(const layer *, const left_matrix *, span panels);

// Fills in how a dense layer is cut into runs, pieces and blocks. A layer that works by lines has small blocks.
void plan_blocks(layer *, size_t threads, bool by_lines);
// Gives a dense layer its scratch for one run, from `offset` on in each thread's.
void begin_dense(layer *, const environment *, size_t offset, bool *declines);
// Runs a direct layer on the calling thread.
void run_dense_rows(const layer *, size_t thread, span rows);

// Points the matrix at its rows' patches. Those that cannot be read in place are first copied to `room`.
void find_patches(const layer *, const left_matrix *, char *room);
// Returns the room that one row may need.
size_t patch_bytes(const layer *);
// Returns the byte that stands for 0 in a left matrix.
INLINE uint8_t zero_byte(const layer *self) {
    return arithmetic_of(self) == OF_INT8 ? self->input.zero_point ^ DOT_BIAS : 0;
}

void winograd_input(const layer *, span rows, char *left);
void winograd_line_input(const layer *, span rows, char *left);
// A matrix of sums has one [block's rows, vectors] for each panel. These rows begin so far into the block.
void winograd_output(const layer *, span rows, const reals *sums, size_t first_in_block);
void winograd_line_output(const layer *, span rows, const reals *sums, size_t first_in_block);

INLINE size_t place_of_sums(const layer *self, span vectors, size_t row) {
    return vectors.first * self->block_rows + row * vectors.count;
}
