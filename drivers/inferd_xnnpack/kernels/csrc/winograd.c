// Winograd's algorithm for a 3x3 kernel, with tiles of 2x2 or 4x4 outputs.
//
// A quantised layer has tiles of 2x2 and is exact: its transformed inputs are 16-bit integers, and so are its weights,
// which are doubled along each axis.
#include "winograd.h"

typedef struct { size_t image, y, x; } corner;

INLINE corner corner_of(const layer *self, size_t row, size_t tile) {
    size_t across = divide_up(self->x.output_size, tile);
    size_t down = divide_up(self->y.output_size, tile);
    return (corner){row / across / down, row / across % down * tile, row % across * tile};
}

// A window says where a tile's pixels lie in the input. The first one may be in the padding.
typedef struct { size_t top, first, start; } window;

INLINE window window_of(const layer *self, corner at) {
    const size_t top = at.y - self->y.pad_before;
    const size_t first = at.x - self->x.pad_before;
    return (window){top, first, ((at.image * self->y.size + top) * self->x.size + first) * self->channels};
}

INLINE void gather_float_tile(const layer *self, window at, char *left, int tile, bool is_inside) {
    const float *input = self->input.data;
    const size_t channels = self->channels;
    const size_t height = self->y.size;
    const size_t width = self->x.size;
    const size_t matrix_stride = self->left_bytes;
    for (size_t channel = 0; channel < channels; channel += LANES) {
        floats across[MAX_POSITIONS][MAX_POSITIONS], line[MAX_POSITIONS], out[MAX_POSITIONS];
        UNROLLED (int y = 0; y < tile + 2; y++) {
            UNROLLED (int x = 0; x < tile + 2; x++)
                line[x] = is_inside || (at.top + y < height && at.first + x < width)
                              ? load(input + (at.start + (y * width + x) * channels + channel))
                              : splat(0);
            transform_input(line, out, tile);
            UNROLLED (int x = 0; x < tile + 2; x++) across[x][y] = out[x];
        }
        char *to = left + channel * sizeof(float);
        UNROLLED (int x = 0; x < tile + 2; x++) {
            transform_input(across[x], out, tile);
            UNROLLED (int y = 0; y < tile + 2; y++, to += matrix_stride) store((float *)to, out[y]);
        }
    }
}

INLINE void transform_centered(const shorts *d, shorts *out) {
    out[0] = d[2] - d[0];
    out[1] = d[2] + d[1];
    out[2] = d[2] - d[1];
    out[3] = d[3] - d[1];
}

INLINE void gather_byte_tile(const layer *self, window at, char *left, bool is_inside) {
    const operand input = self->input;
    const size_t channels = self->channels;
    const size_t height = self->y.size;
    const size_t width = self->x.size;
    const size_t matrix_stride = self->left_bytes;
    for (size_t channel = 0; channel < channels; channel += 2 * LANES) {
        shorts across[4][4], line[4], out[4];
        UNROLLED (int y = 0; y < 4; y++) {
            UNROLLED (int x = 0; x < 4; x++)
                line[x] = is_inside || (at.top + y < height && at.first + x < width)
                              ? load_centered_int16(input, at.start + (y * width + x) * channels + channel)
                              : (shorts){0};
            transform_centered(line, out);
            UNROLLED (int x = 0; x < 4; x++) across[x][y] = out[x];
        }
        char *to = left + channel * sizeof(int16_t);
        UNROLLED (int x = 0; x < 4; x++) {
            transform_centered(across[x], out);
            UNROLLED (int y = 0; y < 4; y++, to += matrix_stride) *(shorts *)to = out[y];
        }
    }
}

INLINE void gather_tile(const layer *self, corner at, char *left, int tile, bool is_bytes, bool is_inside) {
    if (is_bytes) gather_byte_tile(self, window_of(self, at), left, is_inside);
    else gather_float_tile(self, window_of(self, at), left, tile, is_inside);
}

INLINE void gather(const layer *self, span rows, char *left, int tile, bool is_bytes) {
    for (size_t row = 0; row < rows.count; row++, left += left_row_bytes(self)) {
        corner at = corner_of(self, rows.first + row, tile);
        bool is_inside = at.y >= self->y.pad_before && at.y + tile + 2 <= self->y.pad_before + self->y.size &&
                         at.x >= self->x.pad_before && at.x + tile + 2 <= self->x.pad_before + self->x.size;
        if (is_inside) gather_tile(self, at, left, tile, is_bytes, true);
        else gather_tile(self, at, left, tile, is_bytes, false);
    }
}

void winograd_input(const layer *self, span rows, char *left) {
    if (self->input.is_bytes) gather(self, rows, left, 2, true);
    else if (self->tile == 2) gather(self, rows, left, 2, false);
    else gather(self, rows, left, 4, false);
}

INLINE void scatter(const layer *self, span rows, const char *sums, float *spare, int tile, bool is_bytes) {
    const size_t stride = self->sums_stride;
    const size_t matrix_stride = self->sums_bytes;
    const size_t channels = self->epilogue.channels;
    const size_t height = self->y.output_size;
    const size_t width = self->x.output_size;
    for (size_t row = 0; row < rows.count; row++, sums += stride * sizeof(float)) {
        for (size_t channel = 0; channel < channels; channel += LANES) {
            floats down[MAX_POSITIONS][MAX_POSITIONS], line[MAX_POSITIONS], out[MAX_POSITIONS];
            const char *from = sums + channel * sizeof(float);
            UNROLLED (int x = 0; x < tile + 2; x++) {
                UNROLLED (int y = 0; y < tile + 2; y++, from += matrix_stride) line[y] = load((const float *)from);
                transform_sums(line, out, tile, is_bytes);
                UNROLLED (int y = 0; y < tile; y++) down[y][x] = out[y];
            }
            UNROLLED (int y = 0; y < tile; y++) {
                transform_sums(down[y], out, tile, is_bytes);
                UNROLLED (int x = 0; x < tile; x++) store(spare + (y * tile + x) * stride + channel, out[x]);
            }
        }
        corner at = corner_of(self, rows.first + row, tile);
        for (size_t y = 0; y < min_size(tile, height - at.y); y++) {
            span pixels = {(at.image * height + at.y + y) * width + at.x, min_size(tile, width - at.x)};
            apply_epilogue(&self->epilogue, spare + y * tile * stride, stride, pixels);
        }
    }
}

void winograd_output(const layer *self, span rows, const char *sums, float *spare) {
    if (self->input.is_bytes) scatter(self, rows, sums, spare, 2, true);
    else if (self->tile == 2) scatter(self, rows, sums, spare, 2, false);
    else scatter(self, rows, sums, spare, 4, false);
}
