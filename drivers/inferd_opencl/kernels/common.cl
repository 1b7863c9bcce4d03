// How tensors are stored. Every program includes this.
//
// A tensor is rows of its last axis. A row is padded with zeros to whole slices of four channels; each kernel keeps
// that padding zero, so that products need no mask. Elements are real values, also those of quantised and bool tensors.

#ifdef HALF_ARITHMETIC
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

#ifdef HALF_STORAGE
#define STORED half
#define LOAD(buffer, slice) vloada_half4(slice, buffer)
#define LOAD_ONE(buffer, element) vload_half(element, buffer)
#define WRITE(value, buffer, slice) vstorea_half4(value, slice, buffer)
#define WRITE_ONE(value, buffer, element) vstore_half(value, element, buffer)
#else
#define STORED float
#define LOAD(buffer, slice) LOAD_FLOAT(buffer, slice)
#define LOAD_ONE(buffer, element) (buffer)[element]
#define WRITE(value, buffer, slice) WRITE_FLOAT(value, buffer, slice)
#define WRITE_ONE(value, buffer, element) ((buffer)[element] = (value))
#endif

#define LOAD_FLOAT(buffer, slice) ((global const float4 *)(buffer))[slice]
#define WRITE_FLOAT(value, buffer, slice) (((global float4 *)(buffer))[slice] = (value))
// These are only for the parameters of kernels, since Oclgrind cannot run what inlining makes of `restrict`.
#define SOURCE global const STORED *restrict
#define TARGET global STORED *restrict
#define TABLE global const int *restrict

// Each kernel first takes how many work items are wanted, and the flag for a value too large for half storage.
#define LAUNCH int2 work, global int *overflow
#define POSITION_OR_RETURN(first, second) \
    const int first = get_global_id(0); \
    const int second = get_global_id(1); \
    if (first >= work.x || second >= work.y) return

#define INLINE static inline __attribute__((always_inline))

INLINE int slices_of(int width) { return (width + 3) / 4; }

// Returns four neighbouring indices, of which those past the end repeat the last. The bound is a vector, since Oclgrind
// gets `min` of a vector and a scalar wrong.
INLINE int4 four_from(int first, int count) { return min(first + (int4)(0, 1, 2, 3), (int4)(count - 1)); }

INLINE int4 is_channel(int slice, int width) { return slice * 4 + (int4)(0, 1, 2, 3) < width; }

// These three keep a NaN, as fmax, fmin and clamp do not.
INLINE float4 nan_max(float4 a, float4 b) { return select(b, a, a > b || isnan(a)); }

INLINE float4 nan_min(float4 a, float4 b) { return select(b, a, a < b || isnan(a)); }

INLINE float4 nan_clamp(float4 value, float low, float high) {
    return select(select(value, (float4)high, value > high), (float4)low, value < low);
}

INLINE float4 round_to_scale(float4 value, float scale) {
    return select(rint(value / scale), (float4)0.0f, isnan(value));
}

// An output stage clamps to [s0, s1]. If its scale s2 is not 0, it then rounds to a multiple of that, from s3 to s4
// times the scale. s5 and s6 are the alpha and beta of an activation.
INLINE float4 apply_output_stage(float4 value, float8 stage) {
    value = nan_clamp(value, stage.s0, stage.s1);
    return stage.s2 == 0.0f ? value : clamp(round_to_scale(value, stage.s2), stage.s3, stage.s4) * stage.s2;
}

INLINE void store(float4 value, global STORED *buffer, int row, int slice, int width, global int *overflow) {
    value = select((float4)0.0f, value, is_channel(slice, width));
#ifdef HALF_STORAGE
    if (any(fabs(value) >= 65520.0f && isfinite(value))) *overflow = 1;
#endif
    WRITE(value, buffer, row * slices_of(width) + slice);
}

// These declare and load an operand that broadcasts. Its rows come in runs of `layout.x`, each of which starts at a
// slice of `starts`. `layout.y` leads to the next row of a run, and `layout.z` is 0 if one channel stands for all.
#define BROADCAST(name) SOURCE name, TABLE name##_starts, int4 name##_layout
#define LOAD_BROADCAST(name, row, slice) load_broadcast(name, name##_starts, name##_layout, row, slice)

INLINE float4 load_broadcast(global const STORED *buffer, global const int *starts, int4 layout, int row, int slice) {
    const int run = row / layout.x;
    const float4 value = LOAD(buffer, starts[run] + (row - run * layout.x) * layout.y + slice * layout.z);
    return layout.z ? value : value.xxxx;
}
