// Dense, grouped and transposed convolutions. A work item keeps four pixels of a row by eight channels in registers.
//
// POINTWISE: there is no window, and all pixels are one row. That is also a fully connected layer.
// SCALED: a pointwise layer's input is multiplied by its image's row of `scales`. Each image is then one row.
// TRANSPOSED: the four pixels are a stride apart, so that the same taps reach them.
// MIXED_GROUPS: the slices that a block reads hold channels of more than one group.
//
// Weights are [block][tap][slice] tiles. A block reads `depth` slices from its entry of `first_slices` on, which is how
// groups are kept apart. Padding is read from `zeros`, so the inner loop has no test. Pairs are (width, height),
// and `group` is the (inputs, outputs) of one group.

#include "layer.cl"

#ifdef MIXED_GROUPS
// `channel` is the input's place in each output's group. A weight of zero cannot stand in for this test, since it
// would turn another group's infinity into a NaN.
INLINE float8 own_product(float input, factor8 weights, int8 channel, int group_inputs) {
    const int8 is_own = channel >= (int8)0 && channel < (int8)group_inputs;
    return select((float8)0.0f, input * convert_float8(weights), is_own);
}

INLINE float8 add_own_products(float8 sum, float4 input, Tile tile, int8 channel, int group_inputs) {
    sum += own_product(input.x, tile.x, channel, group_inputs);
    sum += own_product(input.y, tile.y, channel + 1, group_inputs);
    sum += own_product(input.z, tile.z, channel + 2, group_inputs);
    return sum + own_product(input.w, tile.w, channel + 3, group_inputs);
}

#define ADD_PRODUCTS(sum, pixel) add_own_products(sum, LOAD(pixel, slice), tile, first_channel + 4 * slice, group.x)
#elif defined(SCALED)
#define ADD_PRODUCTS(sum, pixel) \
    add_products(sum, LOAD_FACTORS(pixel, slice) * LOAD_FACTORS(scales, SLICE_IN(scales, image, slice)), tile)
#else
#define ADD_PRODUCTS(sum, pixel) add_products(sum, LOAD_FACTORS(pixel, slice), tile)
#endif

kernel void convolve(LAUNCH, SOURCE_ROWS(input), SOURCE_ROWS(scales), SOURCE weights, SOURCE zeros, TABLE first_slices,
                     int depth, int2 group, int2 input_size, int2 output_size, int2 taps, int2 strides, int2 dilations,
                     int2 padding, int items_in_row, EPILOGUE) {
    POSITION_OR_RETURN(block, item);
#ifdef POINTWISE
    taps = strides = dilations = 1;
    padding = 0;
#ifdef SCALED
    const int line = item / items_in_row;
#else
    const int line = 0;
#endif
    const int place = item - line * items_in_row;
    const int image = line;
    const int y = 0;
#else
    const int line = item / items_in_row;
    const int place = item - line * items_in_row;
    const int image = line / output_size.y;
    const int y = line - image * output_size.y;
#endif
#ifdef TRANSPOSED
    const int x = place / strides.x * 4 * strides.x + place % strides.x;
    const int output_stride = strides.x;
    const int input_stride = 1;
#else
    const int x = place * 4;
    const int output_stride = 1;
    const int input_stride = strides.x;
#endif

    float8 sum0 = 0.0f, sum1 = 0.0f, sum2 = 0.0f, sum3 = 0.0f;
    const int first_slice = first_slices[block];
#ifdef MIXED_GROUPS
    const int8 outputs = 8 * block + (int8)(0, 1, 2, 3, 4, 5, 6, 7);
    const int8 first_channel = 4 * first_slice - outputs / group.y * group.x;
#endif
    for (int tap_y = 0; tap_y < taps.y; tap_y++) {
#ifdef TRANSPOSED
        const int reach_y = y + padding.y - tap_y * dilations.y;
        const int from_y = reach_y / strides.y;
        if (from_y * strides.y != reach_y) continue;
#else
        const int from_y = y * strides.y - padding.y + tap_y * dilations.y;
#endif
        if (from_y < 0 || from_y >= input_size.y) continue;
        const int line_start = (image * input_size.y + from_y) * input_size.x;
        for (int tap_x = 0; tap_x < taps.x; tap_x++) {
#ifdef TRANSPOSED
            const int reach_x = x + padding.x - tap_x * dilations.x;
            const int from_x = reach_x / strides.x;
            if (from_x * strides.x != reach_x) continue;
#else
            const int from_x = x * strides.x - padding.x + tap_x * dilations.x;
#endif
#define PIXEL(at) \
    ((uint)(at) < (uint)input_size.x ? input + 4 * SLICE_IN(input, line_start + (at), first_slice) : zeros)
            global const STORED *pixel0 = PIXEL(from_x);
            global const STORED *pixel1 = PIXEL(from_x + input_stride);
            global const STORED *pixel2 = PIXEL(from_x + 2 * input_stride);
            global const STORED *pixel3 = PIXEL(from_x + 3 * input_stride);
            const int first_tile = ((block * taps.y + tap_y) * taps.x + tap_x) * depth;
            for (int slice = 0; slice < depth; slice++) {
                const Tile tile = load_tile(weights, first_tile + slice);
                sum0 = ADD_PRODUCTS(sum0, pixel0);
                sum1 = ADD_PRODUCTS(sum1, pixel1);
                sum2 = ADD_PRODUCTS(sum2, pixel2);
                sum3 = ADD_PRODUCTS(sum3, pixel3);
            }
        }
    }

    // Shifting the sums down keeps them in registers, with one copy of the epilogue.
    for (int at = x; at < min(x + 4 * output_stride, output_size.x); at += output_stride) {
        APPLY_BLOCK_EPILOGUE(sum0, line * output_size.x + at, block);
        sum0 = sum1;
        sum1 = sum2;
        sum2 = sum3;
    }
}
