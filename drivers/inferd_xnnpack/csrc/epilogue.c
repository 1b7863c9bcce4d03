// From sums to a layer's output: scale, bias, activation, residual and rounding in one pass.
#include "glue.h"

INLINE void finish_vector(const epilogue *self, const float *sums, size_t channel, size_t at, size_t count,
                          bool has_residual, bool is_bytes) {
    floats y = load(sums + channel) * load(self->scale + channel) + load(self->bias + channel);
    y = clamp(y, splat(self->low), splat(self->high));
    if (has_residual) {
        if (self->rounds_first) y = y + ROUNDER - ROUNDER;
        y = y * self->own_factor + load_operand(self->residual, at, self->residual.is_bytes) * self->residual_factor;
        y = clamp(y, splat(self->last_low), splat(self->last_high));
    }
    store_operand(self->output, at, y, count, is_bytes);
}

// By value, so that the compiler knows that no store changes it.
INLINE void finish(epilogue self, const float *sums, size_t stride, span pixels, bool has_residual, bool is_bytes) {
    size_t rest = self.channels % LANES, whole = self.channels - rest, at = pixels.first * self.channels;
    for (size_t pixel = 0; pixel < pixels.count; pixel++, sums += stride, at += self.channels) {
        for (size_t channel = 0; channel < whole; channel += LANES)
            finish_vector(&self, sums, channel, at + channel, LANES, has_residual, is_bytes);
        if (!rest) continue;
        // A whole vector is quicker, where it spills only into pixels that are still to come.
        if ((pixels.count - pixel) * self.channels >= whole + LANES)
            finish_vector(&self, sums, whole, at + whole, LANES, has_residual, is_bytes);
        else
            finish_vector(&self, sums, whole, at + whole, rest, has_residual, is_bytes);
    }
}

void finish_pixels(const epilogue *self, const float *sums, size_t stride, span pixels) {
    if (self->residual.data) finish(*self, sums, stride, pixels, true, self->output.is_bytes);
    else if (self->output.is_bytes) finish(*self, sums, stride, pixels, false, true);
    else finish(*self, sums, stride, pixels, false, false);
}
