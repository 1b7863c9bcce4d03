// Cuts a dense layer's rows into blocks that stay in a core's cache, and lays out their matrices.
#include "kernels.h"

enum {
    // These sizes count a block's left matrices and sums together. A block within a line of pixels is smaller, since
    // the layers that are fused with it need room too.
    PRIVATE_BLOCK_BYTES = 96 << 10,
    SHARED_BLOCK_BYTES = 4 << 20,
    LINE_BLOCK_BYTES = PRIVATE_BLOCK_BYTES / 2,
    // Each block reads all the weights. Past this size they miss the cache, and a block needs more rows to pay.
    CACHED_WEIGHT_BYTES = 256 << 10,
    ROWS_FOR_UNCACHED_WEIGHTS = 48,
    ROW_MULTIPLE = 12,  // This is two tiles of the GEMM.
    BLOCKS_PER_THREAD = 2,
};

// All threads get as many blocks, and the last block is not a small one.
static size_t even_block(size_t rows, size_t target_rows, size_t threads) {
    const size_t rows_per_round = target_rows * threads;
    const size_t blocks = max_size(1, (rows + rows_per_round / 2) / rows_per_round) * threads;
    return max_size(1, min_size(rows, divide_up(rows, blocks * ROW_MULTIPLE) * ROW_MULTIPLE));
}

static void choose_blocks(layer *self, size_t row_bytes, bool by_lines) {
    const bool are_uncached = matrix_count(self) * self->weights_bytes > CACHED_WEIGHT_BYTES;
    const size_t min_rows = are_uncached ? ROWS_FOR_UNCACHED_WEIGHTS : ROW_MULTIPLE;
    const size_t wanted = BLOCKS_PER_THREAD * self->threads;
    self->shares_blocks = !by_lines && self->rows < min_rows * wanted;
    if (by_lines) {
        self->block_rows = even_block(self->x.output_size, max_size(ROW_MULTIPLE, LINE_BLOCK_BYTES / row_bytes), 1);
    } else if (self->shares_blocks) {
        self->block_rows = even_block(self->rows, max_size(min_rows, SHARED_BLOCK_BYTES / row_bytes), 1);
    } else {
        const size_t target_rows = max_size(min_rows, min_size(PRIVATE_BLOCK_BYTES / row_bytes, self->rows / wanted));
        self->block_rows = even_block(self->rows, target_rows, self->threads);
    }
}

// Whole vectors are written, and a patch's last one may begin at its last element.
static size_t left_stride_of(const layer *self) {
    const size_t vector = LANES * sizeof(float) / self->element_bytes;
    if (self->reads_in_place) return depth_of(self);
    if (self->is_line) return round_up(matrix_depth(self) + vector - 1, LANES);
    if (self->tile) return round_up(self->channels, vector);
    if (self->element_bytes == 1) return round_up(depth_of(self) + vector - 1 + sizeof(row_terms), vector);
    return round_up(depth_of(self) + vector - 1, LANES);
}

// A matrix takes an odd number of cache lines, so that the matrices do not compete for the same sets.
static size_t matrix_bytes(size_t size) { return round_up(size, 2 * CACHE_LINE_BYTES) + CACHE_LINE_BYTES; }

void plan_blocks(layer *self, size_t threads, bool by_lines) {
    const size_t tile = max_size(self->tile, 1);
    self->threads = threads;
    self->rows = self->images * divide_up(self->y.output_size, tile) * divide_up(self->x.output_size, tile);
    if (self->is_line) self->rows = self->images * self->y.output_size * tiles_in_line(self);
    self->left_stride = left_stride_of(self);
    self->sums_stride = round_up(self->epilogue.channels, LANES);
    const size_t left = left_row_bytes(self);
    const size_t sums = self->sums_stride * sizeof(float);
    choose_blocks(self, matrix_count(self) * (left + sums), by_lines);
    self->left_bytes = self->reads_in_place ? 0 : matrix_bytes(self->block_rows * left);
    self->sums_bytes = matrix_bytes(self->block_rows * sums);
    const size_t block_bytes = matrix_count(self) * (self->left_bytes + self->sums_bytes);
    self->thread_bytes = round_up(spare_bytes(self), CACHE_LINE_BYTES) + (self->shares_blocks ? 0 : block_bytes);
    self->scratch_bytes = threads * self->thread_bytes + (self->shares_blocks ? block_bytes : 0);
}
