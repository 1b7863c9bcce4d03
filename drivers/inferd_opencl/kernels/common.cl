// How tensors are stored. Every program includes this.
//
// A tensor is rows of its last axis. A row is padded with zeros to whole slices of four channels; each kernel keeps
// that padding zero, so that products need no mask. Elements are real values, also those of quantised and bool tensors.
// Only int32 and int64 tensors are held as integers.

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
#define LOAD_INTEGERS(buffer, slice) ((global const int4 *)(buffer))[slice]
#define WRITE_INTEGERS(value, buffer, slice) (((global int4 *)(buffer))[slice] = (value))
// These are only for the parameters of kernels, since Oclgrind cannot run what inlining makes of `restrict`.
#define SOURCE global const STORED *restrict
#define TARGET global STORED *restrict
#define TABLE global const int *restrict

// These declare a tensor that may lie inside a larger one. Its layout is its first slice, and the slices from one row
// to the next.
#define SOURCE_ROWS(name) SOURCE name, int2 name##_layout
#define TARGET_ROWS(name) TARGET name, int2 name##_layout
#define SLICE_IN(name, row, slice) (name##_layout.x + (row) * name##_layout.y + (slice))
#define LOAD_ROWS(name, row, slice) LOAD(name, SLICE_IN(name, row, slice))
#define STORE_ROWS(value, name, row, slice, width) \
    store_at(value, name, SLICE_IN(name, row, slice), slice, width, flags)

// A kernel sets the first flag for a value too large for half storage, and the second to leave the run to the CPU.
enum { OVERFLOWED, DECLINED };

// Each kernel first takes how many work items are wanted, and the flags.
#define LAUNCH int2 work, global int *flags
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

INLINE float4 truth(int4 condition) { return select((float4)0.0f, (float4)1.0f, condition); }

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

// Writes the slice `index` of the buffer, which is the slice `slice` of a row.
INLINE void store_at(float4 value, global STORED *buffer, int index, int slice, int width, global int *flags) {
    value = select((float4)0.0f, value, is_channel(slice, width));
#ifdef HALF_STORAGE
    if (any(fabs(value) >= 65520.0f && isfinite(value))) flags[OVERFLOWED] = 1;
#endif
    WRITE(value, buffer, index);
}

INLINE void store(float4 value, global STORED *buffer, int row, int slice, int width, global int *flags) {
    store_at(value, buffer, row * slices_of(width) + slice, slice, width, flags);
}

INLINE void store_integers(int4 value, global int *buffer, int index, int slice, int width) {
    WRITE_INTEGERS(value & is_channel(slice, width), buffer, index);
}

// These declare and load an operand that broadcasts. Its rows come in runs of `layout.x`, each of which starts at a
// slice of `starts`. `layout.y` leads to the next row of a run, and `layout.z` is 0 if one channel stands for all.
#define BROADCAST(name) SOURCE name, TABLE name##_starts, int4 name##_layout
#define LOAD_BROADCAST(name, row, slice) load_broadcast(name, name##_starts, name##_layout, row, slice)

INLINE int broadcast_slice(global const int *starts, int4 layout, int row, int slice) {
    const int run = row / layout.x;
    return starts[run] + (row - run * layout.x) * layout.y + slice * layout.z;
}

INLINE float4 load_broadcast(global const STORED *buffer, global const int *starts, int4 layout, int row, int slice) {
    const float4 value = LOAD(buffer, broadcast_slice(starts, layout, row, slice));
    return layout.z ? value : value.xxxx;
}
