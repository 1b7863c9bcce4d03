// What the layers share: their products, and the epilogue, which is all that lies between a sum and its store.
//
// ACTIVATION names a function of activations.cl. With GATED, its result is then multiplied by its operand.
// `residual` may be null. It is added after the activation, or before it with RESIDUAL_FIRST.

#include "common.cl"
#include "activations.cl"

#define EPILOGUE \
    global const float4 *restrict bias, SOURCE_ROWS(residual), TARGET_ROWS(result), int channels, \
    float8 after_bias, float8 after_gate, float8 after_activation, float8 after_residual
#define APPLY_EPILOGUE(sum, row, slice) \
    apply_epilogue(sum, row, slice, bias, residual, residual_layout, result, result_layout, channels, after_bias, \
                   after_gate, after_activation, after_residual, flags)

INLINE float4 activated(float4 value, float8 after_gate, float8 after_activation) {
#if defined(GATED)
    return apply_output_stage(value * apply_output_stage(activate(ACTIVATION, value, 0.0f), after_gate),
                              after_activation);
#elif defined(ACTIVATION)
    return apply_output_stage(activate(ACTIVATION, value, after_activation.s5), after_activation);
#else
    return value;
#endif
}

INLINE void apply_epilogue(float4 value, int row, int slice, global const float4 *bias, global const STORED *residual,
                           int2 residual_layout, global STORED *result, int2 result_layout, int channels,
                           float8 after_bias, float8 after_gate, float8 after_activation, float8 after_residual,
                           global int *flags) {
#ifdef HALF_ARITHMETIC
    if (!all(isfinite(value))) flags[OVERFLOWED] = 1;  // A clamp could hide it later.
#endif
    value = apply_output_stage(value + bias[slice], after_bias);
#ifndef RESIDUAL_FIRST
    value = activated(value, after_gate, after_activation);
#endif
    if (residual) value = apply_output_stage(value + LOAD_ROWS(residual, row, slice), after_residual);
#ifdef RESIDUAL_FIRST
    value = activated(value, after_gate, after_activation);
#endif
    STORE_ROWS(value, result, row, slice, channels);
}

// A block is eight output channels.
#define APPLY_BLOCK_EPILOGUE(sum, row, block) \
    do { \
        APPLY_EPILOGUE((sum).lo, row, 2 * (block)); \
        if (8 * (block) + 4 < channels) APPLY_EPILOGUE((sum).hi, row, 2 * (block) + 1); \
    } while (0)

#if defined(HALF_ARITHMETIC)
typedef half4 factor4;
typedef half8 factor8;
#define LOAD_FACTORS(buffer, slice) ((global const half4 *)(buffer))[slice]
#define LOAD_BLOCK(buffer, index) ((global const half8 *)(buffer))[index]
#elif defined(HALF_STORAGE)
typedef float4 factor4;
typedef float8 factor8;
#define LOAD_FACTORS LOAD
#define LOAD_BLOCK(buffer, index) vloada_half8(index, buffer)
#else
typedef float4 factor4;
typedef float8 factor8;
#define LOAD_FACTORS LOAD
#define LOAD_BLOCK(buffer, index) ((global const float8 *)(buffer))[index]
#endif

// A tile is the weights from one slice of the input to one block of the output.
typedef struct { factor8 x, y, z, w; } Tile;

INLINE Tile load_tile(global const STORED *weights, int tile) {
    const Tile loaded = {
        LOAD_BLOCK(weights, 4 * tile), LOAD_BLOCK(weights, 4 * tile + 1),
        LOAD_BLOCK(weights, 4 * tile + 2), LOAD_BLOCK(weights, 4 * tile + 3),
    };
    return loaded;
}

// Only four products are ever summed in half precision, so the error does not grow with the layer's depth.
INLINE float8 add_products(float8 sum, factor4 input, Tile tile) {
#ifdef HALF_ARITHMETIC
    return sum + convert_float8(input.x * tile.x + input.y * tile.y + input.z * tile.z + input.w * tile.w);
#else
    return sum + input.x * tile.x + input.y * tile.y + input.z * tile.z + input.w * tile.w;
#endif
}
