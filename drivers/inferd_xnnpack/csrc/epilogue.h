// From sums to a layer's output: scale, bias, activation, residual and rounding in one pass.
#pragma once

// Callers pass the last two as constants.
INLINE void finish_vector(const epilogue *self, floats sums, size_t channel, size_t at, size_t count,
                          bool has_residual, bool is_bytes) {
    floats y = sums * load(self->scale + channel) + load(self->bias + channel);
    y = clamp(y, splat(self->low), splat(self->high));
    if (has_residual) {
        if (self->rounds_first) y = y + ROUNDER - ROUNDER;
        y = y * self->own_factor + load_operand(self->residual, at, self->residual.is_bytes) * self->residual_factor;
        y = clamp(y, splat(self->last_low), splat(self->last_high));
    }
    store_operand(self->output, at, y, count, is_bytes);
}

// Whole vectors of floats. A kernel of floats applies such an epilogue itself, while its sums are in registers.
INLINE bool is_plain(const epilogue *self) {
    return !(self->output.is_bytes || self->residual.is_bytes || self->rounds_first || self->channels % LANES);
}

// A copy, of which the compiler knows that, and that no store changes it.
INLINE epilogue as_plain(epilogue self) {
    self.residual.is_bytes = self.rounds_first = false;
    return self;
}

void finish_pixels(const epilogue *, const float *sums, size_t stride, span pixels);
