// im2col: each output pixel's window as one row of a matrix.
#include "kernels.h"

// So much of the matrix is filled at a time, and stays in the nearest cache meanwhile.
enum { L1_BYTES = 16384 };

// These two may write up to a vector too much. The next run covers that, or else the room at the end of the row.
INLINE void copy_run(operand from, size_t at, char *to, size_t count, bool is_bytes, size_t element) {
    const uint8_t *source = (const uint8_t *)from.data + at;
    if (element == 1)
        for (size_t i = 0; i < count; i += sizeof(all_bytes))
            *(all_bytes *)(to + i) = *(const all_bytes *)(source + i) ^ (uint8_t)(from.sign_flip ^ DOT_BIAS);
    else if (element == 2 && is_bytes)
        for (size_t i = 0; i < count; i += 2 * LANES) *(shorts *)(to + 2 * i) = load_centered_int16(from, at + i);
    else if (element == 2)
        for (size_t i = 0; i < count; i += LANES) {
            ints whole = __builtin_convertvector(load_operand(from, at + i, false), ints);
            *(few_shorts *)(to + 2 * i) = __builtin_convertvector(whole, few_shorts);
        }
    else
        for (size_t i = 0; i < count; i += LANES) store((float *)to + i, load_operand(from, at + i, is_bytes));
}

INLINE void clear_run(const layer *self, char *to, size_t size) {
    const uint8_t zero_byte = self->element_bytes == 1 ? self->input.zero_point ^ DOT_BIAS : 0;
    const all_bytes zeros = zero_byte - (all_bytes){0};
    for (size_t i = 0; i < size; i += sizeof zeros) *(all_bytes *)(to + i) = zeros;
}

// Copies one row of the kernel for some neighbouring outputs. `start` is the first pixel of the input line it reads.
INLINE void gather_line(const layer *self, size_t start, span outputs, char *to, bool is_bytes, size_t element) {
    const operand input = self->input;
    const axis xs = self->x;
    const size_t channels = self->channels;
    const size_t stride = left_row_bytes(self);
    const size_t run = xs.kernel * channels;
    const size_t tap_bytes = channels * element;
    // A window that begins below this is one run of the input.
    const size_t inside = xs.dilation == 1 && xs.kernel <= xs.size ? xs.size - xs.kernel + 1 : 0;
    size_t first = tap_position(&xs, outputs.first, 0);
    for (const char *end = to + outputs.count * stride; to < end; to += stride, first += xs.stride) {
        if (__builtin_expect(first < inside, true)) {
            copy_run(input, (start + first) * channels, to, run, is_bytes, element);
            continue;
        }
        for (size_t tap = 0, x = first; tap < xs.kernel; tap++, x += xs.dilation)
            if (x >= xs.size) clear_run(self, to + tap * tap_bytes, tap_bytes);
            else copy_run(input, (start + x) * channels, to + tap * tap_bytes, channels, is_bytes, element);
    }
}

static void gather_any_line(const layer *self, size_t start, span outputs, char *to) {
    const bool is_bytes = self->input.is_bytes;
    if (self->element_bytes == 1) gather_line(self, start, outputs, to, true, 1);
    else if (self->element_bytes == 2 && is_bytes) gather_line(self, start, outputs, to, true, 2);
    else if (self->element_bytes == 2) gather_line(self, start, outputs, to, false, 2);
    else if (is_bytes) gather_line(self, start, outputs, to, true, 4);
    else gather_line(self, start, outputs, to, false, 4);
}

// Whole floats within 255 of each other become bytes that count from the lowest. Returns the byte that stands for 0.
static int32_t narrow_row(const float *from, char *to, size_t count) {
    floats lows = splat(from[0]);
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) lows = clamp(load(from + i), splat(-__builtin_inff()), lows);
    float low = from[0];
    UNROLLED (int lane = 0; lane < LANES; lane++) low = lows[lane] < low ? lows[lane] : low;
    for (; i < count; i++) low = from[i] < low ? from[i] : low;
    const operand target = {to, true, DOT_BIAS, -__builtin_convertvector(splat(low), ints)[0]};
    for (i = 0; i < count; i += LANES) store_quantized(target, i, load(from + i), LANES);
    return target.zero_point;
}

static void add_terms(const layer *self, char *row, int32_t zero_point) {
    row_terms *terms = terms_of(self, row);
    terms->zero_point = zero_point - DOT_BIAS;
    if (!HAS_INT8_DOT || !self->has_weight_zero_points) return;
    const size_t depth = depth_of(self);
    all_bytes byte_numbers;
    UNROLLED (size_t i = 0; i < sizeof byte_numbers; i += 4)
        ((ints *)&byte_numbers)[0][i / 4] = 0x03020100 + 0x01010101 * i;
    ints totals = {0};
    for (size_t i = 0; i < depth; i += sizeof byte_numbers) {
        all_bytes ones = (all_bytes)(byte_numbers < (uint8_t)min_size(depth - i, sizeof byte_numbers)) & 1;
        totals = dot_int8(totals, *(const ints *)(row + i), (ints)ones);
    }
    terms->total = reduce_add_ints(totals);
}

void im2col(const layer *self, span rows, char *left) {
    const size_t stride = left_row_bytes(self);
    const size_t width = self->x.output_size;
    const size_t max_outputs = divide_up(L1_BYTES, stride);
    const size_t run_bytes = self->x.kernel * self->channels * self->element_bytes;
    if (self->element_bytes == 1 && !self->input.is_bytes) {  // The layer is pointwise.
        for (size_t row = rows.first; row < rows.first + rows.count; row++, left += stride)
            add_terms(self, left, narrow_row((float *)self->input.data + row * self->channels, left, self->channels));
        return;
    }
    for (size_t row = rows.first, end = row + rows.count; row < end;) {
        size_t line = row / width;
        size_t image = line / self->y.output_size;
        span outputs = {row % width, min_size(min_size(width - row % width, end - row), max_outputs)};
        for (size_t tap = 0; tap < self->y.kernel; tap++) {
            size_t y = tap_position(&self->y, line % self->y.output_size, tap);
            char *to = left + tap * run_bytes;
            if (y < self->y.size) gather_any_line(self, (image * self->y.size + y) * self->x.size, outputs, to);
            else
                for (size_t i = 0; i < outputs.count; i++) clear_run(self, to + i * stride, run_bytes);
        }
        for (size_t i = 0; self->element_bytes == 1 && i < outputs.count; i++)
            add_terms(self, left + i * stride, self->input.zero_point);
        row += outputs.count;
        left += outputs.count * stride;
    }
}
