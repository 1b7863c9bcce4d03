// What Python fills in and calls. CFFI reads this file too, so it has no preprocessor lines.
// Every array is followed by 64 bytes that can be read. A field that may depend on a request's sizes has 64 bits.

// A function that gives an int gives one of XNNPACK's statuses, or one of these.
enum {
    DECLINED = 100,  // A kernel would be wrong for these values.
    REJECTED,  // The operation does not take these values.
    UNFIT,  // The program does not take these sizes.
    NOT_IN_PLACE,  // The run would overwrite state in a way that cannot be undone.
    STOPPED,  // The program's stop flag was set.
};

// The stages of a program share this.
typedef struct {
    void *pool;
    size_t threads;  // The pool never has more.
    char *scratch, *journal;
    // Resizing a stage raises `scratch_bytes` to what that stage needs, and adds to `journal_bytes`. The journal keeps
    // the state that a run overwrites, so that the run can be undone.
    size_t scratch_bytes, journal_bytes;
    size_t journal_used;
    // Each thread has so much more scratch. It lies in one place for all stages, so it stays in that core's cache.
    char *thread_scratch;
    size_t thread_scratch_bytes;
    bool has_spare_state;  // If so, the state is a copy, which the run may overwrite freely.
    // A kernel that gives `REJECTED` reports the value at fault, and the size that it had to fit.
    int64_t rejected_value, rejected_size;
} environment;

typedef int stage_function(void *context, environment *);

// `resize` is optional. It is called after the sizes in the context have changed, and before its pointers are set.
typedef struct {
    stage_function *resize, *run;
    void *context;
} stage;

// `SIZE_ADD` is followed by the functions of `inferd.graph.sizes`, under their own names.
typedef enum {
    SIZE_ADD, SIZE_MULTIPLY, SIZE_FLOOR_DIVIDE, SIZE_MINIMUM, SIZE_MAXIMUM, SIZE_BROADCAST, SIZE_IS_ZERO,
    SIZE_IS_NEGATIVE, SIZE_SELECT, SIZE_TO_REAL, SIZE_TRUNCATE, SIZE_TO_SINGLE, SIZE_REAL_ADD, SIZE_REAL_SUBTRACT,
    SIZE_REAL_MULTIPLY, SIZE_REAL_DIVIDE, SIZE_REAL_FLOOR, SIZE_REAL_CEIL,
} size_function;

// The target and the operands are register numbers.
typedef struct {
    size_function function;
    int32_t target, a, b, c;
} size_instruction;

// A relocation sets a field of a stage to the value of a register. For a pointer, that value counts elements from the
// start of a buffer.
typedef struct {
    uintptr_t field;
    int32_t value, buffer;
} relocation;

// The arena holds what passes between stages. The ports hold inputs and outputs, and stay as they are after a run.
typedef enum { ARENA, PORTS, NO_REGION } region;

typedef struct {
    region region;
    int32_t count;  // This register holds the number of elements.
    int32_t element_bytes;
    int32_t first_stage, last_stage;
    char *address;  // If this is set, the buffer lies there and not in its region.
    size_t offset, end;
    int32_t next_alive;
} buffer;

typedef struct {
    int64_t *registers;
    const size_instruction *instructions;
    const int32_t *conditions;  // None of these registers may be 0.
    const relocation *sizes, *pointers;
    buffer *buffers;  // They are sorted by their first stages.
    const stage *stages;
    size_t instruction_count, condition_count, size_count, pointer_count, buffer_count, stage_count;
    char *regions[2];
    size_t region_bytes[2];
    environment environment;
    size_t failed_stage;
    const char *stop_flag;  // Another process may set this byte during a run, which then ends before its next stage.
} program;

// Computes the other registers from those of the symbols, and checks the conditions.
int compute_sizes(program *);
// Resizes the stages, and lays out the buffers. `compute_sizes` must have been called.
int resize_program(program *);
// If `seconds` is given, each stage's time is added to its element.
int run_program(program *, double *seconds);
// Puts back the state that the last run has overwritten.
void undo_run(program *);

// A transfer is a copy that is made at each turn of a loop. Both ends then move on by their strides.
typedef struct {
    char *to;
    const char *from;
    size_t size, to_stride, from_stride;
} transfer;

typedef struct {
    const transfer *transfers;
    size_t before, all;  // The first `before` transfers precede each turn, and the others follow it.
    size_t max_turns, turns;
    const bool *condition;  // If this is set, the loop ends after the turn that makes it false.
} loop;

int run_loop(program *, loop *);

// Gives an `xnn_allocator` that has each large block approved first.
void *asking_allocator(bool (*is_granted)(size_t bytes));

enum { MAX_RANK = 8 };

// This is a tensor in any layout. Its strides count elements, and are 0 along an axis that it is broadcast over.
typedef struct {
    char *data;
    int64_t strides[MAX_RANK];
} strided;

typedef struct { size_t rank, sizes[MAX_RANK]; } extents;

typedef enum { FLOAT32, INT64, INT32, INT16, INT8, UINT8, BOOL, INT4, UINT4 } element_type;

// A segment is an XNNPACK runtime. Its external values are its inputs, and then its outputs.
typedef struct {
    extents shape;
    void *data, *bound_data;
} segment_value;

typedef struct {
    void *runtime;
    size_t inputs, count;
    segment_value *values;
    bool is_empty, is_set_up;
} segment;

int resize_segment(void *, environment *);
int run_segment(void *, environment *);

// A layer computes in *reals*: floats, or halves in the build for those.
// An operand holds reals, or bytes whose centred value is `(byte ^ sign_flip) - zero_point`.
typedef struct {
    void *data;
    size_t stride;  // This leads from pixel to pixel. A pixel's channels lie side by side.
    bool is_bytes;
    int32_t sign_flip, zero_point;
} operand;

// XNNPACK scales an int32 sum as a float, or on Arm with a multiplier of 32 or of 16 bits. The names are its own.
typedef enum { FP32, RNDNU, RNDNU16 } requantization;

typedef enum {
    ACTIVATION_NONE, ACTIVATION_CLAMP, ACTIVATION_PRELU, ACTIVATION_SIGMOID, ACTIVATION_SILU, ACTIVATION_HARD_SWISH,
    ACTIVATION_GELU, ACTIVATION_GELU_TANH,
} activation;

// An epilogue turns sums into a layer's output. The residual is optional, and is stored as the output is.
//
// For reals it is `y = activation(sum * scale + bias)`, and then `clamp(y + residual, sum_low, sum_high)`. The scale is
// optional, and the vectors are padded with zeros to whole registers.
//
// Bytes come of int32 sums, and are XNNPACK's bit for bit. With all values less their zero points, it is
// `y = clamp(round((sum + bias) * scale), low, high)`, then perhaps `y = table[y mod 256]`, and then
// `clamp(round((y * layer_multiplier + residual * residual_multiplier) / 2^sum_shift), sum_low, sum_high)`.
typedef struct {
    size_t channels;
    const float *scale;
    const void *bias;  // The bias is real, or int32 if the output is bytes.
    activation activation;
    float low, high;
    const void *slopes;
    // In fixed point, the scale is `2^left_shift * multiplier / 2^right_shift`, where the multiplier is a fraction.
    requantization requantization;
    int32_t multiplier, left_shift, right_shift;
    // The table has the output's own bytes. If a residual follows, it has unsigned ones with this zero point.
    const uint8_t *table;
    int32_t table_zero_point;
    operand residual;
    bool adds_first;  // A residual of reals is added before the activation, and not after it.
    int32_t layer_multiplier, residual_multiplier, sum_shift;
    float sum_low, sum_high;
    operand output;
    bool gives_halves;  // On Arm, a layer of floats may round its output to halves.
    // The kernels fill in the rest.
    size_t gap;  // So many reals lie between one vector of an output pixel and the next.
    bool *declines;
} epilogue;

// This is the geometry of a convolution along its height or its width.
typedef struct { size_t size, output_size, kernel, stride, dilation, pad_before; } axis;

// This is what a dense layer multiplies.
typedef enum { OF_REALS, OF_INT16, OF_INT8 } arithmetic;

// A layer is an NHWC convolution. Strides and sizes count elements, unless they are named as bytes.
// In half precision, a layer declines a run in which a sum is not finite.
typedef struct layer {
    operand input;
    size_t images, channels;
    axis y, x;
    epilogue epilogue;
    const char *weights;

    // A depthwise layer of reals may be fused with the dense layer that produces each line of its input on demand,
    // and with the pointwise one that consumes each line of its output. Those tensors are never stored whole.
    struct layer *producer, *consumer;
    // In place of a consumer, its output may be a max pool of 2 by 2 pixels of its result, and have these sizes.
    size_t pooled_height, pooled_width;

    // The next fields are for a dense layer. A row of its left matrix is a patch of the input, or else a Winograd tile
    // of `tile` outputs each way, which has one matrix for each of its positions.
    size_t tile;
    bool is_line;  // The kernel and the tiles are one pixel high.
    bool is_strided;  // The tiles are of a 3x3 kernel with strides of 2.
    size_t weights_bytes;  // This is the size of one matrix.
    arithmetic arithmetic;
    bool has_weight_zero_points;  // The weights are bytes, and some have a zero point other than 0.
    bool has_padding;
    // A direct layer of reals may read dense NCHW images, or multiply its input by gates of [images, channels].
    bool is_planar, is_gated;
    float largest_input;  // If this is set, the layer declines a run in which its planes hold a NaN or a larger number.
    const void *gates;

    // Resizing fills in the rest. A direct layer's shared scratch holds the zeros that stand for its padding.
    char *scratch, *shared;
    size_t threads, thread_bytes, thread_stride, shared_bytes;
    size_t rows, block_rows, line_pixels;
    bool shares_blocks;  // All threads work on each block, so that each reads only a part of the weights.
    bool reads_in_place, has_row_terms;
    size_t run_count, run_words, piece_runs, piece_words;
    size_t table_bytes, left_row_bytes;
    size_t left_bytes, sums_bytes;  // These lead from one matrix to the next.
    size_t slice_vectors;  // A depthwise layer takes so many vectors of channels at a time.
} layer;

int resize_dense(void *layer, environment *);
int run_dense(void *layer, environment *);
// Weights are reals: [vectors of channels, taps, lanes].
int resize_depthwise(void *layer, environment *);
int run_depthwise(void *layer, environment *);

// This replaces each stored byte by its entry of the table.
typedef struct {
    operand input, output;
    size_t pixels, channels;
    const uint8_t *table;
} byte_function;

int run_byte_function(void *, environment *);

// A layer's input stays in floats, or is quantised dynamically to 8 bits as `ops.InputGrid` says.
typedef enum { QUANTIZE_NONE, QUANTIZE_ROWS, QUANTIZE_TENSOR, QUANTIZE_BLOCKS } input_quantization;

typedef enum { IN_BYTES, IN_NIBBLES, IN_HALVES, IN_BFLOATS } weight_format;

// This is a fully connected layer of floats, whose weights stay in 16, 8 or 4 bits.
//
// The weights are in panels of columns. A panel begins with each column's sum of real weights, as a float. For each
// block of the depth it then has the columns' scales, their zero points as bytes unless all are `zero_point`, and the
// unsigned weights in words of 32 bits: [block / weights in a word, columns]. Byte i of a word holds weight i, or else
// weight i in its low half and weight i + 4 in its high half.
//
// Weights of 16 bits are floats, and take an input of floats. Their panel is only [depth, columns].
typedef struct {
    const float *input;
    size_t rows, depth;
    input_quantization input_quantization;
    const char *weights;
    size_t block;  // A block is a whole number of words.
    weight_format format;
    bool has_zero_points;
    // Whether the bytes are within 64 of a zero point of 64, and no four that are summed in 16 bits are all that far.
    bool has_small_bytes;
    bool has_bfloat16_scales;  // Otherwise the scales are float32.
    int32_t zero_point;
    epilogue epilogue;
} quantized_linear;

int resize_quantized_linear(void *, environment *);
int run_quantized_linear(void *, environment *);

// This is a layer norm, or an RMS norm if it has no shift.
typedef struct {
    const float *input, *addend, *scale, *shift;  // The addend is optional.
    float *output;
    size_t rows, channels;
    float epsilon;
} norm;

int run_norm(void *, environment *);

enum { MAX_SOFTMAX_LENGTH = 32 };

// The shape lacks the softmax's axis. The output is dense: [length, shape].
// With weights, it has only the shape, and holds the weighted sums of the probabilities plus the bias.
typedef struct {
    extents shape;
    strided input;
    size_t length;
    int64_t stride;
    const float *weights;
    float bias;
    float *output;
} softmax;

int run_softmax(void *, environment *);

// The last axis of each tensor is dense, and is not among the shape's.
typedef struct {
    extents shape;
    strided input, cos, sin, output;
    size_t width;
    bool is_interleaved, has_wide_tables;
} rotary;

int run_rotary(void *, environment *);

// The axes of each tensor are the batch's, then one for the heads that share their keys, then its own last two.
// A mask and the bounds of spans are optional. Bounds are int64.
typedef struct {
    extents batch;
    strided queries, keys, values, mask, starts, stops, output;
    size_t group_size, query_count, key_count, width, value_width;
    float scale;
    bool mask_replaces, zero_empty_rows;
} attention;

int resize_attention(void *, environment *);
int run_attention(void *, environment *);

// A copy does nothing if both ends are the same memory.
typedef struct {
    extents shape;
    strided from, to;
    size_t element_bytes;
} copy;

int run_copy(void *, environment *);

// Integers of every width are computed as int64. The operations are named as the graph's, with their operands' type.
typedef enum {
    FLOAT_ABS, FLOAT_NEGATE, FLOAT_SQUARE, FLOAT_SIGN, FLOAT_CEIL, FLOAT_FLOOR, FLOAT_ROUND, FLOAT_TRUNC, FLOAT_SQRT,
    FLOAT_RSQRT, FLOAT_EXP, FLOAT_LOG, FLOAT_EXPM1, FLOAT_SOFTPLUS, FLOAT_SIN, FLOAT_COS, FLOAT_ERF, FLOAT_TANH,
    FLOAT_SIGMOID, FLOAT_GELU, FLOAT_GELU_TANH, FLOAT_HARD_SWISH, FLOAT_ELU, FLOAT_LEAKY_RELU, FLOAT_CLAMP,
    FLOAT_ADD, FLOAT_SUBTRACT, FLOAT_MULTIPLY, FLOAT_DIVIDE, FLOAT_POWER, FLOAT_MAXIMUM, FLOAT_MINIMUM, FLOAT_PRELU,
    FLOAT_EQUAL, FLOAT_NOT_EQUAL, FLOAT_LESS, FLOAT_LESS_EQUAL, FLOAT_GREATER, FLOAT_GREATER_EQUAL, FLOAT_WHERE,
    FLOAT_CONVERT,
    INTEGER_ABS, INTEGER_NEGATE, INTEGER_SQUARE, INTEGER_SIGN, INTEGER_NOT, INTEGER_ADD, INTEGER_SUBTRACT,
    INTEGER_MULTIPLY, INTEGER_DIVIDE, INTEGER_FLOOR_DIVIDE, INTEGER_MODULO, INTEGER_REMAINDER, INTEGER_MAXIMUM,
    INTEGER_MINIMUM, INTEGER_AND, INTEGER_OR, INTEGER_XOR, INTEGER_EQUAL, INTEGER_NOT_EQUAL, INTEGER_LESS,
    INTEGER_LESS_EQUAL, INTEGER_GREATER, INTEGER_GREATER_EQUAL, INTEGER_WHERE, INTEGER_CONVERT,
} element_operation;

enum { MAX_OPERANDS = 8, MAX_INSTRUCTIONS = 12 };

// Operands are numbered as the stage's inputs, and then as the results of its instructions.
typedef struct {
    element_operation operation;
    element_type result_type;
    int32_t a, b, c;
    float low, high;  // These are the bounds of a clamp. `low` is also an activation's alpha.
} element_instruction;

// This runs elementwise operations in one pass. The output is dense, and is the result of the last instruction.
typedef struct {
    extents shape;
    size_t input_count, instruction_count;
    strided *inputs;
    const element_type *input_types;
    const element_instruction *instructions;
    char *output;
} elementwise;

int run_elementwise(void *, environment *);

// This writes values that were computed from sizes. Floats come as the bits of a float64.
typedef struct {
    const int64_t *values;
    size_t count;
    element_type type;
    char *output;
} size_values;

int run_size_values(void *, environment *);

// This writes `count` indices from `first` on, by `step`. In a padding mode, an index outside an axis of `size` becomes
// the one that the padding repeats.
typedef enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_SYMMETRIC, PAD_WRAP } padding_mode;

typedef struct {
    padding_mode mode;
    int64_t first, step, count, size;
    element_type type;
    char *output;
} index_range;

int run_index_range(void *, environment *);

// This writes a range of float64, or else of float32. `first` and `step` are the bits of a float64.
typedef struct {
    int64_t first, step;
    size_t count;
    bool is_double;
    char *output;
} real_range;

int run_real_range(void *, environment *);

// Data is [outer, addressed axes, inner], and each of `count` positions has an index for each addressed axis.
// A gather writes [outer, count, inner] to `rows`. A scatter reads that, and has no outer axis.
typedef struct {
    char *data, *rows;
    const char *indices;
    element_type index_type;
    extents addressed;
    size_t outer, count, inner, element_bytes;
    bool wraps;
    bool may_be_in_place;  // A scatter's data may be state, so the scatter must write to the journal.
} lookup;

int run_gather(void *, environment *);
int resize_scatter(void *, environment *);
int run_scatter(void *, environment *);

enum { MAX_TERMS = 64 };

// The rows are [outer, terms, inner], or else a table of [row_count, inner] that the indices address. Weights and
// indices are [outer, terms], and are optional. The output is [outer, inner].
typedef struct {
    const float *rows, *weights;
    const int64_t *indices;
    float *output;
    size_t outer, terms, inner;
    int64_t row_count;
    bool wraps;
} weighted_sum;

int run_weighted_sum(void *, environment *);

// Indices and output are dense, and have the shape.
typedef struct {
    extents shape;
    strided data;
    const char *indices;
    element_type index_type;
    char *output;
    size_t axis, size, element_bytes;
    bool wraps;
} gather_elements;

int run_gather_elements(void *, environment *);

// Tensors are [batch, heads, tokens, width], with a dense last axis.
typedef struct {
    strided past, update, output;
    const int64_t *starts;
    size_t batch, heads, past_length, update_length, length, width, element_bytes;
    bool is_in_place;  // The output is the past's memory.
} update_cache;

int run_update_cache(void *, environment *);

typedef enum { REDUCE_SUM, REDUCE_PRODUCT, REDUCE_MAX, REDUCE_MIN } reduction_function;

// A reduction runs along the middle axis of [outer, length, inner]. A cumulative one keeps every partial result.
typedef struct {
    const char *input;
    char *output;
    element_type type;
    reduction_function function;
    bool is_cumulative;
    size_t outer, length, inner;
    int64_t initial;  // A reduction of integers starts from this.
} reduction;

int run_reduction(void *, environment *);

// An assertion rejects a run unless all of its conditions are true.
typedef struct {
    const bool *conditions;
    size_t count;
} assertion;

int run_assertion(void *, environment *);

typedef enum { SAMPLING_HALF_PIXEL, SAMPLING_ASYMMETRIC, SAMPLING_ALIGN_CORNERS } sampling;

// If the scale is 0, it follows from the sizes.
typedef struct {
    size_t size, output_size;
    double scale;
} resized_axis;

// This resizes NHWC images. Linear interpolation takes floats.
typedef struct {
    const char *input;
    char *output;
    size_t images, channels, element_bytes;
    size_t input_stride, output_stride;  // These lead from pixel to pixel.
    resized_axis y, x;
    sampling sampling;
    bool is_linear;
} resampling;

int resize_resampling(void *, environment *);
int run_resampling(void *, environment *);

// The input is complex [rows, length, 2], or real [rows, length]. The output has the first `output_length` frequencies.
typedef struct {
    const float *input;
    float *output;
    const float *roots;  // These are the powers of exp(-2 pi i / length), as [length, 2].
    size_t rows, length, output_length;
    bool is_real, is_inverse;
} fourier;

int resize_fourier(void *, environment *);
int run_fourier(void *, environment *);

// A range check declines a run unless all floats lie within its bounds, which a NaN never does.
typedef struct {
    const void *data;
    size_t count;
    bool is_half;
    int32_t low, high;  // The bounds are the bits of floats of the data's type, with the sign extended.
} range_check;

int run_range_check(void *, environment *);

// Returns the number of reals in a vector.
size_t vector_lanes(void);
// Returns the most columns that a panel has.
size_t panel_columns(void);
// Dense weights are in panels of whole vectors of columns: [words of the depth, columns]. A word is a real, or four
// bytes of integers, and each row of a kernel is padded to whole words. A panel of bytes begins with two int32 for each
// column: the sum of its weights less their zero point, and that zero point. This returns a panel's first column.
size_t panel_start(size_t columns, size_t panel);
bool multiplies_bytes(void);
bool widens_halves(void);
// Whether this processor can run the build of that name.
bool can_run(const char *variant);
