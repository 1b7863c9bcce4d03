// A fully connected layer whose weights are read in 16, 8 or 4 bits, so that one row takes the time of reading those.
//
// With a quantised input it sums each block in integers, exactly. With floats it decodes the weights as it goes.
#include "linear.h"
#include "tile.h"

// A task has up to so many rows, which stay in the cache while its panels pass by.
enum { TASK_ROWS = 96, PIECE_DEPTH = 16384 / (4 * PANEL) };
// With one tile of rows, the weights are fetched so far ahead.
enum { PREFETCH_BYTES = 2048 };
// So many words of nibbles can be summed in 16 bits.
enum { SHORT_WORDS = 4, NIBBLE_ROWS = HAS_INT8_DOT ? TILE_ROWS / 2 : 4 };

typedef int32_t word __attribute__((aligned(1), may_alias));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

typedef struct {
    quantized_linear layer;
    quantized_rows input;
    char *scratch;
    size_t blocks;
    size_t words, scale_bytes, header_bytes;  // These are the sizes of one block.
    size_t panel_bytes;
    size_t panels, panel_tasks, row_tasks;
} job;

#define EACH_VECTOR UNROLLED (int vector = 0; vector < PANEL_VECTORS; vector++)
#define EACH_ROW UNROLLED (int row = 0; row < rows; row++)

INLINE floats scales_of(const job *work, const char *block, int vector) {
    if (!work->layer.has_bfloat16_scales) return ((const floats *)block)[vector];
    return (floats)(widen_shorts((const uint16_t *)block + vector * LANES) << 16);
}

INLINE ints zero_points_of(const job *work, const char *block, int vector) {
    if (!work->layer.has_zero_points) return work->layer.zero_point - (ints){0};
    return widen_few((const uint8_t *)block + work->scale_bytes + vector * LANES);
}

INLINE ints splat_word(const char *at) { return *(const word *)at - (ints){0}; }

INLINE ints add_shorts(ints sums, shorts pairs) { return dot_int16(sums, (ints)pairs, 0x10001 - (ints){0}); }

// Keeps a sum in its register. GCC would else reorder the additions, until the products no longer fit the registers.
#if defined(__x86_64__)
#define KEEP_IN_REGISTER(sum) __asm__("" : "+v"(sum))
#else
#define KEEP_IN_REGISTER(sum) __asm__("" : "+w"(sum))
#endif

typedef struct {
    const char *left;
    size_t row_bytes;
    const ints *weights;
    const char *prefetch;  // This address moves on by its stride at each word.
    size_t prefetch_stride;
} cursor;

INLINE void next_word(cursor *at, size_t left_bytes) {
    for (size_t line = 0; line < PANEL * sizeof(word); line += CACHE_LINE_BYTES)
        __builtin_prefetch(at->prefetch + line, 0, 2);
    at->prefetch += at->prefetch_stride;
    at->left += left_bytes;
    at->weights += PANEL_VECTORS;
}

INLINE void add_bytes(cursor *at, size_t words, ints sums[][PANEL_VECTORS], int rows) {
    for (size_t i = 0; i < words; i++, next_word(at, HAS_INT8_DOT ? 4 : 8))
        UNROLLED (int half = 0; half < (HAS_INT8_DOT ? 1 : 2); half++) {
            ints weights[PANEL_VECTORS];
            EACH_VECTOR {
                const unsigned_shorts both = (unsigned_shorts)at->weights[vector];
                if (HAS_INT8_DOT) weights[vector] = (ints)(both ^ (DOT_BIAS * 0x101));
                else if (half) weights[vector] = (ints)(both >> 8);
                else weights[vector] = (ints)(both & 255);
            }
            EACH_ROW {
                const ints inputs = splat_word(at->left + row * at->row_bytes + 4 * half);
                EACH_VECTOR {
                    sums[row][vector] =
                        (HAS_INT8_DOT ? dot_int8 : dot_int16)(sums[row][vector], weights[vector], inputs);
                    KEEP_IN_REGISTER(sums[row][vector]);
                }
            }
        }
}

INLINE void add_small_bytes(cursor *at, size_t words, size_t initial_offset, ints sums[][PANEL_VECTORS], int rows) {
    for (size_t i = 0; i < words; i += 2, next_word(at, 4), next_word(at, 4))
        EACH_ROW {
            const char *left = at->left + row * at->row_bytes;
            shorts partial[PANEL_VECTORS];
            EACH_VECTOR partial[vector] = (shorts)splat_word(left + initial_offset);
            UNROLLED (int half = 0; half < 2; half++)
                EACH_VECTOR {
                    const ints weights = at->weights[half * PANEL_VECTORS + vector];
                    partial[vector] = dot_small_int8(partial[vector], weights, splat_word(left + 4 * half));
                }
            EACH_VECTOR {
                sums[row][vector] = add_shorts(sums[row][vector], partial[vector]);
                KEEP_IN_REGISTER(sums[row][vector]);
            }
        }
}

// This takes at most `SHORT_WORDS` words.
INLINE void add_nibbles(cursor *at, size_t words, ints sums[][PANEL_VECTORS], int rows) {
    shorts partial[TILE_ROWS][PANEL_VECTORS];
    EACH_ROW EACH_VECTOR partial[row][vector] = (shorts){0};
    UNROLLED (size_t i = 0; i < words; i++, next_word(at, 8))
        UNROLLED (int half = 0; half < 2; half++) {
            ints weights[PANEL_VECTORS];
            EACH_VECTOR weights[vector] = at->weights[vector] >> 4 * half & 0x0f0f0f0f;
            EACH_ROW {
                const ints inputs = splat_word(at->left + row * at->row_bytes + 4 * half);
                EACH_VECTOR {
                    if (HAS_INT8_DOT) {
                        sums[row][vector] = dot_int8(sums[row][vector], weights[vector], inputs);
                    } else {
                        partial[row][vector] = dot_small_int8(partial[row][vector], weights[vector], inputs);
                        KEEP_IN_REGISTER(partial[row][vector]);
                    }
                }
            }
        }
    if (!HAS_INT8_DOT) EACH_ROW EACH_VECTOR sums[row][vector] = add_shorts(sums[row][vector], partial[row][vector]);
}

INLINE void run_epilogue(const job *work, floats sums, size_t row, size_t channel) {
    const epilogue *post_ops = &work->layer.epilogue;
    if (channel >= post_ops->channels) return;
    floats y = clamp(sums + load((const float *)post_ops->bias + channel), splat(post_ops->low), splat(post_ops->high));
    if (post_ops->residual.data) {
        y += load((const float *)post_ops->residual.data + row * post_ops->residual.stride + channel);
        y = clamp(y, splat(post_ops->sum_low), splat(post_ops->sum_high));
    }
    float *to = (float *)post_ops->output.data + row * post_ops->output.stride + channel;
    store_partial(to, y, min_size(LANES, post_ops->channels - channel));
}

// This says how the blocks of a layer are summed. Callers pass it as a constant.
typedef enum { BYTES, SMALL_BYTES, NIBBLES, SHORT_NIBBLES } block_kind;

INLINE void multiply_quantized_tile(
    const job *work, size_t panel, size_t first_row, cursor *at, block_kind kind, int rows) {
    const floats *column_sums = (const floats *)(work->layer.weights + panel * work->panel_bytes);
    at->left = work->input.data + first_row * at->row_bytes;
    at->weights = (const ints *)(column_sums + PANEL_VECTORS);
    const char *terms = at->left + work->input.terms_offset;
#define TERMS ((const block_terms *)(terms + row * at->row_bytes))
    floats totals[TILE_ROWS][PANEL_VECTORS];
    EACH_ROW EACH_VECTOR totals[row][vector] = TERMS->offset * column_sums[vector];
    for (size_t block = 0; block < work->blocks; block++, terms += sizeof(block_terms)) {
        const char *header = (const char *)at->weights;
        at->weights = (const ints *)(header + work->header_bytes);
        __builtin_prefetch(at->prefetch, 0, 2);
        at->prefetch += work->header_bytes * at->prefetch_stride / (PANEL * sizeof(word));
        ints sums[TILE_ROWS][PANEL_VECTORS];
        EACH_ROW EACH_VECTOR sums[row][vector] = (ints){0};
        if (kind == BYTES) add_bytes(at, work->words, sums, rows);
        else if (kind == SMALL_BYTES) add_small_bytes(at, work->words, work->input.initial_offset, sums, rows);
        else if (kind == SHORT_NIBBLES) add_nibbles(at, SHORT_WORDS, sums, rows);
        else
            for (size_t remaining = work->words, count; remaining; remaining -= count) {
                count = remaining >= SHORT_WORDS ? SHORT_WORDS : 1;
                if (count == 1) add_nibbles(at, 1, sums, rows);
                else add_nibbles(at, SHORT_WORDS, sums, rows);
            }
        const bool has_zero_points = (kind == BYTES || kind == NIBBLES) && work->layer.has_zero_points;
        EACH_VECTOR {
            const floats scales = scales_of(work, header, vector);
            const ints zero_points = zero_points_of(work, header, vector) - weight_bias(&work->layer);
            EACH_ROW {
                if (has_zero_points) sums[row][vector] -= zero_points * TERMS->total;
                else if (kind != SMALL_BYTES) sums[row][vector] += TERMS->correction;
                totals[row][vector] += to_floats(sums[row][vector]) * (scales * TERMS->scale);
            }
        }
    }
    for (int row = 0; row < rows; row++)
        EACH_VECTOR run_epilogue(work, totals[row][vector], first_row + row, panel * PANEL + vector * LANES);
}

INLINE void multiply_quantized_rows(const job *work, size_t panel, span rows, block_kind kind) {
    const int height = kind == BYTES ? TILE_ROWS : NIBBLE_ROWS;
    const size_t tiles = divide_up(rows.count, height);
    // Several tiles share the fetching of the next panel. Past the last one there may be no page, which is slow.
    const size_t next_panel = panel + 1 < work->panels ? panel + 1 : 0;
    const size_t prefetch = tiles > 1 ? next_panel * work->panel_bytes : panel * work->panel_bytes + PREFETCH_BYTES;
    cursor at = {
        .row_bytes = work->input.row_bytes,
        .prefetch = work->layer.weights + prefetch,
        .prefetch_stride = divide_up(PANEL * sizeof(word), tiles),
    };
#define TILES_OF(height) \
    for (; rows.count >= (size_t)(height); rows.first += height, rows.count -= height) \
        multiply_quantized_tile(work, panel, rows.first, &at, kind, height);
    TILES_OF(height)
    if (height > 4) TILES_OF(4)
    TILES_OF(2)
    TILES_OF(1)
}

// Each kind has a function of its own, in which it has all registers.
#define DEFINE_KIND(name, kind) \
    __attribute__((noinline)) static void name(const job *work, size_t panel, span rows) { \
        multiply_quantized_rows(work, panel, rows, kind); \
    }

DEFINE_KIND(multiply_bytes, BYTES)
DEFINE_KIND(multiply_small_bytes, SMALL_BYTES)
DEFINE_KIND(multiply_nibbles, NIBBLES)
DEFINE_KIND(multiply_short_nibbles, SHORT_NIBBLES)

// Returns weight `index` of each word, less its zero point.
INLINE floats decoded(ints words, int index, ints zero_points, bool in_nibbles) {
    const int nibble_shift = 8 * (index % 4) + index / 4 * 4;
    const ints weights = in_nibbles ? words >> nibble_shift & 15 : words >> 8 * index & 255;
    return to_floats(weights - zero_points);
}

// `x` has zeros up to the end of the last block.
INLINE void multiply_float_row(const job *work, size_t panel, const float *x, bool in_nibbles) {
    const char *block = work->layer.weights + panel * work->panel_bytes + PANEL * sizeof(float);
    const int per_word = in_nibbles ? 8 : 4;
    floats totals[PANEL_VECTORS] = {0};
    for (size_t remaining = work->blocks; remaining; remaining--) {
        const ints *words = (const ints *)(block + work->header_bytes);
        floats sums[2][PANEL_VECTORS] = {0};
        ints zero_points[PANEL_VECTORS];
        EACH_VECTOR zero_points[vector] = zero_points_of(work, block, vector);
        for (size_t i = 0; i < work->words; i++, words += PANEL_VECTORS, x += per_word) {
            __builtin_prefetch((const char *)words + PREFETCH_BYTES, 0, 2);
            UNROLLED (int k = 0; k < per_word; k++)
                EACH_VECTOR
                    sums[k % 2][vector] += x[k] * decoded(words[vector], k, zero_points[vector], in_nibbles);
        }
        EACH_VECTOR totals[vector] += (sums[0][vector] + sums[1][vector]) * scales_of(work, block, vector);
        block = (const char *)words;
    }
    EACH_VECTOR run_epilogue(work, totals[vector], 0, panel * PANEL + vector * LANES);
}

INLINE void finish_rows(const job *work, size_t panel, span rows, const floats *sums) {
    for (size_t row = 0; row < rows.count; row++)
        EACH_VECTOR
            run_epilogue(work, sums[row * PANEL_VECTORS + vector], rows.first + row, panel * PANEL + vector * LANES);
}

// Decodes a piece of the panel at a time, which then serves all rows from the nearest cache.
INLINE void multiply_float_rows(const job *work, size_t panel, span rows, floats *sums, bool in_nibbles) {
    const quantized_linear *self = &work->layer;
    const char *block = self->weights + panel * work->panel_bytes + PANEL * sizeof(float);
    const int per_word = in_nibbles ? 8 : 4;
    floats piece[PIECE_DEPTH * PANEL_VECTORS];
    size_t in_block = 0;
    for (size_t first = 0; first < self->depth; first += PIECE_DEPTH) {
        const size_t depth = min_size(PIECE_DEPTH, self->depth - first);
        for (size_t i = 0; i < depth; i += per_word) {
            const ints *words = (const ints *)(block + work->header_bytes) + in_block * PANEL_VECTORS;
            EACH_VECTOR {
                const floats scales = scales_of(work, block, vector);
                const ints zero_points = zero_points_of(work, block, vector);
                UNROLLED (int k = 0; k < per_word; k++)
                    piece[(i + k) * PANEL_VECTORS + vector] =
                        decoded(words[vector], k, zero_points, in_nibbles) * scales;
            }
            if (++in_block < work->words) continue;
            in_block = 0;
            block = (const char *)(words + PANEL_VECTORS);
        }
        const matrix left = {self->input + rows.first * self->depth + first, self->depth, 1};
        multiply_panel(left, piece, sums, rows.count, depth, first > 0, PANEL_VECTORS);
    }
    finish_rows(work, panel, rows, sums);
}

INLINE floats widened(const uint16_t *weights, bool are_halves) {
    return are_halves ? widen_halves(weights) : (floats)(widen_shorts(weights) << 16);
}

// So many panels are read at a time, which keeps more reads in flight.
enum { STREAMS = 4 };

INLINE void multiply_short_streams(const job *work, size_t panel, int panels, bool are_halves) {
    const quantized_linear *self = &work->layer;
    const uint16_t *weights = (const uint16_t *)(self->weights + panel * work->panel_bytes);
    floats sums[STREAMS][PANEL_VECTORS] = {0};
    for (size_t i = 0; i < self->depth; i++, weights += PANEL)
        UNROLLED (int stream = 0; stream < panels; stream++)
            EACH_VECTOR
                sums[stream][vector] +=
                    self->input[i] * widened(weights + stream * self->depth * PANEL + vector * LANES, are_halves);
    for (int stream = 0; stream < panels; stream++)
        EACH_VECTOR run_epilogue(work, sums[stream][vector], 0, (panel + stream) * PANEL + vector * LANES);
}

// Widens a piece of the panel at a time, which then serves all rows from the nearest cache.
INLINE void multiply_short_rows(const job *work, size_t panel, span rows, floats *sums, bool are_halves) {
    const quantized_linear *self = &work->layer;
    const uint16_t *weights = (const uint16_t *)(self->weights + panel * work->panel_bytes);
    floats piece[PIECE_DEPTH * PANEL_VECTORS];
    for (size_t first = 0; first < self->depth; first += PIECE_DEPTH) {
        const size_t depth = min_size(PIECE_DEPTH, self->depth - first);
        for (size_t i = 0; i < depth * PANEL_VECTORS; i++, weights += LANES) {
            __builtin_prefetch(weights + PIECE_DEPTH * PANEL, 0, 2);
            piece[i] = widened(weights, are_halves);
        }
        const matrix left = {self->input + rows.first * self->depth + first, self->depth, 1};
        multiply_panel(left, piece, sums, rows.count, depth, first > 0, PANEL_VECTORS);
    }
    finish_rows(work, panel, rows, sums);
}

INLINE void multiply_short_floats(const job *work, span panels, span rows, floats *sums, bool are_halves) {
    size_t panel = panels.first;
    const size_t end = panel + panels.count;
    if (work->layer.rows == 1) {
        for (; panel + STREAMS <= end; panel += STREAMS) multiply_short_streams(work, panel, STREAMS, are_halves);
        for (; panel < end; panel++) multiply_short_streams(work, panel, 1, are_halves);
    }
    for (; panel < end; panel++) multiply_short_rows(work, panel, rows, sums, are_halves);
}

enum { SUMS_BYTES = TASK_ROWS * PANEL * sizeof(float) };

static void multiply_floats(const job *work, size_t thread, size_t panel, span rows) {
    floats *sums = (floats *)(work->scratch + thread * SUMS_BYTES);
    const float *only_row = (const float *)work->scratch;
    if (work->layer.rows == 1 && has_nibbles(&work->layer)) multiply_float_row(work, panel, only_row, true);
    else if (work->layer.rows == 1) multiply_float_row(work, panel, only_row, false);
    else if (has_nibbles(&work->layer)) multiply_float_rows(work, panel, rows, sums, true);
    else multiply_float_rows(work, panel, rows, sums, false);
}

static void run_task(void *context, size_t thread, size_t task) {
    const job *work = context;
    const quantized_linear *self = &work->layer;
    const span panels = task_span(work->panels, work->panel_tasks, task % work->panel_tasks);
    const span rows = task_span(self->rows, work->row_tasks, task / work->panel_tasks);
    if (has_short_floats(self)) {
        floats *sums = (floats *)(work->scratch + thread * SUMS_BYTES);
        if (self->format == IN_HALVES) multiply_short_floats(work, panels, rows, sums, true);
        else multiply_short_floats(work, panels, rows, sums, false);
        return;
    }
    for (size_t panel = panels.first; panel < panels.first + panels.count; panel++)
        if (self->input_quantization == QUANTIZE_NONE) multiply_floats(work, thread, panel, rows);
        else if (sums_in_shorts(self)) multiply_small_bytes(work, panel, rows);
        else if (!has_nibbles(self)) multiply_bytes(work, panel, rows);
        else if (work->words == SHORT_WORDS && !self->has_zero_points) multiply_short_nibbles(work, panel, rows);
        else multiply_nibbles(work, panel, rows);
}

static job job_of(const quantized_linear *self, char *scratch) {
    job work = {*self, .scratch = scratch, .blocks = divide_up(self->depth, self->block)};
    work.words = self->block / (has_nibbles(self) ? 8 : 4);
    work.scale_bytes = PANEL * (self->has_bfloat16_scales ? 2 : 4);
    work.header_bytes = work.scale_bytes + PANEL * self->has_zero_points;
    work.panel_bytes = PANEL * sizeof(float) + work.blocks * (work.header_bytes + work.words * PANEL * sizeof(word));
    if (has_short_floats(self)) work.panel_bytes = self->depth * PANEL * sizeof(uint16_t);
    work.panels = divide_up(self->epilogue.channels, PANEL);
    work.row_tasks = divide_up(self->rows, TASK_ROWS);
    work.input.data = scratch;
    work.input.initial_offset = round_up((work.blocks * self->block + LANES) * input_element_bytes(self), sizeof(ints));
    work.input.terms_offset = work.input.initial_offset * (1 + sums_in_shorts(self));
    work.input.row_bytes = round_up(work.input.terms_offset + work.blocks * sizeof(block_terms), CACHE_LINE_BYTES);
    return work;
}

int resize_quantized_linear(void *context, environment *env) {
    const quantized_linear *self = context;
    const job work = job_of(self, NULL);
    if (self->input_quantization != QUANTIZE_NONE) need_scratch(env, self->rows * work.input.row_bytes);
    else need_scratch(env, max_size(env->threads * SUMS_BYTES, work.blocks * self->block * sizeof(float)));
    return 0;
}

int run_quantized_linear(void *context, environment *env) {
    const quantized_linear *self = context;
    job work = job_of(self, env->scratch);
    if (self->input_quantization != QUANTIZE_NONE) {
        quantize_input(self, work.input, env);
    } else if (self->rows == 1 && !has_short_floats(self)) {
        memset(work.scratch, 0, work.blocks * self->block * sizeof(float));
        memcpy(work.scratch, self->input, self->depth * sizeof(float));
    }
    void *pool = pool_for(env, divide_up(self->rows, LANES) * work.panels * work.panel_bytes);
    work.panel_tasks = task_count(pool, work.panels);
    parallelize(pool, run_task, &work, work.row_tasks * work.panel_tasks);
    return 0;
}
