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
INLINE void gather_group(const layer *self, const real *line, size_t first, real *to, bool is_inside) {
    const size_t channels = self->channels;
    const size_t dilation = self->x.dilation;
    const size_t size = self->x.size;
    const size_t matrix_stride = self->left_bytes / sizeof(real);
    for (size_t channel = 0; channel < channels; channel += REALS) {
        reals in[POSITIONS], out[POSITIONS];
        UNROLLED (int i = 0; i < POSITIONS; i++) {
            const size_t x = first + i * dilation;
            if (is_inside || x < size) in[i] = load_reals(line + x * self->input.stride + channel);
            else in[i] = all(0);
        }
        transform_input(in, out, TILE);
        UNROLLED (int i = 0; i < POSITIONS; i++) store_reals(to + i * matrix_stride + channel, out[i]);
    }
}

void winograd_line_input(const layer *self, span rows, char *left) {
    const size_t dilation = self->x.dilation;
    const size_t size = self->x.size;
    for (size_t row = rows.first; row < rows.first + rows.count; row++, left += self->left_row_bytes) {
        const place at = place_of(self, row);
        const real *line = (const real *)self->input.data + at.line * size * self->input.stride;
        real *to = (real *)left;
        for (size_t tap = 0; tap < self->x.kernel; tap += 3, to += self->channels) {
            const size_t first = tap_position(&self->x, at.x, tap);
            if (first < size && first + (POSITIONS - 1) * dilation < size) gather_group(self, line, first, to, true);
            else gather_group(self, line, first, to, false);
        }
    }
}

// A tile's outputs are one dilation apart, so the epilogue takes the tensors as if their pixels were that much wider.
void winograd_line_output(const layer *self, span rows, const reals *sums, size_t first_in_block) {
    const size_t width = self->x.output_size;
    const size_t dilation = self->x.dilation;
    const size_t matrix_stride = self->sums_bytes / sizeof(reals);
    const operand output = self->epilogue.output;
    const operand residual = self->epilogue.residual;
    epilogue post_ops = self->epilogue;
    post_ops.output.stride *= dilation;
    post_ops.residual.stride *= dilation;
    for (size_t row = 0; row < rows.count; row++) {
        const place at = place_of(self, rows.first + row);
        if (at.x >= width) continue;
        const size_t pixel = at.line * width + at.x;
        const span pixels = {0, at.x + (TILE - 1) * dilation < width ? TILE : divide_up(width - at.x, dilation)};
        post_ops.output.data = (real *)output.data + pixel * output.stride;
        if (residual.data) post_ops.residual.data = (real *)residual.data + pixel * residual.stride;
        for (size_t panel = 0; panel < panel_count(self); panel++) {
            reals outputs[TILE][EPILOGUE_VECTORS], in[POSITIONS], out[TILE];
            const span part = vectors_of_panel(self, panel);
            const reals *from = sums + place_of_sums(self, part, first_in_block + row);
            for (size_t vector = 0; vector < part.count; vector++) {
                UNROLLED (int i = 0; i < POSITIONS; i++) in[i] = from[i * matrix_stride + vector];
                transform_sums(in, out, TILE, false);
                UNROLLED (int i = 0; i < TILE; i++) outputs[i][vector] = out[i];
            }
            finish_reals(&post_ops, &(sums_block){outputs[0], EPILOGUE_VECTORS, pixels, part});
        }
    }
}
