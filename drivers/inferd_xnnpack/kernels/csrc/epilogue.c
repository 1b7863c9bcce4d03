// The epilogue as a pass of its own, over sums in memory.
#include "kernels.h"

INLINE void vector_epilogue(
    const epilogue *self, floats sums, size_t channel, size_t at, size_t count, bool has_residual, bool is_bytes) {
    if (is_bytes) quantized_epilogue(self, (ints)sums, channel, at, count, has_residual);
    else float_epilogue(self, sums, channel, at, count, has_residual);
}

// The epilogue is passed by value, so that the compiler knows that no store changes it.
INLINE void run_epilogue(
    epilogue self, const float *sums, size_t stride, span pixels, bool has_residual, bool is_bytes) {
    size_t rest = self.channels % LANES;
    size_t whole = self.channels - rest;
    size_t at = pixels.first * self.channels;
    for (size_t pixel = 0; pixel < pixels.count; pixel++, sums += stride, at += self.channels) {
        for (size_t channel = 0; channel < whole; channel += LANES)
            vector_epilogue(&self, load(sums + channel), channel, at + channel, LANES, has_residual, is_bytes);
        if (!rest) continue;
        // A whole vector is quicker, where it spills only into pixels that are still to come.
        if ((pixels.count - pixel) * self.channels >= whole + LANES)
            vector_epilogue(&self, load(sums + whole), whole, at + whole, LANES, has_residual, is_bytes);
        else
            vector_epilogue(&self, load(sums + whole), whole, at + whole, rest, has_residual, is_bytes);
    }
}

void apply_epilogue(const epilogue *self, const float *sums, size_t stride, span pixels) {
    const bool has_residual = self->residual.data;
    if (is_quantized(self) && has_residual) run_epilogue(*self, sums, stride, pixels, true, true);
    else if (is_quantized(self)) run_epilogue(*self, sums, stride, pixels, false, true);
    else if (has_residual) run_epilogue(*self, sums, stride, pixels, true, false);
    else run_epilogue(*self, sums, stride, pixels, false, false);
}
