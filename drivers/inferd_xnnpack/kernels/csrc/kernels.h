// What the kernels' files share.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "interface.h"

// These come from pthreadpool. A null pool is the calling thread.
typedef void task_function(void *context, size_t thread, size_t index);
void pthreadpool_parallelize_1d_with_thread(void *pool, task_function *, void *context, size_t count, uint32_t flags);
size_t pthreadpool_get_threads_count(void *pool);
#pragma GCC visibility pop

#include "vectors.h"

enum { FLUSH_DENORMALS = 1, CACHE_LINE_BYTES = 64, PANEL = PANEL_VECTORS * LANES };

INLINE void parallelize(void *pool, task_function *task, void *context, size_t count) {
    pthreadpool_parallelize_1d_with_thread(pool, task, context, count, FLUSH_DENORMALS);
}

// With less work than this, in additions, waking other threads costs more than they save.
enum { MIN_WORK_FOR_THREADS = 32768 };

INLINE void *pool_for(const environment *env, size_t work) { return work < MIN_WORK_FOR_THREADS ? NULL : env->pool; }

INLINE void need_scratch(environment *env, size_t size) {
    env->scratch_bytes = max_size(env->scratch_bytes, round_up(size, CACHE_LINE_BYTES));
}

INLINE int reject(environment *env, int64_t value, int64_t size) {
    env->rejected_value = value;
    env->rejected_size = size;
    return REJECTED;
}

// Keeps bytes of state that are about to be overwritten, for `undo_run`.
void journal(environment *, char *place, size_t size);
INLINE size_t journal_entry_bytes(size_t size) { return round_up(size, sizeof(size_t)) + 2 * sizeof(size_t); }

// Returns how many tasks to cut the items into. A thread gets several, so that a slow core holds up little.
INLINE size_t task_count(void *pool, size_t items) {
    size_t threads = pthreadpool_get_threads_count(pool);
    return min_size(items, threads > 1 ? 4 * threads : 1);
}

typedef struct { size_t first, count; } span;

INLINE span task_span(size_t items, size_t tasks, size_t task) {
    size_t first = items * task / tasks;
    return (span){first, items * (task + 1) / tasks - first};
}

// Returns where a tap of an output lies in the input. In the padding, on either side, that is `size` or more.
INLINE size_t tap_position(const axis *along, size_t output, size_t tap) {
    return output * along->stride + tap * along->dilation - along->pad_before;
}

INLINE size_t depth_of(const layer *self) { return self->y.kernel * self->x.kernel * self->channels; }
INLINE size_t left_row_bytes(const layer *self) { return self->left_stride * self->element_bytes; }

// Winograd's algorithm has one matrix for each position of an input tile, and im2col has one in all.
INLINE size_t matrix_count(const layer *self) {
    return self->tile ? (self->tile + 2) * (self->is_line ? 1 : self->tile + 2) : 1;
}

// Returns the length of a row of a left matrix.
INLINE size_t matrix_depth(const layer *self) {
    return self->tile ? self->channels * (self->is_line ? divide_up(self->x.kernel, 3) : 1) : depth_of(self);
}

INLINE size_t tiles_in_line(const layer *self) {
    return divide_up(self->x.output_size, self->tile * self->x.dilation) * self->x.dilation;
}

INLINE size_t spare_bytes(const layer *self) { return self->tile * self->tile * self->sums_stride * sizeof(float); }

// A left row of bytes ends with its zero point and its sum, which correct the products for the zero points.
typedef struct { int32_t zero_point, total; } row_terms;

INLINE row_terms *terms_of(const layer *self, const char *row) { return (row_terms *)(row + left_row_bytes(self)) - 1; }

#include "epilogue.h"

// Whether the GEMM writes the output, so that no sums are left to scatter.
INLINE bool gemm_applies_epilogue(const layer *self) {
    return self->element_bytes == sizeof(float) && !self->tile && fits_registers(&self->epilogue);
}

// Fills in how a dense layer is cut into blocks. A layer that works by lines never shares them.
void plan_blocks(layer *, size_t threads, bool by_lines);
// Runs on the calling thread. The layer must share no blocks.
void run_dense_rows(const layer *, size_t thread, span rows);
void im2col(const layer *, span rows, char *left);
void winograd_input(const layer *, span rows, char *left);
void winograd_line_input(const layer *, span rows, char *left);
void winograd_line_output(const layer *, span rows, const char *sums);
// `spare` has room for the sums of one tile.
void winograd_output(const layer *, span rows, const char *sums, float *spare);
void multiply_panels(const layer *, const char *weights, const char *left, float *sums, span rows, span panels);
