// Rotary embedding.
#include "walk.h"

typedef struct {
    const rotary *rotary;
    size_t tasks;
} job;

// Callers pass the strides as constants. A pair's second element is `distance` from its first, also in the tables.
INLINE void rotate(const float *restrict x, const float *restrict cos, const float *restrict sin, float *restrict y,
                 size_t pairs, size_t stride, size_t distance, size_t table_stride, size_t table_distance) {
    for (size_t pair = 0; pair < pairs; pair++) {
        const size_t at = pair * stride;
        const size_t entry = pair * table_stride;
        y[at] = x[at] * cos[entry] - x[at + distance] * sin[entry];
        y[at + distance] = x[at + distance] * cos[entry + table_distance] + x[at] * sin[entry + table_distance];
    }
}

static void run_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const rotary *self = work->rotary;
    const span own = task_span(count_of(&self->shape), work->tasks, task);
    const size_t pairs = self->width / 2;
    for (size_t row = own.first; row < own.first + own.count; row++) {
#define ROW(tensor) (float *)self->tensor.data + offset_at(&self->shape, self->tensor.strides, row)
        const float *x = ROW(input);
        const float *cos = ROW(cos);
        const float *sin = ROW(sin);
        float *y = ROW(output);
        if (!self->is_interleaved) rotate(x, cos, sin, y, pairs, 1, pairs, 1, self->has_wide_tables ? pairs : 0);
        else if (self->has_wide_tables) rotate(x, cos, sin, y, pairs, 2, 1, 2, 1);
        else rotate(x, cos, sin, y, pairs, 2, 1, 1, 0);
    }
}

int run_rotary(void *context, environment *env) {
    const rotary *self = context;
    const size_t rows = count_of(&self->shape);
    void *pool = pool_for(env, 4 * rows * self->width);
    job work = {self, task_count(pool, rows)};
    parallelize(pool, run_rows, &work, work.tasks);
    return 0;
}
