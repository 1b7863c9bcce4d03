// Layer norm and RMS norm of each row while it is in the cache, with the residual that is added before it.
#include "kernels.h"

typedef struct {
    const norm *norm;
    size_t tasks;
} job;

static float mean_of(const float *x, size_t channels) {
    floats sums = splat(0);
    for (size_t i = 0; i < channels; i += LANES) sums += load_partial(x + i, channels - i);
    return reduce_add(sums) / channels;
}

static void normalize(const norm self, size_t row) {
    const size_t channels = self.channels;
    const size_t whole = channels - channels % LANES;
    const float *x = self.input + row * channels;
    float *y = self.output + row * channels;
    if (self.addend) {
        for (size_t i = 0; i < channels; i += LANES)
            store_partial(y + i, load(x + i) + load(self.addend + row * channels + i), min_size(LANES, channels - i));
        x = y;
    }
    const float mean = self.shift ? mean_of(x, channels) : 0;
    floats squares = splat(0);
    float square = 0;
    for (size_t i = 0; i < whole; i += LANES) squares += (load(x + i) - mean) * (load(x + i) - mean);
    for (size_t i = whole; i < channels; i++) square += (x[i] - mean) * (x[i] - mean);
    const float factor = 1 / __builtin_sqrtf((square + reduce_add(squares)) / channels + self.epsilon);
    for (size_t i = 0; i < channels; i += LANES) {
        const floats shift = self.shift ? load(self.shift + i) : splat(-0.f);
        const floats normalized = (load(x + i) - mean) * factor;
        store_partial(y + i, normalized * load(self.scale + i) + shift, min_size(LANES, channels - i));
    }
}

static void run_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    span rows = task_span(work->norm->rows, work->tasks, task);
    for (size_t row = 0; row < rows.count; row++) normalize(*work->norm, rows.first + row);
}

int run_norm(void *context, environment *env) {
    const norm *self = context;
    void *pool = pool_for(env, 4 * self->rows * self->channels);
    job work = {self, task_count(pool, self->rows)};
    parallelize(pool, run_rows, &work, work.tasks);
    return 0;
}
