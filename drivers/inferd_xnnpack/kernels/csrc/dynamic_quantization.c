// Dynamic quantisation: rounds the rows that a layer takes to 8 bits, by the formulas of the reference driver.
#include "linear.h"

typedef struct { float low, high; } range;
// A quantised value is `round(x * inverse_scale) + zero_point`. If `inverse_scale` is 0, `x` is divided by `scale`.
typedef struct { float scale, inverse_scale, zero_point; } quantization;

typedef struct {
    const quantized_linear *layer;
    quantized_rows rows;
    quantization of_tensor;
    size_t tasks;
} job;

// The range includes 0.
INLINE range range_of(const float *x, size_t count) {
    floats lows[2] = {0}, highs[2] = {0};
    size_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        UNROLLED (int half = 0; half < 2; half++) {
            lows[half] = vector_min(lows[half], load(x + i + half * LANES));
            highs[half] = vector_max(highs[half], load(x + i + half * LANES));
        }
    for (; i < count; i += LANES) {
        lows[0] = vector_min(lows[0], load_partial(x + i, count - i));
        highs[0] = vector_max(highs[0], load_partial(x + i, count - i));
    }
    return (range){-reduce_max(-vector_min(lows[0], lows[1])), reduce_max(vector_max(highs[0], highs[1]))};
}

// A range so narrow that its scale is no normal float counts as all zeros.
#define MIN_RANGE 0x1p-118f

static quantization tensor_quantization(range all) {
    if (all.high - all.low < MIN_RANGE) return (quantization){1, 0, -128};
    const float scale = (all.high - all.low) / 255;
    return (quantization){scale, 0, __builtin_rintf(-all.low / scale) - 128};
}

static quantization row_quantization(range all) {
    const float inverse_scale = all.high - all.low < MIN_RANGE ? 1 : 255 / (all.high - all.low);
    volatile const float lowest = all.low * inverse_scale;  // It must not be fused with the subtraction.
    return (quantization){1 / inverse_scale, inverse_scale, __builtin_rintf(-128 - lowest)};
}

INLINE quantization block_quantization(range all) {
    const float largest = all.high > -all.low ? all.high : -all.low;
    return largest < MIN_RANGE ? (quantization){1, 1, 0} : (quantization){largest / 127, 127 / largest, 0};
}

// Within each four, the even values come first. That is how the bytes of a word come apart into pairs.
INLINE void store_as_int16(int16_t *to, ints values) {
    ints ordered;
    UNROLLED (int lane = 0; lane < LANES; lane++) {
        const int shift = (lane % 4 == 1) - (lane % 4 == 2);
        ordered[lane] = values[lane + shift];
    }
    *(few_shorts *)to = __builtin_convertvector(ordered, few_shorts);
}

// Fills the block up with zeros, and may spill by a vector. Returns the sum of the quantised values.
INLINE int32_t quantize_block(
    const quantized_linear *self, const float *x, size_t count, quantization params, char *to) {
    const floats low = splat(-128 - params.zero_point);
    const floats high = splat(127 - params.zero_point);
    ints total = {0};
    for (size_t i = 0; i < self->block; i += LANES) {
        ints values = {0};
        if (i < count) {
            const floats scaled =
                params.inverse_scale ? load(x + i) * params.inverse_scale : load(x + i) / params.scale;
            const ints quantized = nearest(clamp(scaled, low, high)) + (int32_t)params.zero_point;
            values = quantized & (lane_numbers() < (int32_t)(count - i));
        }
        if (input_element_bytes(self) == 2) store_as_int16((int16_t *)to + i, values);
        else *(few_bytes *)(to + i) = narrow(values);
        total += values;
    }
    return reduce_add_ints(total);
}

// Each initial sum serves one word of the row and the next one, and is stored at the first one's offset.
static void store_initial_sums(const quantized_linear *self, char *values, size_t initial_offset) {
    typedef uint64_t word_pairs __attribute__((vector_size(sizeof(ints))));
    for (size_t i = 0; i < initial_offset; i += sizeof(ints)) {
        const ints zero_points = self->zero_point * 0x01010101 - (ints){0};
        const shorts parts = dot_small_int8((shorts){0}, zero_points, *(ints *)(values + i));
        *(shorts *)(values + initial_offset + i) = -(parts + (shorts)((word_pairs)parts >> 32));
    }
}

static void quantize_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const quantized_linear self = *work->layer;
    const span own = task_span(self.rows, work->tasks, task);
    for (size_t row = own.first; row < own.first + own.count; row++) {
        const float *x = self.input + row * self.depth;
        char *values = work->rows.data + row * work->rows.row_bytes;
        block_terms *terms = (block_terms *)(values + work->rows.terms_offset);
        quantization params =
            self.input_quantization == QUANTIZE_ROWS ? row_quantization(range_of(x, self.depth)) : work->of_tensor;
        for (size_t first = 0; first < self.depth; first += self.block, terms++) {
            const size_t count = min_size(self.block, self.depth - first);
            if (self.input_quantization == QUANTIZE_BLOCKS) params = block_quantization(range_of(x + first, count));
            char *block = values + first * input_element_bytes(&self);
            const int32_t total = quantize_block(&self, x + first, count, params, block);
            *terms = (block_terms){
                .scale = params.scale,
                .total = total,
                .correction = -total * (self.zero_point - weight_bias(&self)),
                .offset = -params.zero_point * params.scale,
            };
        }
        if (sums_in_shorts(&self)) store_initial_sums(&self, values, work->rows.initial_offset);
    }
}

void quantize_input(const quantized_linear *self, quantized_rows rows, environment *env) {
    const size_t count = self->rows * self->depth;
    void *pool = pool_for(env, 2 * count);
    job work = {self, rows, .tasks = task_count(pool, self->rows)};
    if (self->input_quantization == QUANTIZE_TENSOR) work.of_tensor = tensor_quantization(range_of(self->input, count));
    parallelize(pool, quantize_rows, &work, work.tasks);
}
