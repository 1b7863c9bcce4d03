// Kernels for int32 and int64 tensors. Both are held as int32, since `long` is optional on embedded devices. A result
// that would not be exact declines the run.

#include "common.cl"

// The orders are those of _FUNCTIONS and _COMPARISONS in lowering/integers.py.
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, MODULO, REMAINDER, MAXIMUM, MINIMUM, AND, OR, XOR };
enum { EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL };

#define INTEGERS_OUT global int *restrict
#define INTEGER_BROADCAST(name) TABLE name, TABLE name##_starts, int4 name##_layout
#define LOAD_INTEGER_BROADCAST(name, row, slice) \
    spread(LOAD_INTEGERS(name, broadcast_slice(name##_starts, name##_layout, row, slice)), name##_layout)
#define DECLINE_IF(condition) \
    if (any((condition) && is_channel(slice, width))) flags[DECLINED] = 1
#define STORE_INTEGERS(value) store_integers(value, result, row * work.x + slice, slice, width)

INLINE int4 spread(int4 value, int4 layout) { return layout.z ? value : value.xxxx; }

INLINE int4 divided(int function, int4 a, int4 b, int4 *is_inexact) {
    *is_inexact = b == 0 || (a == INT_MIN && b == -1);
    b = select(b, (int4)1, *is_inexact);
    const int4 quotient = a / b;
    const int4 rest = a - quotient * b;
    // This is -1 where the remainder, which has the dividend's sign, differs from the modulus.
    const int4 wraps = rest != 0 && (rest ^ b) < 0;
    switch (function) {
    case DIVIDE: return quotient;
    case FLOOR_DIVIDE: return quotient + wraps;
    case MODULO: return rest + (b & wraps);
    default: return rest;
    }
}

// Signed overflow is undefined, so the first three compute without a sign.
INLINE int4 apply(int function, int4 a, int4 b, int4 *is_inexact) {
    int4 result;
    switch (function) {
    case ADD:
        result = as_int4(as_uint4(a) + as_uint4(b));
        *is_inexact = ((a ^ result) & (b ^ result)) < 0;
        return result;
    case SUBTRACT:
        result = as_int4(as_uint4(a) - as_uint4(b));
        *is_inexact = ((a ^ b) & (a ^ result)) < 0;
        return result;
    case MULTIPLY:
        result = as_int4(as_uint4(a) * as_uint4(b));
        *is_inexact = mul_hi(a, b) != (result < 0);
        return result;
    case MAXIMUM: return max(a, b);
    case MINIMUM: return min(a, b);
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    default: return divided(function, a, b, is_inexact);
    }
}

kernel void combine_integers(LAUNCH, INTEGER_BROADCAST(left), INTEGER_BROADCAST(right), INTEGERS_OUT result, int width,
                             int function) {
    POSITION_OR_RETURN(slice, row);
    const int4 a = LOAD_INTEGER_BROADCAST(left, row, slice);
    const int4 b = LOAD_INTEGER_BROADCAST(right, row, slice);
    int4 is_inexact = 0;
    STORE_INTEGERS(apply(function, a, b, &is_inexact));
    DECLINE_IF(is_inexact);
}

INLINE int4 compare(int function, int4 a, int4 b) {
    switch (function) {
    case EQUAL: return a == b;
    case NOT_EQUAL: return a != b;
    case LESS: return a < b;
    case LESS_EQUAL: return a <= b;
    case GREATER: return a > b;
    default: return a >= b;
    }
}

kernel void compare_integers(LAUNCH, INTEGER_BROADCAST(left), INTEGER_BROADCAST(right), TARGET result, int width,
                             int function) {
    POSITION_OR_RETURN(slice, row);
    const int4 a = LOAD_INTEGER_BROADCAST(left, row, slice);
    const int4 b = LOAD_INTEGER_BROADCAST(right, row, slice);
    store(truth(compare(function, a, b)), result, row, slice, width, flags);
}

kernel void choose_integers(LAUNCH, BROADCAST(condition), INTEGER_BROADCAST(if_true), INTEGER_BROADCAST(if_false),
                            INTEGERS_OUT result, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 is_true = LOAD_BROADCAST(condition, row, slice) != 0.0f;
    const int4 a = LOAD_INTEGER_BROADCAST(if_true, row, slice);
    STORE_INTEGERS(select(LOAD_INTEGER_BROADCAST(if_false, row, slice), a, is_true));
}

// Half precision has every whole number up to this one. A larger index may have been rounded to another.
#define MAX_WHOLE_HALF 2048

kernel void reals_to_integers(LAUNCH, SOURCE_ROWS(input), INTEGERS_OUT result, int width) {
    POSITION_OR_RETURN(slice, row);
    const float4 value = LOAD_ROWS(input, row, slice);
#ifdef HALF_STORAGE
    const float limit = MAX_WHOLE_HALF;
#else
    const float limit = 0x1p31f;
#endif
    // Written as one negated comparison, this declines every run under Oclgrind.
    const int4 is_inexact = isnan(value) || fabs(value) >= limit;
    DECLINE_IF(is_inexact);
    STORE_INTEGERS(convert_int4(select(value, (float4)0.0f, is_inexact)));
}

kernel void integers_to_reals(LAUNCH, TABLE input, int2 input_layout, TARGET result, int width, int as_truths) {
    POSITION_OR_RETURN(slice, row);
    int4 value = LOAD_INTEGERS(input, SLICE_IN(input, row, slice));
    if (as_truths) value = -(value != 0);
#ifdef HALF_STORAGE
    const int4 is_inexact = value > MAX_WHOLE_HALF || value < -MAX_WHOLE_HALF;
    DECLINE_IF(is_inexact);
    value = select(value, (int4)0, is_inexact);
#endif
    store(convert_float4(value), result, row, slice, width, flags);
}

// On the host, an element has one word or two, of which the low one comes first.
kernel void take_integers(LAUNCH, TABLE host, int offset, int words, INTEGERS_OUT result, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 at = offset / 4 + words * (row * width + four_from(slice * 4, width));
    const int4 low = (int4)(host[at.x], host[at.y], host[at.z], host[at.w]);
    if (words == 2) {
        const int4 high = (int4)(host[at.x + 1], host[at.y + 1], host[at.z + 1], host[at.w + 1]);
        DECLINE_IF(high != (low < 0));
    }
    STORE_INTEGERS(low);
}

kernel void give_integers(LAUNCH, global int *host, int offset, int words, TABLE input, int2 input_layout, int width) {
    POSITION_OR_RETURN(slice, row);
    int4 value = LOAD_INTEGERS(input, SLICE_IN(input, row, slice));
    for (int channel = slice * 4; channel < min(slice * 4 + 4, width); channel++, value = value.yzwx) {
        const int at = offset / 4 + words * (row * width + channel);
        host[at] = value.x;
        if (words == 2) host[at + 1] = value.x < 0 ? -1 : 0;
    }
}
