// Zero mean and unit variance along the last axis, then a scale and a shift that broadcast.

#include "common.cl"
#include "team.cl"

kernel void normalize_layer(LAUNCH, SOURCE input, BROADCAST(scale), BROADCAST(shift), TARGET result, int width,
                            float epsilon, float8 stage) {
    JOIN_TEAM(member, row);
    const int slices = slices_of(width);

    float4 sums = 0.0f;
    for (int slice = member; slice < slices; slice += TEAM) sums += LOAD(input, row * slices + slice);
    const float mean = ACROSS_ROW(SUM, sums) / width;

    float4 squares = 0.0f;
    for (int slice = member; slice < slices; slice += TEAM) {
        const float4 centred = select((float4)0.0f, LOAD(input, row * slices + slice) - mean, is_channel(slice, width));
        squares += centred * centred;
    }
    const float factor = 1.0f / sqrt(ACROSS_ROW(SUM, squares) / width + epsilon);

    if (IS_SPARE_TEAM) return;
    for (int slice = member; slice < slices; slice += TEAM) {
        const float4 normal = (LOAD(input, row * slices + slice) - mean) * factor;
        const float4 value = normal * LOAD_BROADCAST(scale, row, slice) + LOAD_BROADCAST(shift, row, slice);
        store(apply_output_stage(value, stage), result, row, slice, width, flags);
    }
}
