// Softmax, or its logarithm, of `scale * input + mask` along the last axis. `mask` may be null.
// With `mask_replaces`, the mask takes the place of each score where it is not 0.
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

// This says which rows give zeros. After the first, the order is that of _EMPTY_ROWS in lowering/reductions.py.
enum { NO_ROWS, BY_SCORES, BY_MASK, BY_RESULT };

INLINE float4 masked(float4 score, float4 mask, int mask_replaces) {
    return mask_replaces ? select(score, mask, mask != 0.0f) : score + mask;
}

#define MASK(slice) (mask ? LOAD_BROADCAST(mask, row, slice) : (float4)0.0f)
#define SCORE(slice) masked(LOAD_INPUT(input, row * slices + slice) * scale, MASK(slice), mask_replaces)

kernel void softmax(LAUNCH, INPUT input, BROADCAST(mask), TARGET result, int width, float scale, int is_logarithm,
                    int empty_rows, int mask_replaces, float8 stage) {
#pragma OPENCL FP_CONTRACT OFF  // A score must come out the same each time that it is computed.
    JOIN_TEAM(member, row);
    const int slices = slices_of(width);

    float4 scores = -INFINITY, masks = -INFINITY;
    for (int slice = member; slice < slices; slice += TEAM) {
        scores = nan_max(scores, select((float4)-INFINITY, SCORE(slice), is_channel(slice, width)));
        if (empty_rows == BY_MASK)
            masks = nan_max(masks, select((float4)-INFINITY, MASK(slice), is_channel(slice, width)));
    }
    const float4 own_largest = (float4)(across_lanes(MAX, scores), across_lanes(MAX, masks), 0.0f, 0.0f);
    const float4 largests = across_team(MAX, own_largest, exchange);
    const float largest = largests.x;
    const bool is_empty = (empty_rows == BY_SCORES && largest == -INFINITY) ||
                          (empty_rows == BY_MASK && largests.y == -INFINITY) ||
                          (empty_rows == BY_RESULT && !isfinite(largest));

    // The largest exponential is 1. It is summed apart, so that it does not swallow the others, on which the logarithm
    // for the largest score rests.
    float4 ties = 0.0f, exponentials = 0.0f;
    for (int slice = member; slice < slices; slice += TEAM) {
        const float4 shifted = select((float4)-INFINITY, SCORE(slice) - largest, is_channel(slice, width));
        ties += select((float4)0.0f, (float4)1.0f, shifted == 0.0f);
        exponentials += select(exp(shifted), (float4)0.0f, shifted == 0.0f);
    }
    const float4 own = (float4)(across_lanes(SUM, ties), across_lanes(SUM, exponentials), 0.0f, 0.0f);
    const float4 totals = across_team(SUM, own, exchange);
    const float rest = totals.x - 1.0f + totals.y;
    const float divisor = is_logarithm ? log1p(rest) : rest + 1.0f;

    if (IS_SPARE_TEAM) return;
    for (int slice = member; slice < slices; slice += TEAM) {
        const float4 shifted = SCORE(slice) - largest;
        const float4 value = is_logarithm ? shifted - divisor : exp(shifted) / divisor;
        store(apply_output_stage(is_empty ? (float4)0.0f : value, stage), result, row, slice, width, flags);
    }
}
