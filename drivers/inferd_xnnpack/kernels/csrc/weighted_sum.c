// Sums a few rows with weights, where they lie. Sampling an image between its pixels comes down to this.
#include "walk.h"

typedef struct {
    const weighted_sum *sum;
    size_t tasks;
} job;

static void sum_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const weighted_sum self = *work->sum;
    const span own = task_span(self.outer, work->tasks, task);
    for (size_t sum = own.first; sum < own.first + own.count; sum++) {
        const size_t first = sum * self.terms;
        const float *rows[MAX_TERMS];
        for (size_t i = 0; i < self.terms; i++) {
            const int64_t row = self.indices ? self.indices[first + i] : (int64_t)(first + i);
            rows[i] = self.rows + (row < 0 ? row + self.row_count : row) * self.inner;
        }
        for (size_t at = 0; at < self.inner; at += LANES) {
            floats total = splat(0);
            for (size_t i = 0; i < self.terms; i++)
                total += load(rows[i] + at) * (self.weights ? self.weights[first + i] : 1);
            store_partial(self.output + sum * self.inner + at, total, min_size(LANES, self.inner - at));
        }
    }
}

int run_weighted_sum(void *context, environment *env) {
    const weighted_sum *self = context;
    const int64_t lowest = self->wraps ? -self->row_count : 0;
    for (size_t i = 0; self->indices && i < self->outer * self->terms; i++)
        if (self->indices[i] < lowest || self->indices[i] >= self->row_count)
            return reject(env, self->indices[i], self->row_count);
    void *pool = pool_for(env, self->outer * self->terms * self->inner);
    job work = {self, task_count(pool, self->outer)};
    parallelize(pool, sum_rows, &work, work.tasks);
    return 0;
}
