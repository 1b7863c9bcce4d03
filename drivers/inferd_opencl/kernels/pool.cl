// Maximum and average pools. Pairs are (width, height). An average divides by the number of its taps that lie in the
// `counted` rectangle, which is (left, top, right, bottom) and may include padding.

#include "common.cl"

kernel void pool(LAUNCH, SOURCE_ROWS(input), TARGET_ROWS(result), int channels, int2 input_size, int2 output_size,
                 int2 taps, int2 strides, int2 dilations, int2 padding, int is_average, int4 counted, float8 stage) {
    POSITION_OR_RETURN(slice, pixel);
    const int line = pixel / output_size.x;
    const int image = line / output_size.y;
    const int2 corner = (int2)(pixel - line * output_size.x, line - image * output_size.y) * strides - padding;

    float4 value = is_average ? 0.0f : -INFINITY;
    int count = 0;
    for (int tap_y = 0; tap_y < taps.y; tap_y++) {
        for (int tap_x = 0; tap_x < taps.x; tap_x++) {
            const int x = corner.x + tap_x * dilations.x;
            const int y = corner.y + tap_y * dilations.y;
            count += x >= counted.x && y >= counted.y && x < counted.z && y < counted.w;
            if ((uint)x >= (uint)input_size.x || (uint)y >= (uint)input_size.y) continue;
            const float4 next = LOAD_ROWS(input, (image * input_size.y + y) * input_size.x + x, slice);
            value = is_average ? value + next : nan_max(value, next);
        }
    }
    if (is_average) value /= (float)count;
    STORE_ROWS(apply_output_stage(value, stage), result, pixel, slice, channels);
}
