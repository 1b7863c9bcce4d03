// A depthwise convolution, in floats whatever its input's type.
//
// A thread's scratch is a ring of input lines, padded and converted once each, and then the sums of a few pixels.
#include "glue.h"

enum { GROUP = 4, MOST_PIXELS = 4 * GROUP };

typedef struct { const layer *layer; size_t tasks; } job;

INLINE size_t extent(const axis *along) { return (along->kernel - 1) * along->dilation + 1; }
INLINE size_t padded_channels(const layer *self) { return divide_up(self->channels, LANES) * LANES; }

// With room for a last group of outputs that is not full, and for a vector that spills.
INLINE size_t line_length(const layer *self) {
    return ((self->x.output_size + GROUP) * self->x.stride + extent(&self->x)) * self->channels + LANES;
}

// `y` counts from the top of the padding.
static void load_line(const layer *self, size_t image, size_t y, float *to) {
    const operand input = self->input;
    size_t length = line_length(self) - LANES, before = least(self->x.before * self->channels, length), count = 0;
    memset(to, 0, before * sizeof(float));
    if ((y -= self->y.before) < self->y.size) {
        size_t width = self->x.size * self->channels, start = (image * self->y.size + y) * width;
        count = least(width, length - before);
        if (!input.is_bytes) memcpy(to + before, (float *)input.data + start, count * sizeof(float));
        else for (size_t i = 0; i < count; i += LANES) store(to + before + i, load_operand(input, start + i, true));
    }
    memset(to + before + count, 0, (length - before - count) * sizeof(float));
}

// With a kernel and a stride that are constants, neighbouring outputs share their loads.
INLINE void sum_pixels(const layer *self, const float **lines, span pixels, float *sums, size_t height, size_t width,
                       size_t stride, size_t dilation) {
    const size_t channels = self->channels, padded = padded_channels(self);
    const float *weights = (const float *)self->weights;
    for (size_t channel = 0; channel < channels; channel += LANES, weights += height * width * LANES)
        for (size_t x = 0; x < pixels.count; x += GROUP) {
            floats totals[GROUP] = {0};
            for (size_t ky = 0; ky < height; ky++) {
                const float *from = lines[ky] + (pixels.first + x) * stride * channels + channel;
                for (size_t kx = 0; kx < width; kx++)
                    UNROLLED (size_t i = 0; i < GROUP; i++)
                        totals[i] += load(from + (i * stride + kx * dilation) * channels) *
                                     load(weights + (ky * width + kx) * LANES);
            }
            UNROLLED (size_t i = 0; i < GROUP; i++) store(sums + (x + i) * padded + channel, totals[i]);
        }
}

static void sum_any(const layer *self, const float **lines, span pixels, float *sums) {
    const axis *x = &self->x;
    bool is_common = self->y.kernel == 3 && x->kernel == 3 && x->dilation == 1;
    if (is_common && x->stride == 1) sum_pixels(self, lines, pixels, sums, 3, 3, 1, 1);
    else if (is_common && x->stride == 2) sum_pixels(self, lines, pixels, sums, 3, 3, 2, 1);
    else sum_pixels(self, lines, pixels, sums, self->y.kernel, x->kernel, x->stride, x->dilation);
}

static void run_band(void *context, size_t thread, size_t task) {
    const job *work = context;
    const layer *self = work->layer;
    const size_t ring_size = extent(&self->y), length = line_length(self), width = self->x.output_size;
    float *ring = (float *)(self->scratch + thread * self->thread_bytes), *sums = ring + ring_size * length;
    span band = share_of(self->images * self->y.output_size, work->tasks, task);
    size_t loaded = 0;  // the first line that the ring lacks
    for (size_t row = band.first; row < band.first + band.count; row++) {
        size_t y = row % self->y.output_size, top = y * self->y.stride;
        if (!y || loaded < top) loaded = top;
        for (; loaded < top + ring_size; loaded++)
            load_line(self, row / self->y.output_size, loaded, ring + loaded % ring_size * length);
        const float *lines[self->y.kernel];
        for (size_t ky = 0; ky < self->y.kernel; ky++)
            lines[ky] = ring + (top + ky * self->y.dilation) % ring_size * length;
        for (size_t x = 0; x < width; x += MOST_PIXELS) {
            size_t count = least(MOST_PIXELS, width - x);
            sum_any(self, lines, (span){x, count}, sums);
            finish_pixels(&self->epilogue, sums, padded_channels(self), (span){row * width + x, count});
        }
    }
}

int run_depthwise(void *context, void *pool) {
    const layer *self = context;
    // Each band loads the lines at its edges again, so there are no more bands than threads.
    job work = {self, least(pthreadpool_get_threads_count(pool), self->images * self->y.output_size)};
    spread(pool, run_band, &work, work.tasks);
    return 0;
}

size_t depthwise_scratch_bytes(const layer *self) {
    return (extent(&self->y) * line_length(self) + MOST_PIXELS * padded_channels(self)) * sizeof(float);
}
