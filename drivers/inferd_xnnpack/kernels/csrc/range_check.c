// Finds NaN and other values out of range. Floats are compared as integers, which also works for half precision.
#include "kernels.h"

// `ORDERED` makes the bits of a float an integer that sorts as the float does. NaNs sort beyond the infinities.
#define ORDERED(bits, largest) ((bits) < 0 ? (bits) ^ (largest) : (bits))

// The compiler vectorises the loop.
#define DEFINE_CHECK(name, type, largest) \
    static bool name(const range_check *self) { \
        const type *values = self->data; \
        const type low = ORDERED(self->low, largest); \
        const type high = ORDERED(self->high, largest); \
        type lowest = low; \
        type highest = high; \
        for (size_t i = 0; i < self->count; i++) { \
            const type value = ORDERED(values[i], largest); \
            lowest = value < lowest ? value : lowest; \
            highest = value > highest ? value : highest; \
        } \
        return lowest == low && highest == high; \
    }

DEFINE_CHECK(singles_fit, int32_t, INT32_MAX)
DEFINE_CHECK(halves_fit, int16_t, INT16_MAX)

int run_range_check(void *context, environment *env) {
    (void)env;  // Waking threads would take longer than most checks.
    const range_check *self = context;
    return (self->is_half ? halves_fit(self) : singles_fit(self)) ? 0 : DECLINED;
}
