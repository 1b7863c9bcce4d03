// Combines `count` slices that lie `stride` apart, and divides by `divisor`.
// If `row_width` is not 0, the slices are a row of so many channels, and those are combined too.

#include "common.cl"
#include "team.cl"

#define REDUCTION_PARAMETERS \
    SOURCE input, TARGET result, int width, int reduction, int count, int stride, int row_width, float divisor, \
    float8 stage

// Combines every `step`th of one result's slices, from the slice `start` on.
INLINE float4 combined(global const STORED *input, int item, int start, int step, int reduction, int count, int stride,
                       int row_width) {
    const int outer = item / stride;
    const int first = outer * count * stride + item - outer * stride;
    float4 value = neutral(reduction);
    for (int index = start; index < count; index += step) {
        float4 next = LOAD(input, first + index * stride);
        if (row_width) next = select((float4)neutral(reduction), next, is_channel(index, row_width));
        value = combine(reduction, value, next);
    }
    return value;
}

kernel void reduce(LAUNCH, REDUCTION_PARAMETERS) {
    JOIN_TEAM(member, item);
    float4 value = combined(input, item, member, TEAM, reduction, count, stride, row_width);
    value = across_team(reduction, value, exchange);
    if (row_width) value = across_lanes(reduction, value);

    const int slices = slices_of(width);
    if (member == 0 && !IS_SPARE_TEAM)
        store(apply_output_stage(value / divisor, stage), result, item / slices, item % slices, width, flags);
}

// One work item takes all the slices, where they are too few to occupy a team.
kernel void reduce_few(LAUNCH, REDUCTION_PARAMETERS) {
    POSITION_OR_RETURN(slice, row);
    float4 value = combined(input, row * work.x + slice, 0, 1, reduction, count, stride, row_width);
    if (row_width) value = across_lanes(reduction, value);
    store(apply_output_stage(value / divisor, stage), result, row, slice, width, flags);
}
