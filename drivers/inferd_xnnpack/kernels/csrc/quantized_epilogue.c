// The epilogue of a layer that gives bytes. Each step has the same operations as XNNPACK's kernels, since each rounds.
#include "byte_table.h"
#include "epilogue.h"

// So many pixels go through the table at a time.
enum { TABLE_PIXELS = 16 };

INLINE floats rescale(const epilogue *self, ints sums, floats scales) {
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
    (void)self;
    return to_floats(sums) * scales;
}

INLINE floats with_residual(const epilogue *self, ints centered, size_t at) {
    ints total = centered * self->layer_multiplier + load_centered(self->residual, at) * self->residual_multiplier;
    total = (total + (1 << (self->sum_shift - 1))) >> self->sum_shift;
    return clamp(to_floats(total), splat(self->sum_low), splat(self->sum_high));
}

// The epilogue is passed by value, so that the compiler knows that no store changes it.
INLINE void finish_pixels(const epilogue self, const sums_block block, int vectors) {
    const size_t channel = block.vectors.first * LANES;
    const size_t lanes = min_size(LANES, self.channels - channel - (vectors - 1) * LANES);
    const ints *sums = (const ints *)block.data;
    ints biases[EPILOGUE_VECTORS];
    floats scales[EPILOGUE_VECTORS];
    EACH_OF_VECTORS biases[vector] = ((const ints *)self.bias)[block.vectors.first + vector];
    EACH_OF_VECTORS scales[vector] = ((const floats *)self.scale)[block.vectors.first + vector];
#define ROUNDED clamp(rescale(&self, sums[vector] + biases[vector], scales[vector]), splat(self.low), splat(self.high))
#define PLACE_IN(operand) (pixel * self.operand.stride + channel + vector * LANES)
#define COUNT (vector < vectors - 1 ? LANES : lanes)
    const size_t end = block.pixels.first + block.pixels.count;
    if (!self.table) {
        for (size_t pixel = block.pixels.first; pixel < end; pixel++, sums += block.stride)
            EACH_OF_VECTORS {
                floats y = ROUNDED;
                if (self.residual.data) y = with_residual(&self, nearest(y), PLACE_IN(residual));
                store_quantized(self.output, PLACE_IN(output), y, COUNT);
            }
        return;
    }
    all_bytes room[TABLE_PIXELS];
    for (size_t first = block.pixels.first; first < end; first += TABLE_PIXELS) {
        const size_t count = min_size(TABLE_PIXELS, end - first);
        few_bytes *values = (few_bytes *)room;
        for (size_t i = 0; i < count; i++, sums += block.stride)
            EACH_OF_VECTORS *values++ = narrow((ints)(ROUNDED + MAGIC_BIAS));
        look_up(self.table, room, divide_up(count * vectors, 4));
        values = (few_bytes *)room;
        for (size_t pixel = first; pixel < first + count; pixel++, values += vectors)
            EACH_OF_VECTORS {
                if (self.residual.data) {
                    const ints centered = widen_few((const uint8_t *)(values + vector)) - self.table_zero_point;
                    const floats y = with_residual(&self, centered, PLACE_IN(residual));
                    store_quantized(self.output, PLACE_IN(output), y, COUNT);
                } else {
                    store_few_bytes((uint8_t *)self.output.data + PLACE_IN(output), values[vector], COUNT);
                }
            }
    }
}

void finish_bytes(const epilogue *self, const sums_block *block) {
    WITH_VECTOR_COUNT(block->vectors.count, finish_pixels, *self, *block)
}
