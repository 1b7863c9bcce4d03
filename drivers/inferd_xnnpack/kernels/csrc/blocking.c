// Cuts a dense layer's weights into pieces and its rows into blocks that stay in a core's caches, and lays those out.
#include "layer.h"

enum {
    // A piece of the weights stays in the nearest cache. Halves are summed in shorter pieces, which round less.
    PIECE_WORDS = IS_HALF ? 128 : 24576 / (PANEL_VECTORS * sizeof(reals)),
    // These sizes count a block's inputs and sums together. A block within a line of pixels is smaller, since the
    // layers that are fused with it need room too.
    BLOCK_BYTES = 96 << 10,
    SHARED_BLOCK_BYTES = 4 << 20,
    LINE_BLOCK_BYTES = BLOCK_BYTES / 2,
    // Each block reads all the weights. Past this size they miss the cache, and a block needs more rows to pay.
    CACHED_WEIGHT_BYTES = 256 << 10,
    BLOCK_BYTES_FOR_UNCACHED_WEIGHTS = 384 << 10,
    ROWS_FOR_UNCACHED_WEIGHTS = 48,
    LARGE_WEIGHT_BYTES = 3 << 20,
    MIN_BLOCK_ROWS = 12,
    MIN_BLOCK_TILES = 24,
    BLOCKS_PER_THREAD = 2,
    // With shorter runs, loading their pointers would take as long as multiplying.
    MIN_RUN_WORDS = 8,
};

static bool can_read_in_place(const layer *self) {
    const arithmetic kind = arithmetic_of(self);
    if (self->is_planar || self->is_gated || kind == OF_INT16) return false;
    if (kind == OF_REALS ? reads_bytes(self) : !reads_bytes(self) || self->input.sign_flip != DOT_BIAS) return false;
    const size_t tap_bytes = self->channels * element_bytes(self);
    return self->x.kernel == 1 || (tap_bytes % WORD_BYTES == 0 && tap_bytes >= MIN_RUN_WORDS * WORD_BYTES);
}

static void plan_runs(layer *self) {
    size_t run_length = self->channels;
    self->reads_in_place = !self->tile && can_read_in_place(self);
    self->run_count = self->tile ? 1 : self->y.kernel;
    if (self->is_line) run_length *= divide_up(self->x.kernel, 3);
    else if (self->reads_in_place) self->run_count *= self->x.kernel;
    else if (!self->tile) run_length *= self->x.kernel;
    self->run_words = divide_up(run_length * element_bytes(self), WORD_BYTES);
    self->has_row_terms = self->has_weight_zero_points || !reads_bytes(self);
    const size_t most_runs = max_size(1, PIECE_WORDS / self->run_words);
    self->piece_runs = divide_up(self->run_count, divide_up(self->run_count, most_runs));
    self->piece_words = round_up(divide_up(self->run_words, divide_up(self->run_words, PIECE_WORDS)), REALS);
}

// All threads get as many blocks, and the last block is not a small one.
static size_t even_block(size_t rows, size_t target_rows, size_t threads) {
    const size_t rows_per_round = target_rows * threads;
    const size_t blocks = max_size(1, (rows + rows_per_round / 2) / rows_per_round) * threads;
    return max_size(1, divide_up(rows, blocks));
}

static bool has_uncached_weights(const layer *self) {
    return all_weights_bytes(self) > CACHED_WEIGHT_BYTES;
}

// A tile takes many times the room of a pixel, so only very large weights are worth a block that leaves the cache.
static size_t min_block_rows(const layer *self) {
    if (self->tile) return all_weights_bytes(self) > LARGE_WEIGHT_BYTES ? ROWS_FOR_UNCACHED_WEIGHTS : MIN_BLOCK_TILES;
    return has_uncached_weights(self) ? ROWS_FOR_UNCACHED_WEIGHTS : MIN_BLOCK_ROWS;
}

// Threads that share a block each read all its rows, and only a part of the weights.
static bool should_share_blocks(const layer *self) {
    if (self->tile) return self->rows < min_block_rows(self) * BLOCKS_PER_THREAD * self->threads;
    const size_t panels = panel_count(self);
    const bool are_even = panels % self->threads == 0 || panels >= 4 * self->threads;
    const size_t input_bytes = self->images * self->y.size * self->x.size * self->channels * element_bytes(self);
    if (self->rows < MIN_BLOCK_ROWS * self->threads) return true;
    return self->threads > 1 && are_even && self->weights_bytes > 2 * input_bytes;
}

static void choose_blocks(layer *self, size_t row_bytes, bool by_lines) {
    const bool are_uncached = has_uncached_weights(self);
    self->shares_blocks = !by_lines && should_share_blocks(self);
    size_t block_bytes = are_uncached && !self->tile ? BLOCK_BYTES_FOR_UNCACHED_WEIGHTS : BLOCK_BYTES;
    if (by_lines) block_bytes = LINE_BLOCK_BYTES;
    else if (self->shares_blocks && self->tile) block_bytes = SHARED_BLOCK_BYTES;
    const size_t threads = by_lines || self->shares_blocks ? 1 : self->threads;
    const size_t rows = by_lines ? self->line_pixels : self->rows;
    self->block_rows = even_block(rows, max_size(min_block_rows(self), block_bytes / row_bytes), threads);
}

// A matrix takes an odd number of cache lines, so that the matrices do not compete for the same sets.
static size_t matrix_bytes(size_t size) { return round_up(size, 2 * CACHE_LINE_BYTES) + CACHE_LINE_BYTES; }

static void plan_direct(layer *self, bool by_lines) {
    self->rows = self->images * self->y.output_size * self->x.output_size;
    const size_t read_pixels = self->y.kernel * min_size(self->x.kernel, self->x.stride);
    const size_t sums = PANEL_VECTORS * sizeof(reals);
    const size_t pointers = self->run_count * sizeof(char *);
    choose_blocks(self, read_pixels * self->channels * element_bytes(self) + pointers + sums, by_lines);
    self->left_bytes = self->reads_in_place ? 0 : matrix_bytes(self->block_rows * patch_bytes(self));
    self->sums_bytes = matrix_bytes(self->block_rows * sums);
    self->table_bytes = matrix_bytes(self->block_rows * (pointers + sizeof(row_terms)));
    self->thread_bytes = self->table_bytes + self->sums_bytes + self->left_bytes;
    self->shared_bytes = matrix_bytes(self->run_words * WORD_BYTES + sizeof(reals));
}

static void plan_tiles(layer *self) {
    const size_t tile = self->tile;
    self->rows = self->images * divide_up(self->y.output_size, tile) * divide_up(self->x.output_size, tile);
    if (self->is_line) self->rows = self->images * self->y.output_size * tiles_in_line(self);
    // Whole vectors are written, and a line's last one may begin at its last element.
    const size_t spill = self->is_line ? sizeof(reals) - WORD_BYTES : 0;
    self->left_row_bytes = round_up(self->run_words * WORD_BYTES + spill, sizeof(reals));
    const size_t sums = vector_count(&self->epilogue) * sizeof(reals);
    choose_blocks(self, matrix_count(self) * (self->left_row_bytes + sums), false);
    self->left_bytes = matrix_bytes(self->block_rows * self->left_row_bytes);
    self->sums_bytes = matrix_bytes(self->block_rows * sums);
    self->table_bytes = matrix_bytes(self->block_rows * sizeof(char *));
    const size_t block_bytes = self->table_bytes + matrix_count(self) * (self->left_bytes + self->sums_bytes);
    self->thread_bytes = self->shares_blocks ? 0 : block_bytes;
    self->shared_bytes = self->shares_blocks ? block_bytes : 0;
}

void plan_blocks(layer *self, size_t threads, bool by_lines) {
    self->threads = threads;
    plan_runs(self);
    if (self->tile) plan_tiles(self);
    else plan_direct(self, by_lines);
}
