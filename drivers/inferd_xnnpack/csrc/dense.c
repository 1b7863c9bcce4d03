// A dense layer as matrix products, a block of rows at a time: gather, multiply, scatter.
#include "glue.h"

typedef struct {
    const layer *layer;
    span rows;
    char *left, *sums;
    size_t tasks;
} block;

static size_t matrix_count(const layer *self) { return self->tile ? (self->tile + 2) * (self->tile + 2) : 1; }
static size_t panel_count(const layer *self) { return divide_up(self->epilogue.channels, PANEL_VECTORS * LANES); }
static char *scratch_of(const layer *self, size_t thread) { return self->scratch + thread * self->thread_bytes; }
static size_t spare_bytes(const layer *self) { return self->tile * self->tile * self->sums_stride * sizeof(float); }

static block block_at(const layer *self, span rows, char *memory) {
    return (block){self, rows, memory, memory + matrix_count(self) * self->left_bytes, 1};
}

// A pointwise layer of floats has its left matrix in the input as it is.
static bool reads_in_place(const layer *self) { return !self->left_bytes; }

static void gather(void *context, size_t thread, size_t task) {
    (void)thread;
    const block *work = context;
    const layer *self = work->layer;
    span part = share_of(work->rows.count, work->tasks, task);
    char *left = work->left + part.first * left_row_bytes(self);
    (self->tile ? gather_tiles : gather_patches)(self, (span){work->rows.first + part.first, part.count}, left);
}

// A task has some of the panels of all the matrices.
static void multiply(void *context, size_t thread, size_t task) {
    (void)thread;
    const block *work = context;
    const layer *self = work->layer;
    const char *left = work->left;
    if (reads_in_place(self)) left = (const char *)self->input.data + work->rows.first * left_row_bytes(self);
    const size_t count = panel_count(self);
    span own = share_of(matrix_count(self) * count, work->tasks, task);
    for (size_t at = own.first, end = at + own.count; at < end; at += count - at % count) {
        size_t matrix = at / count;
        multiply_panels(self, self->weights + matrix * self->weights_bytes, left + matrix * self->left_bytes,
                        (float *)(work->sums + matrix * self->sums_bytes), work->rows,
                        (span){at % count, least(count - at % count, end - at)});
    }
}

static void scatter(void *context, size_t thread, size_t task) {
    const block *work = context;
    const layer *self = work->layer;
    span part = share_of(work->rows.count, work->tasks, task), rows = {work->rows.first + part.first, part.count};
    const char *sums = work->sums + part.first * self->sums_stride * sizeof(float);
    if (self->tile) scatter_tiles(self, rows, sums, (float *)scratch_of(self, thread));
    else finish_pixels(&self->epilogue, (const float *)sums, self->sums_stride, rows);
}

static span rows_of_block(const layer *self, size_t index) {
    size_t first = index * self->block_rows;
    return (span){first, least(self->block_rows, self->rows - first)};
}

void run_dense_rows(const layer *self, size_t thread, span rows) {
    for (size_t first = rows.first, end = first + rows.count; first < end; first += self->block_rows) {
        span part = {first, least(self->block_rows, end - first)};
        block work = block_at(self, part, scratch_of(self, thread) + spare_bytes(self));
        if (!reads_in_place(self)) gather(&work, thread, 0);
        multiply(&work, thread, 0);
        if (!product_finishes(self)) scatter(&work, thread, 0);
    }
}

static void run_own_block(void *self, size_t thread, size_t index) {
    run_dense_rows(self, thread, rows_of_block(self, index));
}

static void spread_step(void *pool, task_function *step, block *work, size_t items) {
    work->tasks = task_count(pool, items);
    spread(pool, step, work, work->tasks);
}

static void run_shared_block(const layer *self, size_t index, void *pool) {
    block work = block_at(self, rows_of_block(self, index), scratch_of(self, self->threads));
    if (!reads_in_place(self)) spread_step(pool, gather, &work, work.rows.count);
    spread_step(pool, multiply, &work, matrix_count(self) * panel_count(self));
    if (!product_finishes(self)) spread_step(pool, scatter, &work, work.rows.count);
}

int run_dense(void *context, void *pool) {
    const layer *self = context;
    size_t blocks = divide_up(self->rows, self->block_rows);
    if (!self->shares_blocks) spread(pool, run_own_block, context, blocks);
    else for (size_t i = 0; i < blocks; i++) run_shared_block(self, i, pool);
    return 0;
}
