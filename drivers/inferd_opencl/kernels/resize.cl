// Linear interpolation. For each column and line of the result, the host gives its position in the input.

#include "common.cl"

// An axis that keeps its size is left alone. Along another, a NaN spreads even where its fraction is 0, as on the CPU.
INLINE float4 between(float4 before, float4 after, float fraction, int keeps_size) {
    return keeps_size ? before : before * (1.0f - fraction) + after * fraction;
}

kernel void resize(LAUNCH, SOURCE_ROWS(input), TARGET_ROWS(result), int channels, int2 input_size, int2 output_size,
                   global const float *restrict columns, global const float *restrict lines, float8 stage) {
    POSITION_OR_RETURN(slice, pixel);
    const int line = pixel / output_size.x;
    const int image = line / output_size.y;
    const float2 position = (float2)(columns[pixel - line * output_size.x], lines[line - image * output_size.y]);
    const int2 before = convert_int2(position);
    const int2 after = min(before + 1, input_size - 1);
    const float2 fraction = position - convert_float2(before);
    const int2 keeps_size = input_size == output_size;
#define PIXEL(column, from_line) LOAD_ROWS(input, (image * input_size.y + from_line) * input_size.x + column, slice)
    const float4 left = between(PIXEL(before.x, before.y), PIXEL(before.x, after.y), fraction.y, keeps_size.y);
    const float4 right = between(PIXEL(after.x, before.y), PIXEL(after.x, after.y), fraction.y, keeps_size.y);
    const float4 value = between(left, right, fraction.x, keeps_size.x);
    STORE_ROWS(apply_output_stage(value, stage), result, pixel, slice, channels);
}
