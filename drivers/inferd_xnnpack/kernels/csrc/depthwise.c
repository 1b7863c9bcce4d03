// A depthwise convolution, in floats whatever its input's type. Floats hold a quantised layer's sums exactly.
//
// A thread's scratch is a ring of input lines, padded and converted once each, then the sums of a few pixels, and
// then a line of the output.
#include "kernels.h"

enum { GROUP = 4, MAX_PIXELS = 4 * GROUP };

typedef struct {
    const layer *layer;
    size_t tasks;
} job;

INLINE size_t extent(const axis *along) { return (along->kernel - 1) * along->dilation + 1; }
INLINE size_t padded_channels(const layer *self) { return divide_up(self->channels, LANES) * LANES; }

// The length has room for a last group of outputs that is not full, and for a vector that spills.
INLINE size_t line_length(const layer *self) {
    size_t read = (self->x.output_size + GROUP) * self->x.stride + extent(&self->x);
    size_t all = self->x.pad_before + self->x.size;
    return (read > all ? read : all) * self->channels + LANES;
}

// Returns where a whole tensor would begin, if this pixel of it is to lie at `place`.
INLINE void *origin(float *place, size_t pixel, size_t channels) {
    return (void *)((uintptr_t)place - pixel * channels * sizeof(float));
}

static void produce_line(layer producer, size_t thread, span pixels, float *to) {
    producer.epilogue.output.data = origin(to, pixels.first, producer.epilogue.channels);
    run_dense_rows(&producer, thread, pixels);
}

static void consume_line(layer consumer, size_t thread, span pixels, float *from) {
    consumer.input.data = origin(from, pixels.first, consumer.channels);
    run_dense_rows(&consumer, thread, pixels);
}

// `y` counts from the top of the padding.
static void load_line(const layer *self, size_t thread, size_t image, size_t y, float *to) {
    const operand input = self->input;
    size_t length = line_length(self) - LANES;
    size_t before = self->x.pad_before * self->channels;
    size_t count = 0;
    memset(to, 0, before * sizeof(float));
    y -= self->y.pad_before;
    if (y < self->y.size) {
        size_t first = (image * self->y.size + y) * self->x.size;
        size_t start = first * self->channels;
        count = self->x.size * self->channels;
        if (self->producer) produce_line(*self->producer, thread, (span){first, self->x.size}, to + before);
        else if (!input.is_bytes) memcpy(to + before, (float *)input.data + start, count * sizeof(float));
        else
            for (size_t i = 0; i < count; i += LANES) store(to + before + i, load_operand(input, start + i, true));
    }
    memset(to + before + count, 0, (length - before - count) * sizeof(float));
}

// A strip is some pixels of a line of the output. That line begins at pixel `start` of the whole tensor.
typedef struct {
    const layer *layer;
    const epilogue *epilogue;
    const float **lines;
    size_t start;
    span pixels;
} strip;

// A small kernel is a dense 3 by 3 with a constant stride: its weights stay in registers, and neighbouring outputs
// share their loads. Without `sums`, this takes whole groups and applies the epilogue itself.
INLINE void sum_pixels(strip at, float *sums, bool is_small, size_t stride) {
    const size_t height = is_small ? 3 : at.layer->y.kernel;
    const size_t width = is_small ? 3 : at.layer->x.kernel;
    const size_t dilation = is_small ? 1 : at.layer->x.dilation;
    const size_t channels = at.layer->channels;
    const size_t pitch = padded_channels(at.layer);
    const floats *weights = (const floats *)at.layer->weights;
    const epilogue post_ops = *at.epilogue;
    for (size_t channel = 0; channel < channels; channel += LANES, weights += height * width) {
        floats tap_weights[9];
        if (is_small)
            UNROLLED (size_t tap = 0; tap < 9; tap++) tap_weights[tap] = weights[tap];
        for (size_t x = 0; x < at.pixels.count; x += GROUP) {
            floats totals[GROUP] = {0};
            for (size_t ky = 0; ky < height; ky++) {
                const float *from = at.lines[ky] + (at.pixels.first + x) * stride * channels + channel;
                for (size_t kx = 0; kx < width; kx++)
                    UNROLLED (size_t i = 0; i < GROUP; i++)
                        totals[i] += load(from + (i * stride + kx * dilation) * channels) *
                                     (is_small ? tap_weights[ky * 3 + kx] : weights[ky * width + kx]);
            }
            const size_t to = (at.start + at.pixels.first + x) * channels + channel;
            UNROLLED (size_t i = 0; i < GROUP; i++)
                if (sums) store_sums(&post_ops, sums + (x + i) * pitch + channel, totals[i]);
                else float_epilogue(&post_ops, totals[i], channel, to + i * channels, LANES, false);
        }
    }
}

INLINE void sum_any(strip at, float *sums) {
    const axis *y = &at.layer->y;
    const axis *x = &at.layer->x;
    bool is_common = y->kernel == 3 && x->kernel == 3 && x->dilation == 1;
    if (is_common && x->stride == 1) sum_pixels(at, sums, true, 1);
    else if (is_common && x->stride == 2) sum_pixels(at, sums, true, 2);
    else sum_pixels(at, sums, false, x->stride);
}

__attribute__((nonnull, noinline)) static void run_strip(strip at, float *sums) {
    if (fits_registers(at.epilogue) && !at.epilogue->residual.data && at.pixels.count >= GROUP) {
        const size_t rest = at.pixels.count % GROUP;
        at.pixels.count -= rest;
        sum_any(at, NULL);
        at.pixels = (span){at.pixels.first + at.pixels.count, rest};
        if (!rest) return;
    }
    sum_any(at, sums);
    apply_epilogue(at.epilogue, sums, padded_channels(at.layer), (span){at.start + at.pixels.first, at.pixels.count});
}

static void run_band(void *context, size_t thread, size_t task) {
    const job *work = context;
    const layer *self = work->layer;
    const size_t ring_size = extent(&self->y);
    const size_t length = line_length(self);
    const size_t width = self->x.output_size;
    float *ring = (float *)(self->scratch + thread * self->thread_bytes);
    float *sums = ring + ring_size * length;
    float *output_line = sums + MAX_PIXELS * padded_channels(self);
    epilogue post_ops = self->epilogue;
    span band = task_span(self->images * self->y.output_size, work->tasks, task);
    size_t loaded = 0;  // This is the first line that the ring lacks.
    for (size_t row = band.first; row < band.first + band.count; row++) {
        size_t y = row % self->y.output_size;
        size_t top = y * self->y.stride;
        if (!y || loaded < top) loaded = top;
        for (; loaded < top + ring_size; loaded++)
            load_line(self, thread, row / self->y.output_size, loaded, ring + loaded % ring_size * length);
        const float *lines[self->y.kernel];
        for (size_t ky = 0; ky < self->y.kernel; ky++)
            lines[ky] = ring + (top + ky * self->y.dilation) % ring_size * length;
        if (self->consumer) post_ops.output.data = origin(output_line, row * width, self->channels);
        for (size_t x = 0; x < width; x += MAX_PIXELS)
            run_strip((strip){self, &post_ops, lines, row * width, {x, min_size(MAX_PIXELS, width - x)}}, sums);
        if (self->consumer) consume_line(*self->consumer, thread, (span){row * width, width}, output_line);
    }
}

int resize_depthwise(void *context, environment *env) {
    layer *self = context;
    const size_t pixels = MAX_PIXELS + self->x.output_size;
    const size_t count = extent(&self->y) * line_length(self) + pixels * padded_channels(self);
    self->thread_bytes = round_up(count * sizeof(float), CACHE_LINE_BYTES);
    self->scratch_bytes = env->threads * self->thread_bytes;
    size_t total = self->scratch_bytes;
    layer *neighbours[] = {self->producer, self->consumer};
    for (int i = 0; i < 2; i++) {
        if (!neighbours[i]) continue;
        plan_blocks(neighbours[i], env->threads, true);
        total += neighbours[i]->scratch_bytes;
    }
    need_scratch(env, total);
    return 0;
}

int run_depthwise(void *context, environment *env) {
    layer *self = context;
    self->scratch = env->scratch;
    char *spare = self->scratch + self->scratch_bytes;
    if (self->producer) self->producer->scratch = spare;
    if (self->consumer) self->consumer->scratch = spare + (self->producer ? self->producer->scratch_bytes : 0);
    const size_t lines = self->images * self->y.output_size;
    void *pool = pool_for(env, lines * self->x.output_size * depth_of(self));
    // Each band loads the lines at its edges again, so there are no more bands than threads.
    job work = {self, min_size(pthreadpool_get_threads_count(pool), lines)};
    parallelize(pool, run_band, &work, work.tasks);
    return 0;
}
