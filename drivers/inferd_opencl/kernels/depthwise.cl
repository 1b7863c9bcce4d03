// A convolution of each channel by itself. A work item takes four pixels of a row. Pairs are (width, height).
//
// With TAPS and STRIDE, the window's width is known and undilated, and each pixel of the input is loaded once a row.

#include "layer.cl"

kernel void convolve_depthwise(LAUNCH, SOURCE_ROWS(input), SOURCE weights, int2 input_size, int2 output_size,
                               int2 taps, int2 strides, int2 dilations, int2 padding, int items_in_row, EPILOGUE) {
    POSITION_OR_RETURN(slice, item);
    const int slices = work.x;
    const int line = item / items_in_row;
    const int x = (item - line * items_in_row) * 4;
    const int image = line / output_size.y;
    const int y = line - image * output_size.y;
    const int left = x * strides.x - padding.x;

    float4 sum0 = 0.0f, sum1 = 0.0f, sum2 = 0.0f, sum3 = 0.0f;
    for (int tap_y = 0; tap_y < taps.y; tap_y++) {
        const int from_y = y * strides.y - padding.y + tap_y * dilations.y;
        if (from_y < 0 || from_y >= input_size.y) continue;
        const int line_start = (image * input_size.y + from_y) * input_size.x;
#define PIXEL(at) ((uint)(at) < (uint)input_size.x ? LOAD_ROWS(input, line_start + (at), slice) : (float4)0.0f)
#ifdef TAPS
        float4 pixels[3 * STRIDE + TAPS];
#pragma unroll
        for (int at = 0; at < 3 * STRIDE + TAPS; at++) pixels[at] = PIXEL(left + at);
#define UNDER(output) pixels[output * STRIDE + tap_x]
#pragma unroll
        for (int tap_x = 0; tap_x < TAPS; tap_x++) {
#else
#define UNDER(output) PIXEL(left + output * strides.x + tap_x * dilations.x)
        for (int tap_x = 0; tap_x < taps.x; tap_x++) {
#endif
            const float4 weight = LOAD(weights, (tap_y * taps.x + tap_x) * slices + slice);
            sum0 += UNDER(0) * weight;
            sum1 += UNDER(1) * weight;
            sum2 += UNDER(2) * weight;
            sum3 += UNDER(3) * weight;
        }
    }

    for (int at = x; at < min(x + 4, output_size.x); at++) {
        APPLY_EPILOGUE(sum0, line * output_size.x + at, slice);
        sum0 = sum1;
        sum1 = sum2;
        sum2 = sum3;
    }
}
