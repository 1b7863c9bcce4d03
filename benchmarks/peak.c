// Multiplies and adds floats in registers, with enough separate sums to keep every pipeline full.
#include <stddef.h>

#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#else
enum { LANES = 4, SUMS = 12 };
#endif

#if defined(__x86_64__)
#define IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#else
#define IN_REGISTER(x) __asm__ volatile("" : "+w"(x))
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));

// Returns the number of multiply-adds.
size_t multiply_add(size_t turns) {
    floats sums[SUMS] = {0};
    floats factor = {0};
    for (size_t turn = 0; turn < turns; turn++) {
        _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) {
            IN_REGISTER(factor);
            floats sum = sums[i] + factor * factor;
            IN_REGISTER(sum);
            sums[i] = sum;
        }
    }
    return turns * SUMS * LANES;
}
