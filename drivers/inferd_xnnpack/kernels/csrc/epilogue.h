// Turns sums into a layer's output: scale, bias, activation, residual and rounding in one pass.
#pragma once

// A quantised layer's sums are int32, whichever way they were multiplied.
INLINE bool is_quantized(const epilogue *self) { return self->output.is_bytes; }

// Stores sums that were multiplied as floats. Those of a quantised layer are whole, so they lose nothing.
INLINE void store_sums(const epilogue *self, float *to, floats sums) {
    if (is_quantized(self)) *(ints *)to = __builtin_convertvector(sums, ints);
    else store(to, sums);
}

// Callers pass `has_residual` as a constant.
INLINE void float_epilogue(
    const epilogue *self, floats sums, size_t channel, size_t at, size_t count, bool has_residual) {
    floats y = sums * load(self->scale + channel) + load((const float *)self->bias + channel);
    y = clamp(y, splat(self->low), splat(self->high));
    if (has_residual) {
        y += load((const float *)self->residual.data + at);
        y = clamp(y, splat(self->sum_low), splat(self->sum_high));
    }
    store_partial((float *)self->output.data + at, y, count);
}

// Each branch has the same operations as XNNPACK's kernels, since each operation rounds.
INLINE floats rescale(const epilogue *self, ints sums, size_t channel) {
#if defined(__aarch64__)
    if (self->requantization == RNDNU) {
        int32x4_t scaled = vqdmulhq_n_s32(sums << self->left_shift, self->multiplier);
        return vcvtq_f32_s32(vrshlq_s32(scaled, vdupq_n_s32(-self->right_shift)));
    }
    if (self->requantization == RNDNU16) {
        int16x4_t shifted = vqmovn_s32(vqrshlq_s32(sums, vdupq_n_s32(self->left_shift)));
        return vcvtq_f32_s32(vmovl_s16(vqrdmulh_n_s16(shifted, self->multiplier)));
    }
#endif
    return __builtin_convertvector(sums, floats) * load(self->scale + channel);
}

INLINE void quantized_epilogue(
    const epilogue *self, ints sums, size_t channel, size_t at, size_t count, bool has_residual) {
    sums += *(const ints *)((const int32_t *)self->bias + channel);
    floats y = clamp(rescale(self, sums, channel), splat(self->low), splat(self->high));
    if (has_residual) {
        ints total = nearest(y) * self->layer_multiplier +
                     load_centered(self->residual, at) * self->residual_multiplier;
        total = (total + (1 << (self->sum_shift - 1))) >> self->sum_shift;
        y = clamp(__builtin_convertvector(total, floats), splat(self->sum_low), splat(self->sum_high));
    }
    store_quantized(self->output, at, y, count);
}

// Whether the output is whole vectors of floats. A kernel applies such an epilogue while its sums are in registers.
INLINE bool fits_registers(const epilogue *self) { return !is_quantized(self) && self->channels % LANES == 0; }

void apply_epilogue(const epilogue *, const float *sums, size_t stride, span pixels);
