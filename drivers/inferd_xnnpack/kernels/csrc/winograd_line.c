// Winograd's algorithm for a kernel that is one line, as those of sound and text are.
//
// The taps are cut into groups of three, which count as more channels. A tile has four outputs that are one dilation
// apart, so as many tiles as the dilation interleave.
#include "winograd.h"

enum { TILE = 4, POSITIONS = TILE + 2 };

typedef struct { size_t line, x; } place;

// Returns the place of the tile's first output.
INLINE place place_of(const layer *self, size_t row) {
    const size_t dilation = self->x.dilation;
    const size_t tiles = tiles_in_line(self);
    const size_t tile = row % tiles;
    return (place){row / tiles, tile / dilation * TILE * dilation + tile % dilation};
}

// This may write up to a vector too much.
INLINE void gather_group(const layer *self, const float *line, size_t first, float *to, bool is_inside) {
    const size_t channels = self->channels;
    const size_t dilation = self->x.dilation;
    const size_t size = self->x.size;
    const size_t matrix_stride = self->left_bytes / sizeof(float);
    for (size_t channel = 0; channel < channels; channel += LANES) {
        floats in[POSITIONS], out[POSITIONS];
        UNROLLED (int i = 0; i < POSITIONS; i++) {
            const size_t x = first + i * dilation;
            if (is_inside || x < size) in[i] = load(line + x * channels + channel);
            else in[i] = splat(0);
        }
        transform_input(in, out, TILE);
        UNROLLED (int i = 0; i < POSITIONS; i++) store(to + i * matrix_stride + channel, out[i]);
    }
}

void winograd_line_input(const layer *self, span rows, char *left) {
    const size_t dilation = self->x.dilation;
    const size_t size = self->x.size;
    for (size_t row = rows.first; row < rows.first + rows.count; row++, left += left_row_bytes(self)) {
        const place at = place_of(self, row);
        const float *line = (const float *)self->input.data + at.line * size * self->channels;
        float *to = (float *)left;
        for (size_t tap = 0; tap < self->x.kernel; tap += 3, to += self->channels) {
            const size_t first = tap_position(&self->x, at.x, tap);
            if (first < size && first + (POSITIONS - 1) * dilation < size) gather_group(self, line, first, to, true);
            else gather_group(self, line, first, to, false);
        }
    }
}

void winograd_line_output(const layer *self, span rows, const char *sums) {
    const epilogue post_ops = self->epilogue;
    const size_t width = self->x.output_size;
    const size_t dilation = self->x.dilation;
    const size_t matrix_stride = self->sums_bytes / sizeof(float);
    for (size_t row = 0; row < rows.count; row++) {
        const place at = place_of(self, rows.first + row);
        const float *from = (const float *)sums + row * self->sums_stride;
        for (size_t channel = 0; channel < post_ops.channels; channel += LANES) {
            floats in[POSITIONS], out[TILE];
            UNROLLED (int i = 0; i < POSITIONS; i++) in[i] = load(from + i * matrix_stride + channel);
            transform_sums(in, out, TILE, false);
            UNROLLED (int i = 0; i < TILE; i++) {
                const size_t x = at.x + i * dilation;
                const size_t to = (at.line * width + x) * post_ops.channels + channel;
                const size_t count = min_size(LANES, post_ops.channels - channel);
                if (x < width) float_epilogue(&post_ops, out[i], channel, to, count, post_ops.residual.data);
            }
        }
    }
}
