// Dynamic quantisation: rounds the rows that a layer takes to 8 bits, by the formulas of the reference driver.
#include "linear.h"

typedef struct { float low, high; } range;
// A step is `round(x * factor) + zero`, or else `round(x / unit) + zero` if the factor is 0.
typedef struct { float unit, factor, zero; } grid;
typedef struct { const quantized_linear *layer; rounded_rows rows; grid of_tensor; size_t tasks; } job;

// It includes 0.
INLINE range range_of(const float *x, size_t count) {
    floats lows[2] = {0}, highs[2] = {0};
    size_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        UNROLLED (int half = 0; half < 2; half++) {
            lows[half] = smaller(lows[half], load(x + i + half * LANES));
            highs[half] = larger(highs[half], load(x + i + half * LANES));
        }
    for (; i < count; i += LANES) {
        lows[0] = smaller(lows[0], load_some(x + i, count - i));
        highs[0] = larger(highs[0], load_some(x + i, count - i));
    }
    return (range){-largest_of(-smaller(lows[0], lows[1])), largest_of(larger(highs[0], highs[1]))};
}

// A range so narrow that its steps are no normal floats counts as all zeros.
#define NARROWEST 0x1p-118f

static grid grid_of_tensor(range all) {
    if (all.high - all.low < NARROWEST) return (grid){1, 0, -128};
    const float unit = (all.high - all.low) / 255;
    return (grid){unit, 0, __builtin_rintf(-all.low / unit) - 128};
}

static grid grid_of_row(range all) {
    const float factor = all.high - all.low < NARROWEST ? 1 : 255 / (all.high - all.low);
    volatile const float lowest = all.low * factor;  // or it would be fused with the subtraction
    return (grid){1 / factor, factor, __builtin_rintf(-128 - lowest)};
}

INLINE grid grid_of_block(range all) {
    const float largest = all.high > -all.low ? all.high : -all.low;
    return largest < NARROWEST ? (grid){1, 1, 0} : (grid){largest / 127, 127 / largest, 0};
}

// Within each four, the even steps come first. That is how the bytes of a word come apart into pairs.
INLINE void store_wide_steps(int16_t *to, ints steps) {
    ints ordered;
    UNROLLED (int lane = 0; lane < LANES; lane++)
        ordered[lane] = steps[lane % 4 == 1 ? lane + 1 : lane % 4 == 2 ? lane - 1 : lane];
    *(few_shorts *)to = __builtin_convertvector(ordered, few_shorts);
}

// Fills the block up with steps of 0, and may spill by a vector. Returns the sum of the steps.
INLINE int32_t round_block(const quantized_linear *self, const float *x, size_t count, grid by, char *to) {
    const floats low = splat(-128 - by.zero), high = splat(127 - by.zero);
    ints total = {0};
    for (size_t i = 0; i < self->block; i += LANES) {
        ints steps = {0};
        if (i < count) {
            const floats scaled = by.factor ? load(x + i) * by.factor : load(x + i) / by.unit;
            steps = (nearest(clamp(scaled, low, high)) + (int32_t)by.zero) & (lane_numbers() < (int32_t)(count - i));
        }
        if (step_bytes(self) == 2) store_wide_steps((int16_t *)to + i, steps);
        else *(few_bytes *)(to + i) = narrow(steps);
        total += steps;
    }
    return total_of_ints(total);
}

// Each start serves a word of steps and the next one, and lies at the first one's place.
static void store_starts(const quantized_linear *self, char *steps, size_t starts_offset) {
    typedef uint64_t word_pairs __attribute__((vector_size(sizeof(ints))));
    for (size_t i = 0; i < starts_offset; i += sizeof(ints)) {
        const shorts parts = add_small_quads((shorts){0}, self->zero * 0x01010101 - (ints){0}, *(ints *)(steps + i));
        *(shorts *)(steps + starts_offset + i) = -(parts + (shorts)((word_pairs)parts >> 32));
    }
}

static void round_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const quantized_linear self = *work->layer;
    const span own = share_of(self.rows, work->tasks, task);
    for (size_t row = own.first; row < own.first + own.count; row++) {
        const float *x = self.input + row * self.depth;
        char *steps = work->rows.data + row * work->rows.row_bytes;
        block_terms *terms = (block_terms *)(steps + work->rows.terms_offset);
        grid by = self.grid == GRID_ROWS ? grid_of_row(range_of(x, self.depth)) : work->of_tensor;
        for (size_t first = 0; first < self.depth; first += self.block, terms++) {
            const size_t count = least(self.block, self.depth - first);
            if (self.grid == GRID_BLOCKS) by = grid_of_block(range_of(x + first, count));
            const int32_t total = round_block(&self, x + first, count, by, steps + first * step_bytes(&self));
            *terms = (block_terms){by.unit, total, -total * (self.zero - weight_bias(&self)), -by.zero * by.unit};
        }
        if (sums_in_shorts(&self)) store_starts(&self, steps, work->rows.starts_offset);
    }
}

void round_input(const quantized_linear *self, rounded_rows rows, environment *shared) {
    const size_t count = self->rows * self->depth;
    void *pool = pool_for(shared, 2 * count);
    job work = {self, rows, .tasks = task_count(pool, self->rows)};
    if (self->grid == GRID_TENSOR) work.of_tensor = grid_of_tensor(range_of(self->input, count));
    spread(pool, round_rows, &work, work.tasks);
}
