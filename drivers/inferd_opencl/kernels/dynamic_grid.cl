// Dynamic quantisation: rounds each run of `count` slices to 256 levels over its own range. That range includes 0, so
// padding changes nothing and stays 0.

#include "common.cl"
#include "team.cl"

kernel void quantize_dynamically(LAUNCH, SOURCE input, TARGET result, int count) {
#pragma OPENCL FP_CONTRACT OFF
    JOIN_TEAM(member, run);

    float4 lows = 0.0f, highs = 0.0f;
    for (int index = member; index < count; index += TEAM) {
        const float4 value = LOAD(input, run * count + index);
        lows = nan_min(lows, value);
        highs = nan_max(highs, value);
    }
    const float low = ACROSS_ROW(MIN, lows);
    const float high = ACROSS_ROW(MAX, highs);
    const float inverse_scale = low == high ? 1.0f : 255.0f / (high - low);
    const float zero_point = rint(-128.0f - low * inverse_scale);

    if (IS_SPARE_TEAM) return;
    for (int index = member; index < count; index += TEAM) {
        const float4 quantized = rint(LOAD(input, run * count + index) * inverse_scale) + zero_point;
        WRITE((nan_clamp(quantized, -128.0f, 127.0f) - zero_point) / inverse_scale, result, run * count + index);
    }
}
