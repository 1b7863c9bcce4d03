// Softmax, or its logarithm, of `scale * input + mask` along the last axis. `mask` may be null.
//
// SCORES: the input is float whatever the storage.

#include "common.cl"
#include "team.cl"

#ifdef SCORES
#define INPUT global const float *restrict
#define LOAD_INPUT LOAD_FLOAT
#else
#define INPUT SOURCE
#define LOAD_INPUT LOAD
#endif

#define SCORE(slice) \
    (LOAD_INPUT(input, row * slices + slice) * scale + (mask ? LOAD_SPREAD(mask, row, slice) : (float4)0.0f))

kernel void softmax(LAUNCH, INPUT input, SPREAD(mask), TARGET result, int width, float scale, int is_logarithm,
                    int zero_empty_rows, float8 stage) {
#pragma OPENCL FP_CONTRACT OFF  // a score must come out the same each time that it is computed
    JOIN_TEAM(member, row);
    const int slices = slices_of(width);

    float4 largests = -INFINITY;
    for (int slice = member; slice < slices; slice += TEAM)
        largests = larger(largests, select((float4)-INFINITY, SCORE(slice), is_channel(slice, width)));
    const float largest = ACROSS_ROW(MAX, largests);

    // The largest power is 1. Summed apart, it does not swallow the others, on which the winner's logarithm rests.
    float4 ties = 0.0f, powers = 0.0f;
    for (int slice = member; slice < slices; slice += TEAM) {
        const float4 shifted = select((float4)-INFINITY, SCORE(slice) - largest, is_channel(slice, width));
        ties += select((float4)0.0f, (float4)1.0f, shifted == 0.0f);
        powers += select(exp(shifted), (float4)0.0f, shifted == 0.0f);
    }
    const float4 own = (float4)(across_lanes(SUM, ties), across_lanes(SUM, powers), 0.0f, 0.0f);
    const float4 totals = across_team(SUM, own, exchange);
    const float rest = totals.x - 1.0f + totals.y, divisor = is_logarithm ? log1p(rest) : rest + 1.0f;

    if (IS_SPARE_TEAM) return;
    for (int slice = member; slice < slices; slice += TEAM) {
        const float4 shifted = SCORE(slice) - largest;
        const float4 value = is_logarithm ? shifted - divisor : exp(shifted) / divisor;
        const bool is_empty = zero_empty_rows && largest == -INFINITY;
        store(settle(is_empty ? (float4)0.0f : value, stage), result, row, slice, width, overflow);
    }
}
