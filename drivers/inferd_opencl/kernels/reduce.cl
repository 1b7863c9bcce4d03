// Combines `count` slices that lie `stride` apart, and divides by `divisor`.
// If `row_width` is not 0, the slices are a row of so many channels, and those are combined too.

#include "common.cl"
#include "team.cl"

kernel void reduce(LAUNCH, SOURCE input, TARGET result, int width, int reduction, int count, int stride, int row_width,
                   float divisor, float8 stage) {
    JOIN_TEAM(member, item);
    const int outer = item / stride;
    const int first = outer * count * stride + item - outer * stride;

    float4 value = neutral(reduction);
    for (int index = member; index < count; index += TEAM) {
        float4 next = LOAD(input, first + index * stride);
        if (row_width) next = select((float4)neutral(reduction), next, is_channel(index, row_width));
        value = combine(reduction, value, next);
    }
    value = across_team(reduction, value, exchange);
    if (row_width) value = across_lanes(reduction, value);

    const int slices = slices_of(width);
    if (member == 0 && !IS_SPARE_TEAM)
        store(apply_output_stage(value / divisor, stage), result, item / slices, item % slices, width, flags);
}
