// Resizes images, by the nearest pixel or linearly.
#include "walk.h"

typedef struct {
    size_t before, after;
    float fraction;
} position;

typedef struct {
    const resampling *resampling;
    const position *columns;
    size_t tasks;
} job;

// This rounds as `ops.Resize.positions` does, since the last bit can decide which pixel is taken.
static position position_of(const resampling *self, const resized_axis *along, size_t index) {
    if (self->is_linear && along->size == along->output_size) return (position){index, index, 0};
    const float offset = self->sampling == SAMPLING_HALF_PIXEL ? 0.5f : 0;
    float ratio = along->scale ? 1 / along->scale : (double)along->size / along->output_size;
    if (self->sampling == SAMPLING_ALIGN_CORNERS) ratio = (along->size - 1.0) / max_size(along->output_size - 1, 1);
    volatile const float product = (index + offset) * ratio;  // It must not be fused with the subtraction.
    const float place = product < offset ? 0 : product - offset;
    if (place >= along->size - 1) return (position){along->size - 1, along->size - 1, 0};
    return (position){(size_t)place, (size_t)place + 1, place - (size_t)place};
}

INLINE floats blend(floats a, floats b, float fraction) { return a + (b - a) * fraction; }

static void run_lines(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const resampling self = *work->resampling;
    const size_t pixel = self.input_stride * self.element_bytes;
    const size_t output_pixel = self.output_stride * self.element_bytes;
    const size_t line_bytes = self.x.size * pixel;
    const span own = task_span(self.images * self.y.output_size, work->tasks, task);
    for (size_t line = own.first; line < own.first + own.count; line++) {
        const position y = position_of(&self, &self.y, line % self.y.output_size);
        const char *image = self.input + line / self.y.output_size * self.y.size * line_bytes;
        const char *upper = image + y.before * line_bytes;
        const char *lower = image + y.after * line_bytes;
        char *to = self.output + line * self.x.output_size * output_pixel;
        for (size_t column = 0; column < self.x.output_size; column++, to += output_pixel) {
            const position x = work->columns[column];
            if (!self.is_linear) copy_bytes(to, upper + x.before * pixel, self.channels * self.element_bytes);
            for (size_t i = 0; self.is_linear && i < self.channels; i += LANES) {
#define AT(line, column) load((const float *)(line + column * pixel) + i)
                const floats top = blend(AT(upper, x.before), AT(upper, x.after), x.fraction);
                const floats bottom = blend(AT(lower, x.before), AT(lower, x.after), x.fraction);
                store_partial((float *)to + i, blend(top, bottom, y.fraction), min_size(LANES, self.channels - i));
            }
        }
    }
}

int resize_resampling(void *context, environment *env) {
    need_scratch(env, ((resampling *)context)->x.output_size * sizeof(position));
    return 0;
}

int run_resampling(void *context, environment *env) {
    const resampling *self = context;
    position *columns = (position *)env->scratch;
    for (size_t column = 0; column < self->x.output_size; column++)
        columns[column] = position_of(self, &self->x, column);
    const size_t lines = self->images * self->y.output_size;
    void *pool = pool_for(env, lines * self->x.output_size * self->channels);
    job work = {self, columns, task_count(pool, lines)};
    parallelize(pool, run_lines, &work, work.tasks);
    return 0;
}
