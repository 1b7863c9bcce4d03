// Dynamic quantisation: rounds each run of `count` slices to 256 steps over its own range. That range includes 0, so
// padding changes nothing and stays 0.

#include "common.cl"
#include "team.cl"

kernel void round_to_own_grid(LAUNCH, SOURCE input, TARGET result, int count) {
#pragma OPENCL FP_CONTRACT OFF
    JOIN_TEAM(member, run);

    float4 lows = 0.0f, highs = 0.0f;
    for (int index = member; index < count; index += TEAM) {
        const float4 value = LOAD(input, run * count + index);
        lows = smaller(lows, value);
        highs = larger(highs, value);
    }
    const float low = ACROSS_ROW(MIN, lows), high = ACROSS_ROW(MAX, highs);
    const float steps_per_unit = low == high ? 1.0f : 255.0f / (high - low);
    const float zero_point = rint(-128.0f - low * steps_per_unit);

    if (IS_SPARE_TEAM) return;
    for (int index = member; index < count; index += TEAM) {
        const float4 steps = rint(LOAD(input, run * count + index) * steps_per_unit) + zero_point;
        WRITE((bounded(steps, -128.0f, 127.0f) - zero_point) / steps_per_unit, result, run * count + index);
    }
}
