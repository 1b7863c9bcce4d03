// Rotary embedding.
#include "walk.h"

typedef struct { const rotary *rotary; size_t tasks; } job;

// Callers pass the steps as constants. A pair's second element is `apart` from its first, and likewise in the tables.
INLINE void turn(const float *restrict x, const float *restrict cos, const float *restrict sin, float *restrict y,
                 size_t pairs, size_t step, size_t apart, size_t table_step, size_t table_apart) {
    for (size_t pair = 0; pair < pairs; pair++) {
        const size_t at = pair * step, entry = pair * table_step;
        y[at] = x[at] * cos[entry] - x[at + apart] * sin[entry];
        y[at + apart] = x[at + apart] * cos[entry + table_apart] + x[at] * sin[entry + table_apart];
    }
}

static void run_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const rotary *self = work->rotary;
    const span own = share_of(count_of(&self->shape), work->tasks, task);
    const size_t pairs = self->width / 2;
    for (size_t row = own.first; row < own.first + own.count; row++) {
#define ROW(tensor) (float *)self->tensor.data + offset_at(&self->shape, self->tensor.strides, row)
        const float *x = ROW(input), *cos = ROW(cos), *sin = ROW(sin);
        float *y = ROW(output);
        if (!self->is_interleaved) turn(x, cos, sin, y, pairs, 1, pairs, 1, self->has_wide_tables ? pairs : 0);
        else if (self->has_wide_tables) turn(x, cos, sin, y, pairs, 2, 1, 2, 1);
        else turn(x, cos, sin, y, pairs, 2, 1, 1, 0);
    }
}

int run_rotary(void *context, environment *shared) {
    const rotary *self = context;
    const size_t rows = count_of(&self->shape);
    void *pool = pool_for(shared, 4 * rows * self->width);
    job work = {self, task_count(pool, rows)};
    spread(pool, run_rows, &work, work.tasks);
    return 0;
}
