// Winograd's transforms of inputs and of sums, for a 3x3 kernel and tiles of 2x2 or 4x4 outputs.
//
// Positions stand for the points 0, 1, -1 and infinity, or 0, A, -A, B, -B and infinity; `matrices.py` transforms the
// weights to match. These points lose about a quarter as much to rounding as 1 and 2 would.
#include "glue.h"

#define A 0.625f
#define B 1.5f
enum { MOST = 6 };

INLINE void transform_input(const floats *d, floats *out, int tile) {
    if (tile == 2) {
        out[0] = d[2] - d[0], out[1] = d[2] + d[1], out[2] = d[2] - d[1], out[3] = d[3] - d[1];
        return;
    }
    floats even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    floats even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    out[0] = even_a - A * A * (d[2] - B * B * d[0]);
    out[1] = even_a + A * odd_a, out[2] = even_a - A * odd_a;
    out[3] = even_b + B * odd_b, out[4] = even_b - B * odd_b;
    out[5] = d[5] - B * B * d[3] - A * A * odd_a;
}

INLINE void transform_sums(const floats *m, floats *out, int tile) {
    floats even_a = m[1] + m[2], odd_a = m[1] - m[2];
    if (tile == 2) {
        out[0] = m[0] + even_a, out[1] = odd_a + m[3];
        return;
    }
    floats even_b = m[3] + m[4], odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = A * odd_a + B * odd_b;
    out[2] = A * A * even_a + B * B * even_b;
    out[3] = A * A * A * odd_a + B * B * B * odd_b + m[5];
}

typedef struct { size_t image, y, x; } corner;

INLINE corner corner_of(const layer *self, size_t row, size_t tile) {
    size_t across = divide_up(self->x.output_size, tile), down = divide_up(self->y.output_size, tile);
    return (corner){row / across / down, row / across % down * tile, row % across * tile};
}

INLINE void gather_tile(const layer *self, corner at, char *left, int tile, bool is_bytes, bool is_inside) {
    const operand input = self->input;
    const size_t channels = self->channels, height = self->y.size, width = self->x.size, step = self->left_bytes;
    const size_t top = at.y - self->y.before, first = at.x - self->x.before;
    const size_t start = ((at.image * height + top) * width + first) * channels;
    for (size_t channel = 0; channel < channels; channel += LANES) {
        floats across[MOST][MOST], line[MOST], out[MOST];
        UNROLLED (int y = 0; y < tile + 2; y++) {
            UNROLLED (int x = 0; x < tile + 2; x++)
                line[x] = is_inside || (top + y < height && first + x < width)
                              ? load_operand(input, start + (y * width + x) * channels + channel, is_bytes)
                              : splat(0);
            transform_input(line, out, tile);
            UNROLLED (int x = 0; x < tile + 2; x++) across[x][y] = out[x];
        }
        char *to = left + channel * sizeof(float);
        UNROLLED (int x = 0; x < tile + 2; x++) {
            transform_input(across[x], out, tile);
            UNROLLED (int y = 0; y < tile + 2; y++, to += step) store((float *)to, out[y]);
        }
    }
}

INLINE void gather(const layer *self, span rows, char *left, int tile, bool is_bytes) {
    for (size_t row = 0; row < rows.count; row++, left += self->left_stride * sizeof(float)) {
        corner at = corner_of(self, rows.first + row, tile);
        bool is_inside = at.y >= self->y.before && at.y + tile + 2 <= self->y.before + self->y.size &&
                         at.x >= self->x.before && at.x + tile + 2 <= self->x.before + self->x.size;
        if (is_inside) gather_tile(self, at, left, tile, is_bytes, true);
        else gather_tile(self, at, left, tile, is_bytes, false);
    }
}

void gather_tiles(const layer *self, span rows, char *left) {
    if (self->tile == 2) self->input.is_bytes ? gather(self, rows, left, 2, true) : gather(self, rows, left, 2, false);
    else self->input.is_bytes ? gather(self, rows, left, 4, true) : gather(self, rows, left, 4, false);
}

INLINE void scatter(const layer *self, span rows, const char *sums, float *spare, int tile) {
    const size_t stride = self->sums_stride, step = self->sums_bytes, channels = self->epilogue.channels;
    const size_t height = self->y.output_size, width = self->x.output_size;
    for (size_t row = 0; row < rows.count; row++, sums += stride * sizeof(float)) {
        for (size_t channel = 0; channel < channels; channel += LANES) {
            floats down[MOST][MOST], line[MOST], out[MOST];
            const char *from = sums + channel * sizeof(float);
            UNROLLED (int x = 0; x < tile + 2; x++) {
                UNROLLED (int y = 0; y < tile + 2; y++, from += step) line[y] = load((const float *)from);
                transform_sums(line, out, tile);
                UNROLLED (int y = 0; y < tile; y++) down[y][x] = out[y];
            }
            UNROLLED (int y = 0; y < tile; y++) {
                transform_sums(down[y], out, tile);
                UNROLLED (int x = 0; x < tile; x++) store(spare + (y * tile + x) * stride + channel, out[x]);
            }
        }
        corner at = corner_of(self, rows.first + row, tile);
        for (size_t y = 0; y < least(tile, height - at.y); y++) {
            span pixels = {(at.image * height + at.y + y) * width + at.x, least(tile, width - at.x)};
            finish_pixels(&self->epilogue, spare + y * tile * stride, stride, pixels);
        }
    }
}

void scatter_tiles(const layer *self, span rows, const char *sums, float *spare) {
    self->tile == 2 ? scatter(self, rows, sums, spare, 2) : scatter(self, rows, sums, spare, 4);
}
