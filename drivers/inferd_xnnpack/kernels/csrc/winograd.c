// Winograd's algorithm for a 3x3 kernel, with tiles of 2x2 or 4x4 outputs.
//
// With strides of 2, the outer taps read the even pixels, and are a kernel of two taps there. The middle tap reads the
// odd pixels as they are. A tile of 4 outputs then takes 9 products along each axis, where the plain way takes 12.
//
// A quantised layer has tiles of 2x2 and is exact: its transformed inputs are 16-bit integers, and so are its weights,
// which are doubled along each axis.
#include "winograd.h"

typedef struct { size_t image, y, x; } corner;

// Each kind of tile gets loops of its own.
typedef enum { BYTES_2, REALS_2, REALS_4, STRIDED_4 } tile_kind;

INLINE int outputs_of(tile_kind kind) { return kind <= REALS_2 ? 2 : 4; }
INLINE int positions_of(tile_kind kind) { return kind == STRIDED_4 ? STRIDED_POSITIONS : outputs_of(kind) + 2; }

// Two taps are three of which the first is 0, so the first position of those is left out.
INLINE void transform_pixels(const reals *d, reals *out, tile_kind kind) {
    if (kind != STRIDED_4) return transform_input(d, out, outputs_of(kind));
    reals even[MAX_POSITIONS];
    transform_input((const reals[]){d[0], d[0], d[2], d[4], d[6], d[8]}, even, 4);
    UNROLLED (int i = 0; i < 5; i++) out[i] = even[i + 1];
    UNROLLED (int i = 0; i < 4; i++) out[5 + i] = d[2 * i + 1];
}

INLINE void transform_products(const reals *m, reals *out, tile_kind kind) {
    if (kind != STRIDED_4) return transform_sums(m, out, outputs_of(kind), kind == BYTES_2);
    transform_sums((const reals[]){m[5], m[0], m[1], m[2], m[3], m[4]}, out, 4, false);
    UNROLLED (int i = 1; i < 4; i++) out[i] += m[5 + i];
}

INLINE corner corner_of(const layer *self, size_t row, size_t tile) {
    size_t across = divide_up(self->x.output_size, tile);
    size_t down = divide_up(self->y.output_size, tile);
    return (corner){row / across / down, row / across % down * tile, row % across * tile};
}

// Moves on by so many pixels, which end within the line of tiles.
INLINE corner after(const layer *self, corner at, size_t pixels, size_t tile) {
    if (at.x + pixels < self->x.output_size) return (corner){at.image, at.y, at.x + pixels};
    return at.y + tile < self->y.output_size ? (corner){at.image, at.y + tile, 0} : (corner){at.image + 1, 0, 0};
}

// A window says where a tile's pixels lie in the input. The first one may be in the padding.
typedef struct { size_t top, first, start; } window;

INLINE window window_of(const layer *self, corner at) {
    const size_t top = at.y * self->y.stride - self->y.pad_before;
    const size_t first = at.x * self->x.stride - self->x.pad_before;
    return (window){top, first, ((at.image * self->y.size + top) * self->x.size + first) * self->input.stride};
}

INLINE void gather_real_tile(const layer *self, window at, char *left, tile_kind kind, bool is_inside) {
    const int positions = positions_of(kind);
    const real *input = self->input.data;
    const size_t channels = self->channels;
    const size_t stride = self->input.stride;
    const size_t height = self->y.size;
    const size_t width = self->x.size;
    const size_t matrix_stride = self->left_bytes;
    for (size_t channel = 0; channel < channels; channel += REALS) {
        reals across[STRIDED_POSITIONS][STRIDED_POSITIONS], line[STRIDED_POSITIONS], out[STRIDED_POSITIONS];
        UNROLLED (int y = 0; y < positions; y++) {
            UNROLLED (int x = 0; x < positions; x++)
                line[x] = is_inside || (at.top + y < height && at.first + x < width)
                              ? load_reals(input + (at.start + (y * width + x) * stride + channel))
                              : all(0);
            transform_pixels(line, out, kind);
            UNROLLED (int x = 0; x < positions; x++) across[x][y] = out[x];
        }
        char *to = left + channel * sizeof(real);
        UNROLLED (int x = 0; x < positions; x++) {
            transform_pixels(across[x], out, kind);
            UNROLLED (int y = 0; y < positions; y++, to += matrix_stride) store_reals((real *)to, out[y]);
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
    const size_t stride = self->input.stride;
    const size_t height = self->y.size;
    const size_t width = self->x.size;
    const size_t matrix_stride = self->left_bytes;
    for (size_t channel = 0; channel < channels; channel += 2 * LANES) {
        shorts across[4][4], line[4], out[4];
        UNROLLED (int y = 0; y < 4; y++) {
            UNROLLED (int x = 0; x < 4; x++)
                line[x] = is_inside || (at.top + y < height && at.first + x < width)
                              ? load_centered_int16(input, at.start + (y * width + x) * stride + channel)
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

INLINE void gather_tile(const layer *self, window at, char *left, tile_kind kind, bool is_inside) {
    if (kind == BYTES_2) gather_byte_tile(self, at, left, is_inside);
    else gather_real_tile(self, at, left, kind, is_inside);
}

INLINE bool lies_inside(size_t first, size_t count, size_t size) { return first < size && first + count <= size; }

INLINE void gather(const layer *self, span rows, char *left, tile_kind kind) {
    const int tile = outputs_of(kind);
    const int positions = positions_of(kind);
    corner at = corner_of(self, rows.first, tile);
    for (size_t row = 0; row < rows.count; row++, left += self->left_row_bytes, at = after(self, at, tile, tile)) {
        const window pixels = window_of(self, at);
        if (lies_inside(pixels.top, positions, self->y.size) && lies_inside(pixels.first, positions, self->x.size))
            gather_tile(self, pixels, left, kind, true);
        else gather_tile(self, pixels, left, kind, false);
    }
}

#define WITH_TILE_KIND(function, ...) \
    if (reads_bytes(self)) function(__VA_ARGS__, BYTES_2); \
    else if (self->is_strided) function(__VA_ARGS__, STRIDED_4); \
    else if (self->tile == 2) function(__VA_ARGS__, REALS_2); \
    else function(__VA_ARGS__, REALS_4);

void winograd_input(const layer *self, span rows, char *left) { WITH_TILE_KIND(gather, self, rows, left) }

// So many pixels of each line get their epilogue at a time.
enum { STRIP = 16 };

// The outputs are [tile, STRIP, EPILOGUE_VECTORS].
INLINE void transform_tile(const reals *sums, size_t matrix_stride, reals *outputs, tile_kind kind) {
    const int tile = outputs_of(kind);
    reals down[4][STRIDED_POSITIONS], line[STRIDED_POSITIONS], out[4];
    UNROLLED (int x = 0; x < positions_of(kind); x++) {
        UNROLLED (int y = 0; y < positions_of(kind); y++, sums += matrix_stride) line[y] = *sums;
        transform_products(line, out, kind);
        UNROLLED (int y = 0; y < tile; y++) down[y][x] = out[y];
    }
    UNROLLED (int y = 0; y < tile; y++) {
        transform_products(down[y], out, kind);
        UNROLLED (int x = 0; x < tile; x++) outputs[(y * STRIP + x) * EPILOGUE_VECTORS] = out[x];
    }
}

INLINE void scatter(const layer *self, span rows, const reals *sums, size_t first_in_block, tile_kind kind) {
    const int tile = outputs_of(kind);
    const size_t matrix_stride = self->sums_bytes / sizeof(reals);
    const size_t height = self->y.output_size;
    const size_t width = self->x.output_size;
    reals outputs[4 * STRIP * EPILOGUE_VECTORS] __attribute__((aligned(CACHE_LINE_BYTES)));
    corner at = corner_of(self, rows.first, tile);
    for (size_t row = 0, tiles; row < rows.count; row += tiles, at = after(self, at, tiles * tile, tile)) {
        const size_t pixels = min_size(min_size(STRIP, width - at.x), (rows.count - row) * tile);
        tiles = divide_up(pixels, tile);
        for (size_t panel = 0; panel < panel_count(self); panel++) {
            const span part = vectors_of_panel(self, panel);
            const reals *from = sums + place_of_sums(self, part, first_in_block + row);
            for (size_t i = 0; i < tiles; i++)
                for (size_t vector = 0; vector < part.count; vector++)
                    transform_tile(from++, matrix_stride, outputs + i * tile * EPILOGUE_VECTORS + vector, kind);
            for (size_t y = 0; y < min_size(tile, height - at.y); y++) {
                const span line = {(at.image * height + at.y + y) * width + at.x, pixels};
                reals *data = outputs + y * STRIP * EPILOGUE_VECTORS;
                finish_narrow(&self->epilogue, &(sums_block){data, EPILOGUE_VECTORS, line, part});
            }
        }
    }
}

void winograd_output(const layer *self, span rows, const reals *sums, size_t first_in_block) {
    WITH_TILE_KIND(scatter, self, rows, sums, first_in_block)
}
