// Takes each element from one of two operands. All three broadcast.

#include "common.cl"

kernel void choose(LAUNCH, SPREAD(condition), SPREAD(if_true), SPREAD(if_false), TARGET result,
                   int width, float8 stage) {
    POSITION_OR_RETURN(slice, row);
    const int4 is_true = LOAD_SPREAD(condition, row, slice) != 0.0f;
    const float4 value = select(LOAD_SPREAD(if_false, row, slice), LOAD_SPREAD(if_true, row, slice), is_true);
    store(settle(value, stage), result, row, slice, width, overflow);
}
