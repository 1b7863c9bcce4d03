// Layer normalisation of each row while it is in the cache, with the residual that is added before it.
#include "glue.h"

typedef struct { const layer_norm *norm; size_t tasks; } job;

INLINE float total_of(floats x) {
    float total = 0;
    UNROLLED (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

static void normalize(const layer_norm self, size_t row) {
    const size_t channels = self.channels, whole = channels - channels % LANES;
    const float *x = self.input + row * channels;
    float *y = self.output + row * channels;
    if (self.addend) {
        for (size_t i = 0; i < channels; i += LANES)
            store_some(y + i, load(x + i) + load(self.addend + row * channels + i), least(LANES, channels - i));
        x = y;
    }
    floats sums = splat(0), squares = splat(0);
    float sum = 0, square = 0;
    for (size_t i = 0; i < whole; i += LANES) sums += load(x + i);
    for (size_t i = whole; i < channels; i++) sum += x[i];
    const float mean = (sum + total_of(sums)) / channels;
    for (size_t i = 0; i < whole; i += LANES) squares += (load(x + i) - mean) * (load(x + i) - mean);
    for (size_t i = whole; i < channels; i++) square += (x[i] - mean) * (x[i] - mean);
    const float factor = 1 / __builtin_sqrtf((square + total_of(squares)) / channels + self.epsilon);
    for (size_t i = 0; i < whole; i += LANES)
        store(y + i, (load(x + i) - mean) * factor * load(self.scale + i) + load(self.shift + i));
    for (size_t i = whole; i < channels; i++) y[i] = (x[i] - mean) * factor * self.scale[i] + self.shift[i];
}

static void run_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    span rows = share_of(work->norm->rows, work->tasks, task);
    for (size_t row = 0; row < rows.count; row++) normalize(*work->norm, rows.first + row);
}

int run_layer_norm(void *context, void *pool) {
    job work = {context, task_count(pool, ((layer_norm *)context)->rows)};
    spread(pool, run_rows, &work, work.tasks);
    return 0;
}
