// A dense layer as matrix products, a block of rows at a time: gather, multiply, scatter.
#include "kernels.h"

typedef struct {
    const layer *layer;
    span rows;
    char *left, *sums;
    size_t tasks;
} block;

static size_t panel_count(const layer *self) { return divide_up(self->epilogue.channels, PANEL); }
static char *scratch_of(const layer *self, size_t thread) { return self->scratch + thread * self->thread_bytes; }

static block block_at(const layer *self, span rows, char *memory) {
    return (block){self, rows, memory, memory + matrix_count(self) * self->left_bytes, 1};
}

static void gather(void *context, size_t thread, size_t task) {
    (void)thread;
    const block *work = context;
    const layer *self = work->layer;
    span part = share_of(work->rows.count, work->tasks, task);
    char *left = work->left + part.first * left_row_bytes(self);
    const span rows = {work->rows.first + part.first, part.count};
    if (self->is_line) gather_line_tiles(self, rows, left);
    else if (self->tile) gather_tiles(self, rows, left);
    else gather_patches(self, rows, left);
}

// A task has some of the panels of all the matrices.
static void multiply(void *context, size_t thread, size_t task) {
    (void)thread;
    const block *work = context;
    const layer *self = work->layer;
    const char *left = work->left;
    if (self->reads_in_place) left = (const char *)self->input.data + work->rows.first * left_row_bytes(self);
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
    if (self->is_line) scatter_line_tiles(self, rows, sums);
    else if (self->tile) scatter_tiles(self, rows, sums, (float *)scratch_of(self, thread));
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
        if (!self->reads_in_place) gather(&work, thread, 0);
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
    if (!self->reads_in_place) spread_step(pool, gather, &work, work.rows.count);
    spread_step(pool, multiply, &work, matrix_count(self) * panel_count(self));
    if (!product_finishes(self)) spread_step(pool, scatter, &work, work.rows.count);
}

int resize_dense(void *context, environment *shared) {
    layer *self = context;
    plan_blocks(self, shared->threads, false);
    need_scratch(shared, self->scratch_bytes);
    return 0;
}

int run_dense(void *context, environment *shared) {
    layer *self = context;
    self->scratch = shared->scratch;
    // A product of few rows is paced by reading its weights.
    void *pool = pool_for(shared, divide_up(self->rows, LANES) * depth_of(self) * self->epilogue.channels);
    const size_t blocks = divide_up(self->rows, self->block_rows);
    if (!self->shares_blocks) spread(pool, run_own_block, context, blocks);
    else for (size_t i = 0; i < blocks; i++) run_shared_block(self, i, pool);
    return 0;
}
