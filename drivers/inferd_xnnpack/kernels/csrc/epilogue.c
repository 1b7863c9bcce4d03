// The epilogue as a pass of its own, over sums in memory.
#include "kernels.h"

INLINE void finish_vector(
    const epilogue *self, floats sums, size_t channel, size_t at, size_t count, bool has_residual, bool is_bytes) {
    if (is_bytes) finish_bytes(self, (ints)sums, channel, at, count, has_residual);
    else finish_floats(self, sums, channel, at, count, has_residual);
}

// By value, so that the compiler knows that no store changes it.
INLINE void finish(epilogue self, const float *sums, size_t stride, span pixels, bool has_residual, bool is_bytes) {
    size_t rest = self.channels % LANES, whole = self.channels - rest, at = pixels.first * self.channels;
    for (size_t pixel = 0; pixel < pixels.count; pixel++, sums += stride, at += self.channels) {
        for (size_t channel = 0; channel < whole; channel += LANES)
            finish_vector(&self, load(sums + channel), channel, at + channel, LANES, has_residual, is_bytes);
        if (!rest) continue;
        // A whole vector is quicker, where it spills only into pixels that are still to come.
        if ((pixels.count - pixel) * self.channels >= whole + LANES)
            finish_vector(&self, load(sums + whole), whole, at + whole, LANES, has_residual, is_bytes);
        else
            finish_vector(&self, load(sums + whole), whole, at + whole, rest, has_residual, is_bytes);
    }
}

void finish_pixels(const epilogue *self, const float *sums, size_t stride, span pixels) {
    const bool has_residual = self->residual.data;
    if (is_quantized(self) && has_residual) finish(*self, sums, stride, pixels, true, true);
    else if (is_quantized(self)) finish(*self, sums, stride, pixels, false, true);
    else if (has_residual) finish(*self, sums, stride, pixels, true, false);
    else finish(*self, sums, stride, pixels, false, false);
}
