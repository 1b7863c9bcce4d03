// The small kernels of a model's bookkeeping: lists of sizes, ranges, reductions along one axis, and assertions.
#include "walk.h"

int run_size_values(void *context, environment *env) {
    (void)env;
    const size_values *self = context;
    for (size_t i = 0; i < self->count; i++)
        if (self->type == FLOAT32) ((float *)self->output)[i] = real_of(self->values[i]);
        else store_integer(self->output, i, self->type, self->values[i]);
    return 0;
}

static int64_t modulo(int64_t x, int64_t period) { return (x % period + period) % period; }

static int64_t source_of(padding_mode mode, int64_t place, int64_t size) {
    if (mode == PAD_CONSTANT || (place >= 0 && place < size)) return place;
    if (mode == PAD_EDGE || size == 1) return place < 0 ? 0 : size - 1;
    if (mode == PAD_WRAP) return modulo(place, size);
    const int64_t mirror = mode == PAD_REFLECT ? 2 * size - 2 : 2 * size - 1;
    const int64_t phase = modulo(place, mode == PAD_REFLECT ? mirror : mirror + 1);
    return phase < size ? phase : mirror - phase;
}

int run_index_range(void *context, environment *env) {
    (void)env;
    const index_range self = *(index_range *)context;
    for (int64_t i = 0; i < self.count; i++)
        store_integer(self.output, i, self.type, source_of(self.mode, self.first + i * self.step, self.size));
    return 0;
}

int run_real_range(void *context, environment *env) {
    (void)env;
    const real_range self = *(real_range *)context;
    for (size_t i = 0; i < self.count; i++) {
        volatile const double distance = i * real_of(self.step);  // It must not be fused with the addition.
        if (self.is_double) ((double *)self.output)[i] = real_of(self.first) + distance;
        else ((float *)self.output)[i] = real_of(self.first) + distance;
    }
    return 0;
}

// A NaN wins a maximum and a minimum.
#define COMBINED(function, a, b) \
    (function == REDUCE_SUM       ? a + b \
     : function == REDUCE_PRODUCT ? a * b \
     : function == REDUCE_MAX     ? (a < b || b != b ? b : a) \
                                  : (a > b || b != b ? b : a))

static void accumulate_floats(const reduction *self, size_t start) {
    const float *from = (const float *)self->input + start;
    float *to = (float *)self->output + start;
    for (size_t i = 0; i < self->length * self->inner; i++)
        to[i] = i < self->inner ? from[i] : COMBINED(self->function, to[i - self->inner], from[i]);
}

static void reduce_integers(const reduction *self, size_t outer) {
    for (size_t inner = 0; inner < self->inner; inner++) {
        int64_t result = self->initial;
        for (size_t i = 0; i < self->length; i++) {
            const size_t at = (outer * self->length + i) * self->inner + inner;
            const int64_t value = load_integer(self->input, at, self->type);
            result = COMBINED(self->function, result, value);
            if (self->is_cumulative) store_integer(self->output, at, self->type, result);
        }
        if (!self->is_cumulative) store_integer(self->output, outer * self->inner + inner, self->type, result);
    }
}

int run_reduction(void *context, environment *env) {
    (void)env;
    const reduction self = *(reduction *)context;
    for (size_t outer = 0; outer < self.outer; outer++)
        if (self.type == FLOAT32) accumulate_floats(&self, outer * self.length * self.inner);
        else reduce_integers(&self, outer);
    return 0;
}

int run_assertion(void *context, environment *env) {
    (void)env;
    const assertion *self = context;
    return memchr(self->conditions, 0, self->count) ? REJECTED : 0;
}
