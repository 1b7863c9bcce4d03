// Batched products of two tensors. A work item keeps four rows by four columns in registers.
//
// SCORES: the right operand is transposed, as keys are, and the result is float whatever the storage.
// `starts` has the first slice of both operands for each matrix of the result, and `pitches` their slices from one row
// to the next.

#include "common.cl"

#ifdef SCORES
#define RESULT global float *restrict
#else
#define RESULT TARGET
#endif

kernel void multiply_matrices(LAUNCH, SOURCE left, SOURCE right, global const int2 *restrict starts, int2 pitches,
                              RESULT result, int rows, int depth, int columns, float8 stage) {
    POSITION_OR_RETURN(slice, item);
    const int items = slices_of(rows);
    const int matrix = item / items;
    const int row = (item - matrix * items) * 4;
    const int inner_slices = slices_of(depth);
    const int slices = work.x;
    const int2 start = starts[matrix];
    const int4 lefts = start.x + four_from(row, rows) * pitches.x;
#ifdef SCORES
    const int4 keys = start.y + four_from(slice * 4, columns) * pitches.y;
#endif

    float4 sum0 = 0.0f, sum1 = 0.0f, sum2 = 0.0f, sum3 = 0.0f;
    for (int inner = 0; inner < inner_slices; inner++) {
#ifdef SCORES
        const float4 a = LOAD(right, keys.x + inner);
        const float4 b = LOAD(right, keys.y + inner);
        const float4 c = LOAD(right, keys.z + inner);
        const float4 d = LOAD(right, keys.w + inner);
        const float4 x = (float4)(a.x, b.x, c.x, d.x);
        const float4 y = (float4)(a.y, b.y, c.y, d.y);
        const float4 z = (float4)(a.z, b.z, c.z, d.z);
        const float4 w = (float4)(a.w, b.w, c.w, d.w);
#else
#define RIGHT(at) ((at) < depth ? LOAD(right, start.y + (at) * pitches.y + slice) : (float4)0.0f)
        const float4 x = RIGHT(4 * inner);
        const float4 y = RIGHT(4 * inner + 1);
        const float4 z = RIGHT(4 * inner + 2);
        const float4 w = RIGHT(4 * inner + 3);
#endif
#define ADD_PRODUCTS(sum, first) \
    { \
        const float4 factors = LOAD(left, first + inner); \
        sum = sum + factors.x * x + factors.y * y + factors.z * z + factors.w * w; \
    }
        ADD_PRODUCTS(sum0, lefts.x)
        ADD_PRODUCTS(sum1, lefts.y)
        ADD_PRODUCTS(sum2, lefts.z)
        ADD_PRODUCTS(sum3, lefts.w)
    }

    for (int at = row; at < min(row + 4, rows); at++) {
#ifdef SCORES
        WRITE_FLOAT(sum0, result, (matrix * rows + at) * slices + slice);  // Softmax ignores the padding.
#else
        store(apply_output_stage(sum0, stage), result, matrix * rows + at, slice, columns, flags);
#endif
        sum0 = sum1;
        sum1 = sum2;
        sum2 = sum3;
    }
}
