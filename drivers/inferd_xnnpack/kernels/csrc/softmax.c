// Softmax over a short axis, with one row in each lane. XNNPACK takes a row at a time, and pays three calls for each.
#include "activations.h"
#include "walk.h"

typedef struct {
    const softmax *softmax;
    walk walk;
    size_t groups, tasks;
} job;

// The rows lie side by side, unless the last axis has turned out to have a size of 1.
INLINE floats load_rows(const float *from, int64_t stride, size_t count) {
    if (stride == 1) return load(from);
    floats rows = {0};
    for (size_t lane = 0; lane < count; lane++) rows[lane] = from[(int64_t)lane * stride];
    return rows;
}

// The axis is the output's first, unless the probabilities are weighted and summed.
INLINE void normalize(const softmax *self, const float *from, int64_t stride, float *to, size_t count,
                      size_t all_rows) {
    floats powers[MAX_SOFTMAX_LENGTH];
    floats largest = splat(-__builtin_inff());
    for (size_t i = 0; i < self->length; i++) {
        powers[i] = load_rows(from + (int64_t)i * self->stride, stride, count);
        largest = vector_max(largest, powers[i]);
    }
    floats total = splat(0);
    for (size_t i = 0; i < self->length; i++) {
        powers[i] = vanishing_power_of_two((powers[i] - largest) * LOG2_E);
        total += powers[i];
    }
    if (!self->weights) {
        const floats factor = 1 / total;
        for (size_t i = 0; i < self->length; i++) store_partial(to + i * all_rows, powers[i] * factor, count);
        return;
    }
    floats mean = splat(0);
    for (size_t i = 0; i < self->length; i++) mean += powers[i] * self->weights[i];
    store_partial(to, mean / total + self->bias, count);
}

static void run_groups(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const softmax self = *work->softmax;
    const walk *plan = &work->walk;
    const size_t across = divide_up(plan->columns, LANES);
    const int64_t stride = plan->strides[0].column;
    const size_t all_rows = count_of(&self.shape);
    const span own = task_span(work->groups, work->tasks, task);
    for (size_t at = own.first, end = at + own.count; at < end;) {
        const size_t line = at / across;
        const float *from = (const float *)self.input.data + (int64_t)(line % plan->rows) * plan->strides[0].row +
                            offset_at(&plan->stack, plan->strides[0].stack, line / plan->rows);
        float *to = self.output + line * plan->columns;
        for (size_t column = at % across * LANES; column < plan->columns && at < end; column += LANES, at++)
            normalize(&self, from + (int64_t)column * stride, stride, to + column,
                      min_size(LANES, plan->columns - column), all_rows);
    }
}

int run_softmax(void *context, environment *env) {
    const softmax *self = context;
    const size_t rows = count_of(&self->shape);
    if (!rows) return 0;
    job work;
    work.softmax = self;
    plan_walk(&work.walk, &self->shape, &self->input, 1);
    work.groups = rows / work.walk.columns * divide_up(work.walk.columns, LANES);
    void *pool = pool_for(env, 4 * rows * self->length);
    work.tasks = task_count(pool, work.groups);
    parallelize(pool, run_groups, &work, work.tasks);
    return 0;
}
