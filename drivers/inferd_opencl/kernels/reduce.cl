// Combines `count` slices that lie `step` apart, and divides by `divisor`.
// If `lanes` is not 0, the slices are a row of so many channels, and those are combined too.

#include "common.cl"
#include "team.cl"

kernel void reduce(LAUNCH, SOURCE input, TARGET result, int width, int reduction, int count, int step, int lanes,
                   float divisor, float8 stage) {
    JOIN_TEAM(member, item);
    const int outer = item / step, first = outer * count * step + item - outer * step;

    float4 value = neutral(reduction);
    for (int index = member; index < count; index += TEAM) {
        const float4 next = LOAD(input, first + index * step);
        value = combine(
            reduction, value, lanes ? select((float4)neutral(reduction), next, is_channel(index, lanes)) : next);
    }
    value = across_team(reduction, value, exchange);
    if (lanes) value = across_lanes(reduction, value);

    const int slices = slices_of(width);
    if (member == 0 && !IS_SPARE_TEAM)
        store(settle(value / divisor, stage), result, item / slices, item % slices, width, overflow);
}
