// Kernels that only move elements.

#include "common.cl"

// Transposes, slices, pads and broadcasts. An element's place in the input is the sum of three entries: for its run of
// rows, its row in the run, and its channel. A negative entry stands for `fill`.
kernel void rearrange(LAUNCH, SOURCE input, TARGET result, int width, TABLE runs, TABLE rows, int rows_in_run,
                      global const int4 *restrict channels, int keeps_slices, float fill) {
    POSITION_OR_RETURN(slice, row);
    const int run = row / rows_in_run;
    const int run_start = runs[run];
    const int row_start = rows[row - run * rows_in_run];
    float4 value = fill;
    if (run_start >= 0 && row_start >= 0) {
        const int4 own = channels[slice];
        const int4 at = run_start + row_start + own;
        if (keeps_slices) {
            value = LOAD(input, at.x / 4);
        } else {
            if (own.x >= 0) value.x = LOAD_ONE(input, at.x);
            if (own.y >= 0) value.y = LOAD_ONE(input, at.y);
            if (own.z >= 0) value.z = LOAD_ONE(input, at.z);
            if (own.w >= 0) value.w = LOAD_ONE(input, at.w);
        }
    }
    store(value, result, row, slice, width, overflow);
}

// This is a reshape that moves the padding.
kernel void rewrap(LAUNCH, SOURCE input, int input_width, TARGET result, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 index = row * width + four_from(slice * 4, width);
    const int4 at = index + index / input_width * (4 * slices_of(input_width) - input_width);
    const float4 value =
        (float4)(LOAD_ONE(input, at.x), LOAD_ONE(input, at.y), LOAD_ONE(input, at.z), LOAD_ONE(input, at.w));
    store(value, result, row, slice, width, overflow);
}

// Writes one part of a concatenation, from `first_row` of each run of the result and from `first_channel`.
kernel void place(LAUNCH, SOURCE part, int part_width, int part_run, TARGET result, int width, int rows_in_run,
                  int first_row, int first_channel) {
    POSITION_OR_RETURN(slice, row);
    const int run = row / part_run;
    const int target_row = run * (rows_in_run - part_run) + first_row + row;
    const int source = row * slices_of(part_width);
    const int target = target_row * slices_of(width) + first_channel / 4 + slice;
    const int channel = slice * 4 - first_channel % 4;
    const bool owns_padding = first_channel + part_width == width;
    if (first_channel % 4 == 0 && (channel + 4 <= part_width || owns_padding)) {
        WRITE(LOAD(part, source + slice), result, target);
        return;
    }
    for (int lane = max(-channel, 0); lane < 4; lane++) {
        if (channel + lane < part_width)
            WRITE_ONE(LOAD_ONE(part, 4 * source + channel + lane), result, 4 * target + lane);
        else if (owns_padding) WRITE_ONE(0.0f, result, 4 * target + lane);
    }
}
