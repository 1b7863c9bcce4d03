// A dense layer as matrix products, a block of rows at a time. Each block goes through im2col or Winograd's input
// transform, then the GEMM, and then the output transform and the epilogue.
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

static void transform_input(void *context, size_t thread, size_t task) {
    (void)thread;
    const block *work = context;
    const layer *self = work->layer;
    span part = task_span(work->rows.count, work->tasks, task);
    char *left = work->left + part.first * left_row_bytes(self);
    const span rows = {work->rows.first + part.first, part.count};
    if (self->is_line) winograd_line_input(self, rows, left);
    else if (self->tile) winograd_input(self, rows, left);
    else im2col(self, rows, left);
}

// A task has some of the panels of all the matrices.
static void multiply(void *context, size_t thread, size_t task) {
    (void)thread;
    const block *work = context;
    const layer *self = work->layer;
    const char *left = work->left;
    if (self->reads_in_place) left = (const char *)self->input.data + work->rows.first * left_row_bytes(self);
    const size_t count = panel_count(self);
    span own = task_span(matrix_count(self) * count, work->tasks, task);
    for (size_t at = own.first, end = at + own.count; at < end; at += count - at % count) {
        size_t matrix = at / count;
        multiply_panels(self, self->weights + matrix * self->weights_bytes, left + matrix * self->left_bytes,
                        (float *)(work->sums + matrix * self->sums_bytes), work->rows,
                        (span){at % count, min_size(count - at % count, end - at)});
    }
}

static void transform_output(void *context, size_t thread, size_t task) {
    const block *work = context;
    const layer *self = work->layer;
    span part = task_span(work->rows.count, work->tasks, task);
    span rows = {work->rows.first + part.first, part.count};
    const char *sums = work->sums + part.first * self->sums_stride * sizeof(float);
    if (self->is_line) winograd_line_output(self, rows, sums);
    else if (self->tile) winograd_output(self, rows, sums, (float *)scratch_of(self, thread));
    else apply_epilogue(&self->epilogue, (const float *)sums, self->sums_stride, rows);
}

static span rows_of_block(const layer *self, size_t index) {
    size_t first = index * self->block_rows;
    return (span){first, min_size(self->block_rows, self->rows - first)};
}

void run_dense_rows(const layer *self, size_t thread, span rows) {
    for (size_t first = rows.first, end = first + rows.count; first < end; first += self->block_rows) {
        span part = {first, min_size(self->block_rows, end - first)};
        block work = block_at(self, part, scratch_of(self, thread) + spare_bytes(self));
        if (!self->reads_in_place) transform_input(&work, thread, 0);
        multiply(&work, thread, 0);
        if (!gemm_applies_epilogue(self)) transform_output(&work, thread, 0);
    }
}

static void run_private_block(void *self, size_t thread, size_t index) {
    run_dense_rows(self, thread, rows_of_block(self, index));
}

static void parallelize_phase(void *pool, task_function *phase, block *work, size_t items) {
    work->tasks = task_count(pool, items);
    parallelize(pool, phase, work, work->tasks);
}

static void run_shared_block(const layer *self, size_t index, void *pool) {
    block work = block_at(self, rows_of_block(self, index), scratch_of(self, self->threads));
    if (!self->reads_in_place) parallelize_phase(pool, transform_input, &work, work.rows.count);
    parallelize_phase(pool, multiply, &work, matrix_count(self) * panel_count(self));
    if (!gemm_applies_epilogue(self)) parallelize_phase(pool, transform_output, &work, work.rows.count);
}

int resize_dense(void *context, environment *env) {
    layer *self = context;
    plan_blocks(self, env->threads, false);
    need_scratch(env, self->scratch_bytes);
    return 0;
}

int run_dense(void *context, environment *env) {
    layer *self = context;
    self->scratch = env->scratch;
    // A product of few rows is paced by reading its weights.
    void *pool = pool_for(env, divide_up(self->rows, LANES) * depth_of(self) * self->epilogue.channels);
    const size_t blocks = divide_up(self->rows, self->block_rows);
    if (!self->shares_blocks) parallelize(pool, run_private_block, context, blocks);
    else
        for (size_t i = 0; i < blocks; i++) run_shared_block(self, i, pool);
    return 0;
}
