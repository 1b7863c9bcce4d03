// Cuts a dense layer's rows into blocks that stay in a core's cache, and lays out their matrices.
#include "kernels.h"

enum {
    // These are for a block's left matrices and sums together. A line's block is less, since its neighbours need room.
    OWN_BYTES = 96 << 10,
    SHARED_BYTES = 4 << 20,
    LINE_BLOCK_BYTES = OWN_BYTES / 2,
    // Each block reads all the weights. Past this size those come from afar, and a block needs rows to pay for that.
    NEAR_WEIGHT_BYTES = 256 << 10,
    ROWS_FOR_FAR_WEIGHTS = 48,
    ROW_MULTIPLE = 12,  // two tiles of the matrix product
    BLOCKS_PER_THREAD = 2,
};

// All threads get as many blocks, and the last block is not a small one.
static size_t even_block(size_t rows, size_t about, size_t threads) {
    const size_t round = about * threads;
    const size_t blocks = greatest(1, (rows + round / 2) / round) * threads;
    return greatest(1, least(rows, divide_up(rows, blocks * ROW_MULTIPLE) * ROW_MULTIPLE));
}

static void choose_blocks(layer *self, size_t row_bytes, bool by_lines) {
    const bool are_far = matrix_count(self) * self->weights_bytes > NEAR_WEIGHT_BYTES;
    const size_t fewest = are_far ? ROWS_FOR_FAR_WEIGHTS : ROW_MULTIPLE;
    const size_t wanted = BLOCKS_PER_THREAD * self->threads;
    self->shares_blocks = !by_lines && self->rows < fewest * wanted;
    if (by_lines) {
        self->block_rows = even_block(self->x.output_size, greatest(ROW_MULTIPLE, LINE_BLOCK_BYTES / row_bytes), 1);
    } else if (self->shares_blocks) {
        self->block_rows = even_block(self->rows, greatest(fewest, SHARED_BYTES / row_bytes), 1);
    } else {
        const size_t about = greatest(fewest, least(OWN_BYTES / row_bytes, self->rows / wanted));
        self->block_rows = even_block(self->rows, about, self->threads);
    }
}

// Whole vectors are written, and a patch's last one may begin at its last element.
static size_t left_stride_of(const layer *self) {
    const size_t vector = LANES * sizeof(float) / self->element_bytes;
    if (self->reads_in_place) return depth_of(self);
    if (self->is_line) return padded(matrix_depth(self) + vector - 1, LANES);
    if (self->tile) return padded(self->channels, vector);
    if (self->element_bytes == 1) return padded(depth_of(self) + vector - 1 + sizeof(row_terms), vector);
    return padded(depth_of(self) + vector - 1, LANES);
}

// It takes an odd number of cache lines, so that the matrices do not compete for the same sets.
static size_t matrix_bytes(size_t size) { return padded(size, 2 * LINE_BYTES) + LINE_BYTES; }

void plan_blocks(layer *self, size_t threads, bool by_lines) {
    const size_t tile = greatest(self->tile, 1);
    self->threads = threads;
    self->rows = self->images * divide_up(self->y.output_size, tile) * divide_up(self->x.output_size, tile);
    if (self->is_line) self->rows = self->images * self->y.output_size * tiles_in_line(self);
    self->left_stride = left_stride_of(self);
    self->sums_stride = padded(self->epilogue.channels, LANES);
    const size_t left = left_row_bytes(self);
    const size_t sums = self->sums_stride * sizeof(float);
    choose_blocks(self, matrix_count(self) * (left + sums), by_lines);
    self->left_bytes = self->reads_in_place ? 0 : matrix_bytes(self->block_rows * left);
    self->sums_bytes = matrix_bytes(self->block_rows * sums);
    const size_t block_bytes = matrix_count(self) * (self->left_bytes + self->sums_bytes);
    self->thread_bytes = padded(spare_bytes(self), LINE_BYTES) + (self->shares_blocks ? 0 : block_bytes);
    self->scratch_bytes = threads * self->thread_bytes + (self->shares_blocks ? block_bytes : 0);
}
