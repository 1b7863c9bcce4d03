// What Python fills in and calls. CFFI reads this file too, so it has no preprocessor lines.
// Every array is followed by 64 bytes that can be read. Functions that give an int give XNNPACK's status.

typedef int stage_function(void *context, void *pool);
typedef struct { stage_function *run; void *context; } stage;

// If `seconds` is given, each stage's time is added to its element.
int run_stages(const stage *stages, size_t count, void *pool, double *seconds);
// A copy at each turn of a loop. Both ends move on by their steps.
typedef struct { char *to; const char *from; size_t size, to_step, from_step; } transfer;
// Of the transfers, the first `before` are made before each turn, and the others after it.
int run_turns(const stage *stages, size_t count, void *pool, size_t turns, const transfer *, size_t before, size_t all);
int run_runtime(void *runtime, void *pool);

// Floats, or bytes that stand for `(byte ^ flip) - zero`.
typedef struct { void *data; bool is_bytes; int32_t flip, zero; } operand;

// XNNPACK's ways to scale an int32 sum, by its names: as floats, or on Arm with a multiplier of 32 or of 16 bits.
typedef enum { FP32, RNDNU, RNDNU16 } requantization;

// How sums become a layer's output. The residual is optional, and is stored as the output is.
//
// Floats: `y = clamp(sum * scale + bias, low, high)`, and then `clamp(y + residual, last_low, last_high)`.
//
// Bytes come of int32 sums, and are XNNPACK's bit for bit. All values count steps from their zero point:
// `y = clamp(round((sum + bias) * scale), low, high)`, and then
// `clamp(round((y * own_multiplier + residual * residual_multiplier) / 2^sum_shift), last_low, last_high)`.
typedef struct {
    size_t channels;
    const float *scale;
    const void *bias;  // floats, or int32 for bytes
    float low, high;
    // In fixed point, the scale is `2^left_shift * multiplier / 2^right_shift`, where the multiplier is a fraction.
    requantization requantization;
    int32_t multiplier, left_shift, right_shift;
    operand residual;
    int32_t own_multiplier, residual_multiplier, sum_shift;
    float last_low, last_high;
    operand output;
} epilogue;

typedef struct { size_t size, output_size, kernel, stride, dilation, before; } axis;

// A convolution, NHWC. Strides and sizes count elements, unless they are named as bytes.
typedef struct layer {
    operand input;
    size_t images, channels;
    axis y, x;
    epilogue epilogue;
    const char *weights;
    // Each thread has `thread_bytes` of its own, and a shared block follows them.
    char *scratch;
    size_t threads, thread_bytes;

    // For a depthwise one of floats, and optional: the dense layer that makes each line of its input when that is
    // needed, and the pointwise one that takes each line of its output. Those tensors are never stored whole.
    const struct layer *before, *after;

    // The rest is for a dense one. A row of its left matrix is a patch of the input, or else a Winograd tile of `tile`
    // outputs each way, which has one matrix for each of its positions.
    size_t tile, rows, block_rows;
    // Whether all threads work on one block of rows at a time, so that each reads only a part of the weights.
    bool shares_blocks;
    size_t left_stride, sums_stride;
    size_t left_bytes, sums_bytes, weights_bytes;  // from one matrix to the next
    // Of the left matrix and the weights: 4 for floats, 2 or 1 for integers.
    size_t element_bytes;
    bool has_weight_zeros;  // for bytes: whether any has a zero point other than 0
} layer;

int run_dense(void *layer, void *pool);
// Weights are floats: [channels / lanes, taps, lanes].
int run_depthwise(void *layer, void *pool);
size_t depthwise_scratch_bytes(const layer *);  // for each thread

typedef struct {
    const float *input, *addend, *scale, *shift;  // the addend is optional
    float *output;
    size_t rows, channels;
    float epsilon;
} layer_norm;

int run_layer_norm(void *layer_norm, void *pool);

// From [images, 3, pixels] to [images, pixels, 3].
typedef struct { const void *input; void *output; size_t images, pixels; bool is_bytes; } interleaving;

int run_interleaving(void *interleaving, void *pool);

// Checks that floats lie within bounds, which a NaN never does.
typedef struct {
    const void *data;
    size_t count;
    bool is_half;
    int32_t low, high;  // the bits of floats of the same type, with the sign extended
} range_check;

// The status of a check that fails. It is none of XNNPACK's.
enum { OUT_OF_RANGE = 100 };

int run_range_check(void *range_check, void *pool);

// Floats in a vector.
size_t vector_lanes(void);
// Dense weights are in panels of so many columns: [depth / run, columns, run], where a run takes four bytes. A panel
// of bytes begins with two int32 for each column: [the sum of its steps from its zero point, that zero point].
size_t panel_columns(void);
bool multiplies_bytes(void);
// Whether this processor can run the build of that name.
bool can_run(const char *variant);
