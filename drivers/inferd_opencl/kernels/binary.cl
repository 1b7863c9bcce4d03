// A function of two operands that broadcast.

#include "common.cl"

// The order is that of _BINARY in lowering/elementwise.py.
enum {
    ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, MODULO, REMAINDER, POWER, MAXIMUM, MINIMUM, PRELU, AND, OR, XOR,
    ATAN2, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL,
};

// Whether a remainder, which has the dividend's sign, differs from the modulus, which has the divisor's.
INLINE int4 wraps(float4 rest, float4 divisor) { return rest != 0.0f && (rest < 0.0f) != (divisor < 0.0f); }

INLINE float4 apply(int function, float4 a, float4 b) {
    switch (function) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: case AND: return a * b;
    case DIVIDE: return a / b;
    case FLOOR_DIVIDE: {
        const float4 rest = fmod(a, b);
        return select(rint((a - rest) / b) - truth(wraps(rest, b)), a / b, b == 0.0f);
    }
    case MODULO: {
        const float4 rest = fmod(a, b);
        return select(rest, rest + b, wraps(rest, b));
    }
    case REMAINDER: return fmod(a, b);
    case POWER: return pow(a, b);
    case MAXIMUM: case OR: return nan_max(a, b);
    case MINIMUM: return nan_min(a, b);
    case PRELU: return select(a, a * b, a < 0.0f);
    case ATAN2: return atan2(a, b);
    case EQUAL: return truth(a == b);
    case NOT_EQUAL: case XOR: return truth(a != b);
    case LESS: return truth(a < b);
    case LESS_EQUAL: return truth(a <= b);
    case GREATER: return truth(a > b);
    default: return truth(a >= b);
    }
}

kernel void map_binary(LAUNCH, BROADCAST(left), BROADCAST(right), TARGET_ROWS(result), int width, int function,
                       float8 stage) {
    POSITION_OR_RETURN(slice, row);
    const float4 value = apply(function, LOAD_BROADCAST(left, row, slice), LOAD_BROADCAST(right, row, slice));
    STORE_ROWS(apply_output_stage(value, stage), result, row, slice, width);
}
