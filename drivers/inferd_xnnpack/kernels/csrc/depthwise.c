// A depthwise convolution, in reals whatever its input's type. Floats hold a quantised layer's sums exactly.
//
// A thread keeps a ring of input lines, each padded and converted once. A line of the ring is [vectors, pixels], so the
// neighbours that a kernel reads lie side by side. The channels are taken a slice at a time, to keep the ring small.
#include "layer.h"

// A group's sums stay in registers, and a strip's wait for the epilogue. Most maps are a multiple of 7 or 8 wide.
enum { GROUP = 8, STRIP = 56, RING_BYTES = 24 << 10 };

typedef struct {
    const layer *layer;
    size_t bands, slices;
} job;

// The length has room for a last group that is not full. It is odd, so that the vectors do not compete for cache sets.
INLINE size_t line_length(const layer *self) {
    const size_t read = (self->x.output_size + GROUP - 2) * self->x.stride + extent(&self->x);
    return max_size(read, self->x.pad_before + self->x.size) | 1;
}

// Whether each line of the result goes to a buffer, and not to the output.
INLINE bool keeps_lines(const layer *self) { return self->consumer || self->pooled_height; }

// Returns where a whole tensor would begin, if this pixel of it is to lie at `place`.
INLINE void *origin(reals *place, size_t pixel, size_t stride) {
    return (void *)((uintptr_t)place - pixel * stride * sizeof(real));
}

static void produce_line(layer producer, size_t thread, span pixels, reals *to, size_t length) {
    producer.epilogue.output = (operand){origin(to, pixels.first, REALS), .stride = REALS};
    producer.epilogue.gap = (length - 1) * REALS;
    producer.epilogue.channels = round_up(producer.epilogue.channels, REALS);
    run_dense_rows(&producer, thread, pixels);
}

static void consume_line(layer consumer, size_t thread, span pixels, operand from) {
    consumer.input = from;
    run_dense_rows(&consumer, thread, pixels);
}

// The first line of a pair leaves its maxima in the output, where the second finds them.
static void pool_line(const layer *self, size_t image, size_t y, const reals *line) {
    const size_t vectors = self->slice_vectors;
    const size_t lanes = self->channels - (vectors - 1) * REALS;
    real *to = place_of_output(&self->epilogue, (image * self->pooled_height + y / 2) * self->pooled_width, 0);
    for (size_t x = 0; x < self->pooled_width; x++, to += self->epilogue.output.stride) {
        const reals *left = line + 2 * x * vectors;
        const reals *right = 2 * x + 1 < self->x.output_size ? left + vectors : left;
        for (size_t vector = 0; vector < vectors; vector++) {
            reals largest = larger(left[vector], right[vector]);
            if (y % 2) largest = larger(largest, load_reals(to + vector * REALS));
            if (vector < vectors - 1 || lanes == REALS) store_reals(to + vector * REALS, largest);
            else store_bytes_of(to + vector * REALS, (all_bytes)largest, lanes * sizeof(real));
        }
    }
}

// Lanes past the last channel become 0, since they would otherwise count as an overflow of halves.
INLINE void copy_line(const layer *self, span pixels, span slice, reals *to, size_t length, bool is_bytes) {
    const operand input = self->input;
    size_t at = pixels.first * input.stride + slice.first * REALS;
    for (size_t x = 0; x < pixels.count; x++, at += input.stride)
        for (size_t vector = 0; vector < slice.count; vector++)
            to[vector * length + x] = load_operand(input, at + vector * REALS, is_bytes);
    const size_t lanes = self->channels - (slice.first + slice.count - 1) * REALS;
    reals *last = to + (slice.count - 1) * length;
    for (size_t x = 0; IS_HALF && lanes < REALS && x < pixels.count; x++) last[x] = first_lanes_of(last[x], lanes);
}

static void load_line(const layer *self, size_t thread, size_t line, span slice, reals *to) {
    const span pixels = {line * self->x.size, self->x.size};
    const size_t length = line_length(self);
    to += self->x.pad_before;
    if (self->producer) produce_line(*self->producer, thread, pixels, to, length);
    else if (reads_bytes(self)) copy_line(self, pixels, slice, to, length, true);
    else copy_line(self, pixels, slice, to, length, false);
}

// A strip is some pixels of a line of the output. Rows of the kernel that lie in the padding are left out.
typedef struct {
    const layer *layer;
    const reals **lines;
    span kernel_rows, pixels, vectors;
    size_t first_in_ring;  // The first vector has this place in the slice.
    // If this is set, the epilogue is simple, and the groups are whole. The line begins at `first_pixel` of the output.
    const epilogue *simple;
    size_t first_pixel;
} strip;

// The compiler cannot see where this pointer comes from. It would otherwise keep each column's offset in a register.
INLINE const reals *hidden(const reals *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

// Adds one row of a kernel that is dense along the line, so that neighbouring outputs share their loads.
INLINE void add_dense_row(reals *totals, const reals *from, const reals *weights, int width, int stride, int group) {
    reals kernel[GROUP];
    UNROLLED (int kx = 0; kx < width; kx++) kernel[kx] = in_register(weights[kx]);
    UNROLLED (int column = 0; column < (group - 1) * stride + width; column++) {
        const reals value = in_register(from[column]);
        UNROLLED (int i = 0; i < group; i++) {
            const int kx = column - i * stride;
            if (kx >= 0 && kx < width) totals[i] = accumulated(totals[i], value, kernel[kx]);
        }
    }
}

INLINE void add_any_row(reals *totals, const reals *from, const reals *weights, const axis *along, int group) {
    for (size_t kx = 0; kx < along->kernel; kx++, from += along->dilation)
        UNROLLED (int i = 0; i < group; i++) totals[i] += from[i * along->stride] * weights[kx];
}

// A `width` of 0 stands for any kernel. The strip is passed by value, so that no store can seem to change it.
INLINE void sum_strip(const strip at, reals *sums, int width, size_t stride, int group) {
    const layer *self = at.layer;
    const size_t taps = width ? (size_t)width : self->x.kernel;
    const size_t length = line_length(self);
    const bool are_quantized = is_quantized(&self->epilogue);
    for (size_t vector = 0; vector < at.vectors.count; vector++) {
        const size_t first_tap = ((at.vectors.first + vector) * self->y.kernel + at.kernel_rows.first) * taps;
        const reals *first_weights = (const reals *)self->weights + first_tap;
        size_t offset = (at.first_in_ring + vector) * length + at.pixels.first * stride;
        for (size_t x = 0; x < at.pixels.count; x += group, offset += group * stride) {
            const reals *weights = first_weights;
            reals totals[GROUP] = {0};
            for (size_t ky = 0; ky < at.kernel_rows.count; ky++, weights += taps) {
                if (width) add_dense_row(totals, hidden(at.lines[ky] + offset), weights, width, stride, group);
                else add_any_row(totals, at.lines[ky] + offset, weights, &self->x, group);
            }
            if (are_quantized) UNROLLED (int i = 0; i < group; i++) totals[i] = as_sums(totals[i], true);
            const size_t pixel = at.first_pixel + at.pixels.first + x;
            if (IS_HALF || !at.simple)
                UNROLLED (int i = 0; i < group; i++) sums[(x + i) * EPILOGUE_VECTORS + vector] = totals[i];
            else if (are_quantized) finish_simply(at.simple, totals, 1, pixel, group, at.vectors.first + vector, true);
            else finish_simply(at.simple, totals, 1, pixel, group, at.vectors.first + vector, false);
        }
    }
}

INLINE bool fits_short_groups(const strip *at) {
    return round_up(at->pixels.count, GROUP - 1) < round_up(at->pixels.count, GROUP);
}

// Returns false unless the kernel's width and stride are common ones.
__attribute__((noinline)) static bool sum_dense_kernel(const strip *at, reals *sums) {
    const axis *x = &at->layer->x;
#define TRY(width, step) \
    if (x->kernel == width && x->stride == step && x->dilation == 1) { \
        if (fits_short_groups(at)) sum_strip(*at, sums, width, step, GROUP - 1); \
        else sum_strip(*at, sums, width, step, GROUP); \
        return true; \
    }
    TRY(3, 1) TRY(3, 2) TRY(5, 1) TRY(5, 2) TRY(7, 1)
    return false;
}

__attribute__((noinline)) static void sum_any_kernel(const strip *at, reals *sums) {
    if (fits_short_groups(at)) sum_strip(*at, sums, 0, at->layer->x.stride, GROUP - 1);
    else sum_strip(*at, sums, 0, at->layer->x.stride, GROUP);
}

static void run_line(strip at, const epilogue *post_ops, span slice) {
    const size_t width = at.layer->x.output_size;
    reals sums[STRIP * EPILOGUE_VECTORS] __attribute__((aligned(CACHE_LINE_BYTES)));
    for (size_t x = 0; x < width; x += STRIP)
        for (size_t vector = 0; vector < slice.count; vector += EPILOGUE_VECTORS) {
            at.pixels = (span){x, min_size(STRIP, width - x)};
            at.vectors = (span){slice.first + vector, min_size(EPILOGUE_VECTORS, slice.count - vector)};
            at.first_in_ring = vector;
            const bool has_whole_groups = at.pixels.count % GROUP == 0 || at.pixels.count % (GROUP - 1) == 0;
            at.simple = has_whole_groups && is_simple(post_ops, at.vectors) ? post_ops : NULL;
            if (!sum_dense_kernel(&at, sums)) sum_any_kernel(&at, sums);
            if (at.simple) continue;
            const span pixels = {at.first_pixel + x, at.pixels.count};
            finish_narrow(post_ops, &(sums_block){sums, EPILOGUE_VECTORS, pixels, at.vectors});
        }
}

static void run_slice(const layer *self, size_t thread, span band, span slice, reals *ring) {
    const size_t ring_size = extent(&self->y);
    const size_t line_vectors = self->slice_vectors * line_length(self);
    const size_t width = self->x.output_size;
    epilogue post_ops = self->epilogue;
    reals *kept_line = ring + ring_size * line_vectors;
    if (keeps_lines(self)) post_ops.output.stride = post_ops.channels = round_up(post_ops.channels, REALS);
    size_t image = band.first / self->y.output_size;
    size_t y = band.first % self->y.output_size;
    size_t loaded = 0;  // This is the first line of the image that the ring lacks.
    for (size_t row = band.first; row < band.first + band.count; row++) {
        const int64_t top = tap_position(&self->y, y, 0);
        const reals *lines[self->y.kernel];
        const span kernel_rows = inside(top, self->y.dilation, self->y.kernel, self->y.size);
        if (top > (int64_t)loaded) loaded = top;
        for (; (int64_t)loaded < top + (int64_t)ring_size && loaded < self->y.size; loaded++)
            load_line(self, thread, image * self->y.size + loaded, slice, ring + loaded % ring_size * line_vectors);
        for (size_t ky = 0; ky < kernel_rows.count; ky++) {
            const uint32_t line = top + (kernel_rows.first + ky) * self->y.dilation;
            lines[ky] = ring + line % (uint32_t)ring_size * line_vectors;
        }
        if (keeps_lines(self)) post_ops.output.data = origin(kept_line, row * width, post_ops.channels);
        run_line((strip){self, lines, .kernel_rows = kernel_rows, .first_pixel = row * width}, &post_ops, slice);
        if (self->consumer) consume_line(*self->consumer, thread, (span){row * width, width}, post_ops.output);
        if (y / 2 < self->pooled_height) pool_line(self, image, y, kept_line);
        if (++y < self->y.output_size) continue;
        y = loaded = 0;
        image++;
    }
}

// Lines are only ever written between their margins.
static void clear_margins(const layer *self, reals *ring) {
    const size_t length = line_length(self);
    const size_t after = self->x.pad_before + self->x.size;
    for (size_t i = 0; i < extent(&self->y) * self->slice_vectors; i++, ring += length) {
        memset(ring, 0, self->x.pad_before * sizeof(reals));
        memset(ring + after, 0, (length - after) * sizeof(reals));
    }
}

// The two lines that a pool joins are in one band.
static size_t start_of_band(const layer *self, size_t bands, size_t band) {
    const size_t line = self->images * self->y.output_size * band / bands;
    return self->pooled_height ? line - line % self->y.output_size % 2 : line;
}

// A task has one band of lines, or else some of the slices.
static void run_task(void *context, size_t thread, size_t task) {
    const job *work = context;
    const layer *self = work->layer;
    const size_t first_line = start_of_band(self, work->bands, task % work->bands);
    const span band = {first_line, start_of_band(self, work->bands, task % work->bands + 1) - first_line};
    const span own = task_span(vector_count(&self->epilogue), work->slices, task / work->bands);
    reals *ring = (reals *)(self->scratch + thread * self->thread_stride);
    clear_margins(self, ring);
    for (size_t first = own.first, end = first + own.count; first < end; first += self->slice_vectors)
        run_slice(self, thread, band, (span){first, min_size(self->slice_vectors, end - first)}, ring);
}

int resize_depthwise(void *context, environment *env) {
    layer *self = context;
    const size_t vectors = vector_count(&self->epilogue);
    const size_t ring_vectors = extent(&self->y) * line_length(self);
    const size_t fitting = RING_BYTES / (ring_vectors * sizeof(reals)) / EPILOGUE_VECTORS * EPILOGUE_VECTORS;
    const bool is_chain = self->producer || keeps_lines(self);
    self->slice_vectors = is_chain ? vectors : min_size(vectors, max_size(fitting, 256 / sizeof(reals)));
    const size_t count = self->slice_vectors * (ring_vectors + (keeps_lines(self) ? self->x.output_size : 0));
    self->thread_bytes = round_up(count * sizeof(reals), CACHE_LINE_BYTES);
    if (self->producer) self->producer->line_pixels = self->x.size;
    if (self->consumer) self->consumer->line_pixels = self->x.output_size;
    size_t own_bytes = self->thread_bytes;
    layer *neighbours[] = {self->producer, self->consumer};
    for (int i = 0; i < 2; i++) {
        if (!neighbours[i]) continue;
        plan_blocks(neighbours[i], env->threads, true);
        own_bytes = max_size(own_bytes, self->thread_bytes + neighbours[i]->thread_bytes);
        need_scratch(env, neighbours[i]->shared_bytes);
    }
    need_thread_scratch(env, own_bytes);
    return 0;
}

// The neighbours take turns, so they have the same scratch.
int run_depthwise(void *context, environment *env) {
    layer *self = context;
    bool declines = false;
    self->scratch = env->thread_scratch;
    self->thread_stride = env->thread_scratch_bytes;
    self->epilogue.declines = &declines;
    if (self->producer) begin_dense(self->producer, env, self->thread_bytes, &declines);
    if (self->consumer) begin_dense(self->consumer, env, self->thread_bytes, &declines);
    const size_t lines = self->images * self->y.output_size;
    if (!lines) return 0;
    void *pool = pool_for(env, lines * self->x.output_size * depth_of(self));
    const size_t threads = pthreadpool_get_threads_count(pool);
    // Each band loads the lines at its edges again, so there are no more bands than threads, and none that is thin.
    const bool are_thin = lines < threads * 2 * extent(&self->y);
    const bool by_slices = are_thin && vector_count(&self->epilogue) >= threads * self->slice_vectors;
    job work = {self, by_slices ? 1 : min_size(threads, lines), by_slices ? threads : 1};
    parallelize(pool, run_task, &work, work.bands * work.slices);
    return declines ? DECLINED : 0;
}
