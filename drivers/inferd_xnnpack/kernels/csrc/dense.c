// A dense layer as matrix products, a block of rows at a time.
//
// A direct layer's rows are the patches of its input, and its GEMM applies the epilogue. Winograd's block goes through
// the input transform, then the GEMMs, and then the output transform and the epilogue.
#include "layer.h"

static char *scratch_of(const layer *self, size_t thread) { return self->scratch + thread * self->thread_stride; }

static span rows_of_block(const layer *self, size_t index) {
    size_t first = index * self->block_rows;
    return (span){first, min_size(self->block_rows, self->rows - first)};
}

static void run_direct_block(const layer *self, size_t thread, span rows, span panels) {
    char *memory = scratch_of(self, thread);
    const char **runs = (const char **)memory;
    const left_matrix left = {runs, 0, (row_terms *)(runs + self->run_count * rows.count), rows};
    reals *sums = (reals *)(memory + self->table_bytes);
    find_patches(self, &left, (char *)sums + self->sums_bytes);
    if (rows.count == 1 && self->run_count == 1 && arithmetic_of(self) == OF_REALS) multiply_row(self, &left, panels);
    else
        for (size_t panel = panels.first; panel < panels.first + panels.count; panel++)
            multiply_weights(self, self->weights, &left, panel, sums);
}

void run_dense_rows(const layer *self, size_t thread, span rows) {
    const span panels = {0, panel_count(self)};
    for (size_t first = rows.first, end = first + rows.count; first < end; first += self->block_rows)
        run_direct_block(self, thread, (span){first, min_size(self->block_rows, end - first)}, panels);
}

typedef struct {
    const layer *layer;
    size_t panel_tasks;
} direct_job;

// A task has some panels of one block. Each finds the patches for itself, so that no thread waits for another.
static void run_direct_task(void *context, size_t thread, size_t task) {
    const direct_job *work = context;
    const layer *self = work->layer;
    const size_t blocks = divide_up(self->rows, self->block_rows);
    const span panels = task_span(panel_count(self), work->panel_tasks, task / blocks);
    run_direct_block(self, thread, rows_of_block(self, task % blocks), panels);
}

typedef struct {
    const layer *layer;
    left_matrix matrix;
    char *left, *sums;
    size_t tasks;
} tile_block;

static tile_block block_at(const layer *self, size_t index, char *memory) {
    char *left = memory + self->table_bytes;
    const left_matrix matrix = {(const char **)memory, .rows = rows_of_block(self, index)};
    for (size_t row = 0; row < matrix.rows.count; row++) matrix.runs[row] = left + row * self->left_row_bytes;
    return (tile_block){self, matrix, left, left + matrix_count(self) * self->left_bytes, 1};
}

static void transform_input(void *context, size_t thread, size_t task) {
    (void)thread;
    const tile_block *work = context;
    const layer *self = work->layer;
    const span part = task_span(work->matrix.rows.count, work->tasks, task);
    const span rows = {work->matrix.rows.first + part.first, part.count};
    (self->is_line ? winograd_line_input : winograd_input)(self, rows, work->left + part.first * self->left_row_bytes);
}

// A task has some of the panels of all the matrices.
static void multiply(void *context, size_t thread, size_t task) {
    (void)thread;
    const tile_block *work = context;
    const layer *self = work->layer;
    const size_t panels = panel_count(self);
    const span own = task_span(matrix_count(self) * panels, work->tasks, task);
    left_matrix left = work->matrix;
    size_t matrix = own.first / panels;
    size_t panel = own.first % panels;
    for (size_t i = 0; i < own.count; i++) {
        reals *sums = (reals *)(work->sums + matrix * self->sums_bytes);
        sums += place_of_sums(self, vectors_of_panel(self, panel), 0);
        left.offset = matrix * self->left_bytes;
        const char *weights = self->weights + weights_for(self, matrix) * self->weights_bytes;
        multiply_weights(self, weights, &left, panel, sums);
        if (++panel < panels) continue;
        panel = 0;
        matrix++;
    }
}

static void transform_output(void *context, size_t thread, size_t task) {
    (void)thread;
    const tile_block *work = context;
    const layer *self = work->layer;
    const span part = task_span(work->matrix.rows.count, work->tasks, task);
    const span rows = {work->matrix.rows.first + part.first, part.count};
    (self->is_line ? winograd_line_output : winograd_output)(self, rows, (const reals *)work->sums, part.first);
}

static void run_private_tiles(void *context, size_t thread, size_t index) {
    tile_block work = block_at(context, index, scratch_of(context, thread));
    transform_input(&work, thread, 0);
    multiply(&work, thread, 0);
    transform_output(&work, thread, 0);
}

static void parallelize_phase(void *pool, task_function *phase, tile_block *work, size_t items) {
    work->tasks = task_count(pool, items);
    parallelize(pool, phase, work, work->tasks);
}

static void run_shared_tiles(const layer *self, size_t index, void *pool) {
    tile_block work = block_at(self, index, self->shared);
    parallelize_phase(pool, transform_input, &work, work.matrix.rows.count);
    parallelize_phase(pool, multiply, &work, matrix_count(self) * panel_count(self));
    parallelize_phase(pool, transform_output, &work, work.matrix.rows.count);
}

int resize_dense(void *context, environment *env) {
    layer *self = context;
    plan_blocks(self, env->threads, false);
    need_thread_scratch(env, self->thread_bytes);
    need_scratch(env, self->shared_bytes);
    return 0;
}

void begin_dense(layer *self, const environment *env, size_t offset, bool *declines) {
    self->scratch = env->thread_scratch + offset;
    self->thread_stride = env->thread_scratch_bytes;
    self->shared = env->scratch;
    self->epilogue.declines = declines;
    if (!self->tile && self->has_padding) memset(self->shared, zero_byte(self), self->shared_bytes);
}

int run_dense(void *context, environment *env) {
    layer *self = context;
    bool declines = false;
    begin_dense(self, env, 0, &declines);
    // A product of few rows is paced by reading its weights.
    const size_t pixels = self->images * self->y.output_size * self->x.output_size;
    void *pool = pool_for(env, divide_up(pixels, LANES) * depth_of(self) * self->epilogue.channels);
    const size_t blocks = divide_up(self->rows, self->block_rows);
    if (!self->tile) {
        const size_t threads = pthreadpool_get_threads_count(pool);
        direct_job work = {self, self->shares_blocks ? min_size(threads, panel_count(self)) : 1};
        parallelize(pool, run_direct_task, &work, blocks * work.panel_tasks);
    } else if (!self->shares_blocks) {
        parallelize(pool, run_private_tiles, self, blocks);
    } else {
        for (size_t i = 0; i < blocks; i++) run_shared_tiles(self, i, pool);
    }
    return declines ? DECLINED : 0;
}
