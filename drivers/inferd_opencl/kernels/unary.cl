// A function of each element. The function is an argument and not a define, so that one program serves them all.

#include "common.cl"
#include "activations.cl"

// The order is that of _UNARY in lowering/unary.py.
enum {
    AFFINE = ACTIVATION_COUNT, TO_BOOL, TO_HALF, ABS, NEGATE, SQUARE, SIGN, CEIL, FLOOR, ROUND, TRUNC, NOT, SQRT, RSQRT,
    EXP, LOG, EXPM1, LOG1P, SOFTPLUS, SIN, COS, TAN, ASIN, ACOS, ATAN, SINH, COSH, ASINH, ACOSH, ATANH, ERF,
};

INLINE float4 to_half(float4 x) {
    ushort4 bits;
    vstore_half4(x, 0, (half *)&bits);
    return vload_half4(0, (const half *)&bits);
}

INLINE float4 apply(int function, float4 x, float alpha, float beta) {
    switch (function) {
    case AFFINE: return x * alpha + beta;
    case TO_BOOL: return select((float4)1.0f, (float4)0.0f, x == 0.0f);
    case TO_HALF: return to_half(x);
    case ABS: return fabs(x);
    case NEGATE: return -x;
    case SQUARE: return x * x;
    case SIGN: return select(sign(x), x, isnan(x));
    case CEIL: return ceil(x);
    case FLOOR: return floor(x);
    case ROUND: return rint(x);
    case TRUNC: return trunc(x);
    case NOT: return 1.0f - x;
    case SQRT: return sqrt(x);
    case RSQRT: return 1.0f / sqrt(x);
    case EXP: return exp(x);
    case LOG: return log(x);
    case EXPM1: return expm1(x);
    case LOG1P: return log1p(x);
    case SOFTPLUS: return nan_max(x, (float4)0.0f) + log1p(exp(-fabs(x)));
    case SIN: return sin(x);
    case COS: return cos(x);
    case TAN: return tan(x);
    case ASIN: return asin(x);
    case ACOS: return acos(x);
    case ATAN: return atan(x);
    case SINH: return sinh(x);
    case COSH: return cosh(x);
    case ASINH: return asinh(x);
    case ACOSH: return acosh(x);
    case ATANH: return atanh(x);
    case ERF: return erf(x);
    default: return activate(function, x, alpha);
    }
}

kernel void map_unary(LAUNCH, SOURCE_ROWS(input), TARGET_ROWS(result), int width, int function, float8 stage) {
    POSITION_OR_RETURN(slice, row);
    const float4 value = apply(function, LOAD_ROWS(input, row, slice), stage.s5, stage.s6);
    STORE_ROWS(apply_output_stage(value, stage), result, row, slice, width);
}
