// The epilogue of a layer that gives floats or halves.
#include "epilogue.h"

#include "activations.h"

// Zero times a finite number leaves the witness as it is, and times any other makes it NaN.
INLINE reals witnessed(reals witness, reals x) {
    if (IS_HALF) witness += x * all(0);
    return witness;
}

INLINE void report_overflow(const epilogue *self, reals witness) {
    if (IS_HALF && any_of((ints)(witness != witness))) __atomic_store_n(self->declines, true, __ATOMIC_RELAXED);
}

INLINE reals addend(const real *residual, int vector, int vectors, size_t lanes) {
    const reals x = load_reals(residual + vector * REALS);
    return IS_HALF && vector == vectors - 1 ? first_lanes_of(x, lanes) : x;
}

// Only a block of whole vectors with no residual is `PLAIN`. Its loop has no branches.
typedef enum { PLAIN, ANY, TO_HALVES } block_kind;

INLINE void store_lanes(char *to, reals x, size_t lanes, block_kind kind) {
#if defined(__aarch64__) && !defined(IN_HALF)
    if (kind == TO_HALVES) {
        const float16x4_t halves = vcvt_f16_f32(x);
        if (lanes == REALS) vst1_f16((float16_t *)to, halves);
        else store_bytes_of(to, (all_bytes)vcombine_f16(halves, halves), lanes * sizeof(float16_t));
        return;
    }
#endif
    if (kind == PLAIN || lanes == REALS) store_reals((real *)to, x);
    else store_bytes_of(to, (all_bytes)x, lanes * sizeof(real));
}

// The last vector has `lanes` channels. What its other lanes hold is never stored, and cannot overflow.
INLINE void finish_pixels(
    const epilogue *self, const sums_block *block, activation function, block_kind kind, int vectors) {
    const size_t channel = block->vectors.first * REALS;
    const size_t lanes = min_size(REALS, self->channels - channel - (vectors - 1) * REALS);
    const size_t element = kind == TO_HALVES ? sizeof(uint16_t) : sizeof(real);
    const size_t stride = self->output.stride * element;
    const size_t step = (REALS + self->gap) * element;
    const size_t sums_stride = block->stride;
    const reals low = all(self->low);
    const reals high = all(self->high);
    const reals *slopes = (const reals *)self->slopes + block->vectors.first;
    const reals *sums = block->data;
    const real *residual = kind == ANY ? self->residual.data : NULL;
    if (residual) residual += block->pixels.first * self->residual.stride + channel;
    char *to = (char *)self->output.data + block->pixels.first * stride + block->vectors.first * step;
    reals biases[EPILOGUE_VECTORS], y[EPILOGUE_VECTORS];
    reals witness = all(0);
    EACH_OF_VECTORS biases[vector] = ((const reals *)self->bias)[block->vectors.first + vector];
    for (size_t left = block->pixels.count; left; left--, sums += sums_stride, to += stride) {
        EACH_OF_VECTORS y[vector] = sums[vector] + biases[vector];
        if (residual && self->adds_first) EACH_OF_VECTORS y[vector] += addend(residual, vector, vectors, lanes);
        EACH_OF_VECTORS {
            witness = witnessed(witness, y[vector]);
            y[vector] = activated(y[vector], function, low, high, function == ACTIVATION_PRELU ? slopes[vector] : low);
            if (function == ACTIVATION_PRELU) witness = witnessed(witness, y[vector]);
        }
        if (residual && !self->adds_first)
            EACH_OF_VECTORS {
                y[vector] += addend(residual, vector, vectors, lanes);
                witness = witnessed(witness, y[vector]);
                y[vector] = within(y[vector], all(self->sum_low), all(self->sum_high));
            }
        if (residual) residual += self->residual.stride;
        EACH_OF_VECTORS store_lanes(to + vector * step, y[vector], vector < vectors - 1 ? REALS : lanes, kind);
    }
    report_overflow(self, witness);
}

INLINE void finish_block(const epilogue *self, const sums_block *block, activation function, int vectors) {
    const bool are_whole = (block->vectors.first + vectors) * REALS <= self->channels;
#if defined(__aarch64__) && !defined(IN_HALF)
    if (self->gives_halves) return finish_pixels(self, block, function, TO_HALVES, vectors);
#endif
    if (are_whole && !self->residual.data) finish_pixels(self, block, function, PLAIN, vectors);
    else finish_pixels(self, block, function, ANY, vectors);
}

static void scale_sums(const epilogue *self, const sums_block *block) {
    const reals *scales = (const reals *)self->scale + block->vectors.first;
    for (size_t pixel = 0; pixel < block->pixels.count; pixel++)
        for (size_t vector = 0; vector < block->vectors.count; vector++)
            block->data[pixel * block->stride + vector] *= scales[vector];
}

// Each activation has a function of its own, so that none saves the registers that another needs.
#define DEFINE_FINISH(name) \
    static void finish_##name(const epilogue *self, const sums_block *block) { \
        WITH_VECTOR_COUNT(block->vectors.count, finish_block, self, block, ACTIVATION_##name) \
    }
#define LIST_FINISH(name) [ACTIVATION_##name] = finish_##name,
#define EACH_ACTIVATION(apply) \
    apply(NONE) apply(CLAMP) apply(PRELU) apply(SIGMOID) apply(SILU) apply(HARD_SWISH) apply(GELU) apply(GELU_TANH)

EACH_ACTIVATION(DEFINE_FINISH)

void finish_reals(const epilogue *self, const sums_block *block) {
    static void (*const functions[])(const epilogue *, const sums_block *) = {EACH_ACTIVATION(LIST_FINISH)};
    if (!IS_HALF && self->scale) scale_sums(self, block);
    functions[self->activation](self, block);
}
