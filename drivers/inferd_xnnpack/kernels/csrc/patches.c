// Finds the patch of the input that each output pixel reads, as the runs of one row of a left matrix.
//
// Most layers read their input in place, with a run for each tap. The others first copy the lines that they read, with
// their padding, and have a run for each row of the kernel. That copy also converts, scales and interleaves.
#include "layer.h"

// Some neighbouring outputs of one line.
typedef struct {
    size_t image, y;
    span outputs;
} line_part;

INLINE size_t pixel_bytes(const layer *self) { return self->channels * element_bytes(self); }
INLINE size_t input_bytes(const layer *self) { return reads_bytes(self) ? 1 : sizeof(real); }

// A copy may write up to a vector too much.
size_t patch_bytes(const layer *self) { return self->y.kernel * (self->x.kernel * pixel_bytes(self) + sizeof(reals)); }

INLINE void point_evenly(const char **runs, const char *first, size_t step, size_t count) {
    for (size_t i = 0; i < count; i++) runs[i] = first + i * step;
}

static void point_in_place(const layer *self, line_part part, const char **runs, size_t pitch) {
    const size_t pixel = self->input.stride * input_bytes(self);
    const size_t count = part.outputs.count;
    for (size_t kx = 0; kx < self->x.kernel; kx++) {
        const int64_t x = tap_position(&self->x, part.outputs.first, kx);
        const span seen = inside(x, self->x.stride, count, self->x.size);
        for (size_t ky = 0; ky < self->y.kernel; ky++) {
            const char **tap = runs + (ky * self->x.kernel + kx) * pitch;
            const size_t y = tap_position(&self->y, part.y, ky);
            if (y >= self->y.size) {
                point_evenly(tap, self->shared, 0, count);
                continue;
            }
            const size_t first = (part.image * self->y.size + y) * self->x.size + x;
            point_evenly(tap, (const char *)self->input.data + first * pixel, self->x.stride * pixel, count);
            for (size_t i = 0; i < seen.first; i++) tap[i] = self->shared;
            for (size_t i = seen.first + seen.count; i < count; i++) tap[i] = self->shared;
        }
    }
}

INLINE void convert_run(operand from, size_t at, char *to, size_t count, bool is_bytes, arithmetic kind) {
    const uint8_t *source = (const uint8_t *)from.data + at;
    if (kind == OF_INT8)
        for (size_t i = 0; i < count; i += sizeof(all_bytes))
            *(all_bytes *)(to + i) = *(const all_bytes *)(source + i) ^ (uint8_t)(from.sign_flip ^ DOT_BIAS);
    else if (kind == OF_INT16 && is_bytes)
        for (size_t i = 0; i < count; i += 2 * LANES) *(shorts *)(to + 2 * i) = load_centered_int16(from, at + i);
    else if (kind == OF_INT16)
        for (size_t i = 0; i < count; i += LANES) {
            ints whole = __builtin_convertvector(load((const float *)from.data + at + i), ints);
            *(few_shorts *)(to + 2 * i) = __builtin_convertvector(whole, few_shorts);
        }
    else
        for (size_t i = 0; i < count; i += REALS) store_reals((real *)to + i, load_operand(from, at + i, is_bytes));
}

INLINE void convert_pixels(const layer *self, span pixels, char *to, bool is_bytes, arithmetic kind) {
    const operand input = self->input;
    const size_t channels = self->channels;
    const size_t size = pixel_bytes(self);
    if (input.stride == channels)
        convert_run(input, pixels.first * channels, to, pixels.count * channels, is_bytes, kind);
    else
        for (size_t i = 0; i < pixels.count; i++)
            convert_run(input, (pixels.first + i) * input.stride, to + i * size, channels, is_bytes, kind);
}

static void scale_pixels(const layer *self, size_t image, span pixels, real *to) {
    const size_t channels = self->channels;
    const size_t stride = self->input.stride;
    const real *scales = (const real *)self->gates + image * channels;
    const real *from = (const real *)self->input.data + pixels.first * stride;
    for (size_t pixel = 0; pixel < pixels.count; pixel++, from += stride, to += channels)
        for (size_t i = 0; i < channels; i += REALS) store_reals(to + i, load_reals(from + i) * load_reals(scales + i));
}

// The compiler vectorises this for the three planes with which most vision models begin.
INLINE void interleave(const real *restrict from, size_t plane, real *restrict to, size_t count, size_t channels) {
    for (size_t i = 0; i < count; i++)
        for (size_t channel = 0; channel < channels; channel++) to[i * channels + channel] = from[channel * plane + i];
}

// Without their signs, numbers sort as their bits do, and a NaN comes last.
static void check_range(const layer *self, const real *values, size_t count) {
    const reals_bits bound = (reals_bits)all(self->largest_input);
    const size_t whole = count - count % REALS;
    reals_bits is_beyond = (reals_bits)magnitude(first_lanes_of(load_reals(values + whole), count - whole)) > bound;
    for (size_t i = 0; i < whole; i += REALS) is_beyond |= (reals_bits)magnitude(load_reals(values + i)) > bound;
    if (any_of((ints)is_beyond)) __atomic_store_n(self->epilogue.declines, true, __ATOMIC_RELAXED);
}

// The pixels count from the start of the whole input.
static void copy_pixels(const layer *self, size_t image, span pixels, char *to) {
    const arithmetic kind = arithmetic_of(self);
    if (self->is_planar) {
        const size_t plane = self->y.size * self->x.size;
        const real *from = (const real *)self->input.data + image * (self->channels - 1) * plane + pixels.first;
        if (self->channels == 3) interleave(from, plane, (real *)to, pixels.count, 3);
        else interleave(from, plane, (real *)to, pixels.count, self->channels);
        if (self->largest_input) check_range(self, (real *)to, pixels.count * self->channels);
    } else if (self->is_gated) scale_pixels(self, image, pixels, (real *)to);
    else if (kind == OF_INT8) convert_pixels(self, pixels, to, true, OF_INT8);
    else if (kind == OF_INT16 && reads_bytes(self)) convert_pixels(self, pixels, to, true, OF_INT16);
    else if (kind == OF_INT16) convert_pixels(self, pixels, to, false, OF_INT16);
    else if (reads_bytes(self)) convert_pixels(self, pixels, to, true, OF_REALS);
    else convert_pixels(self, pixels, to, false, OF_REALS);
}

INLINE void clear(const layer *self, char *to, size_t size) {
    const all_bytes zeros = zero_byte(self) - (all_bytes){0};
    for (size_t i = 0; i < size; i += sizeof zeros) *(all_bytes *)(to + i) = zeros;
}

// Copies `count` neighbouring pixels of a line, from `x` on, of which any may be padding.
INLINE void copy_padded(const layer *self, size_t image, size_t y, int64_t x, size_t count, char *to) {
    const size_t size = pixel_bytes(self);
    const span seen = inside(x, 1, count, self->x.size);
    const size_t after = seen.first + seen.count;
    const span pixels = {(image * self->y.size + y) * self->x.size + x + seen.first, seen.count};
    clear(self, to, seen.first * size);
    if (seen.count) copy_pixels(self, image, pixels, to + seen.first * size);
    clear(self, to + after * size, (count - after) * size);
}

// Windows that touch or overlap share one copy of the line. Any other is copied by itself.
static void copy_lines(const layer *self, line_part part, const char **runs, size_t pitch, char *to) {
    const axis *xs = &self->x;
    const size_t size = pixel_bytes(self);
    const size_t count = part.outputs.count;
    const bool share_a_copy = xs->dilation == 1 && xs->stride <= xs->kernel;
    const size_t step = share_a_copy ? xs->stride : xs->kernel;
    const size_t pixels = (count - 1) * step + xs->kernel;
    for (size_t ky = 0; ky < self->y.kernel; ky++, runs += pitch) {
        const size_t y = tap_position(&self->y, part.y, ky);
        if (y >= self->y.size) {
            point_evenly(runs, self->shared, 0, count);
            continue;
        }
        const size_t taps_at_once = xs->dilation == 1 ? xs->kernel : 1;
        if (share_a_copy) copy_padded(self, part.image, y, tap_position(xs, part.outputs.first, 0), pixels, to);
        else
            for (size_t i = 0; i < count; i++)
                for (size_t kx = 0; kx < xs->kernel; kx += taps_at_once) {
                    const int64_t x = tap_position(xs, part.outputs.first + i, kx);
                    copy_padded(self, part.image, y, x, taps_at_once, to + (i * step + kx) * size);
                }
        point_evenly(runs, to, step * size, count);
        to += pixels * size + sizeof(reals);
    }
}

// Whole floats within 255 of each other become bytes that count from the lowest. Returns the byte that stands for 0.
static int32_t narrow_row(const float *from, char *to, size_t count) {
    floats lows = splat(from[0]);
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) lows = vector_min(load(from + i), lows);
    float low = -reduce_max(-lows);
    for (; i < count; i++) low = from[i] < low ? from[i] : low;
    const operand target = {to, 0, true, DOT_BIAS, -__builtin_convertvector(splat(low), ints)[0]};
    for (i = 0; i < count; i += LANES) store_quantized(target, i, load(from + i), LANES);
    return target.zero_point;
}

// The layer is pointwise.
static void narrow_rows(const layer *self, const left_matrix *left, char *room) {
    const float *from = (const float *)self->input.data + left->rows.first * self->input.stride;
    for (size_t row = 0; row < left->rows.count; row++, from += self->input.stride, room += patch_bytes(self)) {
        left->runs[row] = room;
        left->terms[row].zero_point = narrow_row(from, room, self->channels) - DOT_BIAS;
    }
}

static void sum_rows(const layer *self, const left_matrix *left) {
    const size_t length = depth_of(self) / self->run_count;
    const size_t whole = length - length % sizeof(all_bytes);
    const all_bytes ones = 1 - (all_bytes){0};
    all_bytes last_ones;
    for (size_t i = 0; i < sizeof last_ones; i++) last_ones[i] = whole + i < length;
    for (size_t row = 0; row < left->rows.count; row++) {
        ints totals = {0};
        for (size_t run = 0; run < self->run_count; run++) {
            const char *from = left->runs[run * left->rows.count + row];
            for (size_t i = 0; i < whole; i += sizeof ones)
                totals = dot_int8(totals, *(const ints *)(from + i), (ints)ones);
            totals = dot_int8(totals, *(const ints *)(from + whole), (ints)last_ones);
        }
        left->terms[row].total = reduce_add_ints(totals);
    }
}

static void find_by_lines(const layer *self, const left_matrix *left, char *room) {
    const span rows = left->rows;
    const size_t width = self->x.output_size;
    const size_t line = rows.first / width;
    line_part part = {line / self->y.output_size, line % self->y.output_size, {rows.first % width, 0}};
    for (size_t row = 0; row < rows.count; row += part.outputs.count, part.outputs.first = 0) {
        part.outputs.count = min_size(width - part.outputs.first, rows.count - row);
        if (self->reads_in_place) point_in_place(self, part, left->runs + row, rows.count);
        else copy_lines(self, part, left->runs + row, rows.count, room + row * patch_bytes(self));
        if (++part.y < self->y.output_size) continue;
        part.y = 0;
        part.image++;
    }
}

void find_patches(const layer *self, const left_matrix *left, char *room) {
    const bool of_bytes = arithmetic_of(self) == OF_INT8;
    if (of_bytes && !reads_bytes(self)) {
        narrow_rows(self, left, room);
    } else {
        find_by_lines(self, left, room);
        for (size_t row = 0; of_bytes && row < (self->has_row_terms ? left->rows.count : 1); row++)
            left->terms[row].zero_point = self->input.zero_point - DOT_BIAS;
    }
    if (of_bytes && self->has_weight_zero_points) sum_rows(self, left);
}
