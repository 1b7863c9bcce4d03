// Kernels that only move elements.

#include "elements.cl"

// Copies any view, and pads. An element that has no place in the input is `fill`.
kernel void rearrange(LAUNCH, ELEMENTS_IN input, ADDRESSES(input), int keeps_slices, element fill,
                      ELEMENTS_OUT result, int2 result_layout, int width) {
    POSITION_OR_RETURN(slice, row);
    const int start = ROW_START(input, row);
    element4 value = fill;
    if (start >= 0) {
        const int4 own = input_channels[slice];
        const int4 at = start + own;
        const int4 is_read = own >= 0 && is_channel(slice, width);
        if (keeps_slices) {
            value = LOAD_ELEMENTS(input, at.x / 4);
        } else {
            if (is_read.x) value.x = LOAD_ELEMENT(input, at.x);
            if (is_read.y) value.y = LOAD_ELEMENT(input, at.y);
            if (is_read.z) value.z = LOAD_ELEMENT(input, at.z);
            if (is_read.w) value.w = LOAD_ELEMENT(input, at.w);
        }
    }
    STORE_ELEMENTS(value, result, SLICE_IN(result, row, slice), slice, width);
}

// This is a reshape that moves the padding.
kernel void rewrap(LAUNCH, ELEMENTS_IN input, int2 input_layout, int input_width, ELEMENTS_OUT result, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 index = row * width + four_from(slice * 4, width);
    const int4 at = 4 * input_layout.x + index + index / input_width * (4 * input_layout.y - input_width);
    const element4 value = (element4)(LOAD_ELEMENT(input, at.x), LOAD_ELEMENT(input, at.y),
                                      LOAD_ELEMENT(input, at.z), LOAD_ELEMENT(input, at.w));
    STORE_ELEMENTS(value, result, row * work.x + slice, slice, width);
}

// Writes one part of a concatenation, from `first_row` of each run of the result and from `first_channel`.
kernel void place(LAUNCH, ELEMENTS_IN part, int2 part_layout, int part_width, int part_run, ELEMENTS_OUT result,
                  int2 result_layout, int width, int rows_in_run, int first_row, int first_channel) {
    POSITION_OR_RETURN(slice, row);
    const int run = row / part_run;
    const int target_row = run * (rows_in_run - part_run) + first_row + row;
    const int source = SLICE_IN(part, row, 0);
    const int target = SLICE_IN(result, target_row, first_channel / 4 + slice);
    const int channel = slice * 4 - first_channel % 4;
    const bool owns_padding = first_channel + part_width == width;
    if (first_channel % 4 == 0 && (channel + 4 <= part_width || owns_padding)) {
        WRITE_ELEMENTS(LOAD_ELEMENTS(part, source + slice), result, target);
        return;
    }
    for (int lane = max(-channel, 0); lane < 4; lane++) {
        if (channel + lane < part_width)
            WRITE_ELEMENT(LOAD_ELEMENT(part, 4 * source + channel + lane), result, 4 * target + lane);
        else if (owns_padding) WRITE_ELEMENT((element)0, result, 4 * target + lane);
    }
}
