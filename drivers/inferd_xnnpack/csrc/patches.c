// im2col: each output pixel's window as one row of a matrix.
#include "glue.h"

// So much of the matrix is filled at a time, and stays in the nearest cache meanwhile.
enum { NEAR_BYTES = 16384 };

// Both may write up to a vector too much. The next run covers that, or else the room at the end of the row.
INLINE void copy_run(operand from, size_t at, char *to, size_t count, bool is_bytes, bool as_integers) {
    if (is_bytes && as_integers)
        for (size_t i = 0; i < count; i += 2 * LANES)
            *(shorts *)(to + 2 * i) = (widen((uint8_t *)from.data + at + i) ^ (int16_t)from.flip) - (int16_t)from.zero;
    else if (as_integers)
        for (size_t i = 0; i < count; i += LANES) {
            ints whole = __builtin_convertvector(load_operand(from, at + i, false), ints);
            *(few_shorts *)(to + 2 * i) = __builtin_convertvector(whole, few_shorts);
        }
    else
        for (size_t i = 0; i < count; i += LANES) store((float *)to + i, load_operand(from, at + i, is_bytes));
}

INLINE void clear_run(char *to, size_t size) {
    for (size_t i = 0; i < size; i += sizeof(floats)) *(shorts *)(to + i) = (shorts){0};
}

// One row of the kernel, for some neighbouring outputs. `start` is the first pixel of the input line that it reads.
INLINE void gather_line(const layer *self, size_t start, span outputs, char *to, bool is_bytes, bool as_integers) {
    const operand input = self->input;
    const axis xs = self->x;
    const size_t channels = self->channels, element = as_integers ? 2 : 4, stride = self->left_stride * element;
    const size_t run = xs.kernel * channels, tap_bytes = channels * element;
    // A window that begins below this is one run of the input.
    const size_t inside = xs.dilation == 1 && xs.kernel <= xs.size ? xs.size - xs.kernel + 1 : 0;
    size_t first = tap_position(&xs, outputs.first, 0);
    for (const char *end = to + outputs.count * stride; to < end; to += stride, first += xs.stride) {
        if (__builtin_expect(first < inside, true)) {
            copy_run(input, (start + first) * channels, to, run, is_bytes, as_integers);
            continue;
        }
        for (size_t tap = 0, x = first; tap < xs.kernel; tap++, x += xs.dilation)
            if (x >= xs.size) clear_run(to + tap * tap_bytes, tap_bytes);
            else copy_run(input, (start + x) * channels, to + tap * tap_bytes, channels, is_bytes, as_integers);
    }
}

static void gather_any_line(const layer *self, size_t start, span outputs, char *to) {
    bool is_bytes = self->input.is_bytes, as_integers = !self->multipliers;
    if (is_bytes && as_integers) gather_line(self, start, outputs, to, true, true);
    else if (is_bytes) gather_line(self, start, outputs, to, true, false);
    else if (as_integers) gather_line(self, start, outputs, to, false, true);
    else gather_line(self, start, outputs, to, false, false);
}

void gather_patches(const layer *self, span rows, char *left) {
    const size_t element = self->multipliers ? 4 : 2, stride = self->left_stride * element;
    const size_t width = self->x.output_size, run_bytes = self->x.kernel * self->channels * element;
    const size_t most = divide_up(NEAR_BYTES, stride);
    for (size_t row = rows.first, end = row + rows.count; row < end;) {
        size_t line = row / width, image = line / self->y.output_size;
        span outputs = {row % width, least(least(width - row % width, end - row), most)};
        for (size_t tap = 0; tap < self->y.kernel; tap++) {
            size_t y = tap_position(&self->y, line % self->y.output_size, tap);
            char *to = left + tap * run_bytes;
            if (y < self->y.size) gather_any_line(self, (image * self->y.size + y) * self->x.size, outputs, to);
            else for (size_t i = 0; i < outputs.count; i++) clear_run(to + i * stride, run_bytes);
        }
        row += outputs.count, left += outputs.count * stride;
    }
}
