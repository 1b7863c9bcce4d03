// Takes each element from one of two operands. All three broadcast.

#include "common.cl"

kernel void choose(LAUNCH, BROADCAST(condition), BROADCAST(if_true), BROADCAST(if_false), TARGET result,
                   int width, float8 stage) {
    POSITION_OR_RETURN(slice, row);
    const int4 is_true = LOAD_BROADCAST(condition, row, slice) != 0.0f;
    const float4 value = select(LOAD_BROADCAST(if_false, row, slice), LOAD_BROADCAST(if_true, row, slice), is_true);
    store(apply_output_stage(value, stage), result, row, slice, width, flags);
}
