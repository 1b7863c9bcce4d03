// Elementwise operations, a chain of them at a time, on blocks that stay in the nearest cache. All follow IEEE 754.
#include "functions.h"
#include "walk.h"

enum { BLOCK = 512, MAX_FOLDED = 64 };

// A slot holds one operand's or one instruction's values for a block.
typedef union { float floats[BLOCK]; int64_t integers[BLOCK]; } __attribute__((aligned(CACHE_LINE_BYTES))) slot;

// A block is some whole rows of a matrix, or else a part of one row.
typedef struct {
    size_t matrix;
    span rows, columns;
} block;

typedef struct {
    const elementwise *elementwise;
    walk walk;
    size_t block_rows, blocks, tasks;
    bool divides_by_zero;
    // If short axes have been folded into the columns, these are each input's offsets along a row.
    bool is_folded, is_dense[MAX_OPERANDS];
    int64_t offsets[MAX_OPERANDS][MAX_FOLDED];
} job;

#define VECTORS(result) \
    for (size_t i = 0; i < count; i += LANES) { \
        __attribute__((unused)) const floats x = load(a + i), y = load(b + i); \
        store((float *)to + i, result); \
    } \
    break
#define ELEMENTS(type, result) \
    for (size_t i = 0; i < count; i++) { \
        __attribute__((unused)) const __auto_type x = a[i]; \
        __attribute__((unused)) const __auto_type y = b[i]; \
        ((type *)to)[i] = result; \
    } \
    break
#define FLOATS(result) ELEMENTS(float, result)
#define INTEGERS(result) ELEMENTS(int64_t, result)

// Keeps the bits that the type has, as a cast in C would.
static void wrap(int64_t *values, size_t count, element_type type) {
    const int spare = 64 - 8 * bytes_of(type);
    if (type == BOOL || type == UINT8)
        for (size_t i = 0; i < count; i++) values[i] &= type == BOOL ? 1 : UINT8_MAX;
    else if (spare)
        for (size_t i = 0; i < count; i++) values[i] = (int64_t)((uint64_t)values[i] << spare) >> spare;
}

// This may write up to a whole vector. The third operand is the condition of a `where`.
static void apply_to_floats(
    const element_instruction *instruction, void *restrict to, const float *a, const float *b, const int64_t *c,
    size_t count) {
    const floats low = splat(instruction->low);
    const floats high = splat(instruction->high);
    switch (instruction->operation) {
    case FLOAT_ABS: VECTORS(vector_abs(x));
    case FLOAT_NEGATE: VECTORS(-x);
    case FLOAT_SQUARE: VECTORS(x * x);
    case FLOAT_SIGN: VECTORS(where(x == x, to_floats((x < 0) - (x > 0)), x));
    case FLOAT_CEIL: FLOATS(__builtin_ceilf(x));
    case FLOAT_FLOOR: FLOATS(__builtin_floorf(x));
    case FLOAT_ROUND: FLOATS(__builtin_rintf(x));
    case FLOAT_TRUNC: FLOATS(__builtin_truncf(x));
    case FLOAT_SQRT: FLOATS(__builtin_sqrtf(x));
    case FLOAT_RSQRT: FLOATS(1 / __builtin_sqrtf(x));
    case FLOAT_EXP: VECTORS(vector_exp(x));
    case FLOAT_LOG: VECTORS(vector_log(x));
    case FLOAT_EXPM1: VECTORS(vector_expm1(x));
    case FLOAT_SOFTPLUS: VECTORS(vector_softplus(x));
    // What lies past the end must not decide which algorithm the last vector gets.
    case FLOAT_SIN: VECTORS(vector_sin(load_partial(a + i, count - i), 0));
    case FLOAT_COS: VECTORS(vector_sin(load_partial(a + i, count - i), 1));
    case FLOAT_ERF: VECTORS(vector_erf(x));
    case FLOAT_TANH: VECTORS(vector_tanh(x));
    case FLOAT_SIGMOID: VECTORS(vector_sigmoid(x));
    case FLOAT_GELU: VECTORS(vector_gelu(x));
    case FLOAT_GELU_TANH: VECTORS(vector_gelu_tanh(x));
    case FLOAT_HARD_SWISH: VECTORS(x * clamp(x * (1.f / 6) + 0.5f, splat(0), splat(1)));
    case FLOAT_ELU: VECTORS(where(x < 0, low * vector_expm1(x), x));
    case FLOAT_LEAKY_RELU: VECTORS(where(x < 0, low * x, x));
    case FLOAT_CLAMP: VECTORS(clamp(x, low, high));
    case FLOAT_ADD: VECTORS(clamp(x + y, low, high));
    case FLOAT_SUBTRACT: VECTORS(clamp(x - y, low, high));
    case FLOAT_MULTIPLY: VECTORS(clamp(x * y, low, high));
    case FLOAT_DIVIDE: VECTORS(clamp(x / y, low, high));
    case FLOAT_POWER: FLOATS(clamp(splat(__builtin_powf(x, y)), low, high)[0]);
    case FLOAT_MAXIMUM: VECTORS(clamp(where(x == x, vector_max(x, y), x), low, high));
    case FLOAT_MINIMUM: VECTORS(clamp(where(x == x, vector_min(x, y), x), low, high));
    case FLOAT_PRELU: VECTORS(clamp(where(x < 0, x * y, x), low, high));
    case FLOAT_EQUAL: INTEGERS(x == y);
    case FLOAT_NOT_EQUAL: INTEGERS(x != y);
    case FLOAT_LESS: INTEGERS(x < y);
    case FLOAT_LESS_EQUAL: INTEGERS(x <= y);
    case FLOAT_GREATER: INTEGERS(x > y);
    case FLOAT_GREATER_EQUAL: INTEGERS(x >= y);
    case FLOAT_WHERE: FLOATS((int32_t)c[i] ? x : y);
    case FLOAT_CONVERT:
        if (instruction->result_type == FLOAT32) { FLOATS(x); }
        if (instruction->result_type == BOOL) { INTEGERS(x != 0); }
        // A float that the type cannot hold gives what this processor's own cast gives, as in NumPy.
        if (instruction->result_type == INT64) { INTEGERS((int64_t)x); }
        INTEGERS((int32_t)x);
    default: break;
    }
}

// The lowest integer over -1 would trap.
INLINE int64_t quotient(int64_t x, int64_t y) { return y == -1 ? -x : x / y; }

INLINE int64_t floor_quotient(int64_t x, int64_t y) {
    return quotient(x, y) - (quotient(x, y) * y != x && (x ^ y) < 0);
}

static void apply_to_integers(
    const element_instruction *instruction, void *restrict to, const int64_t *a, const int64_t *b, const int64_t *c,
    size_t count) {
    switch (instruction->operation) {
    case INTEGER_ABS: INTEGERS(x < 0 ? -x : x);
    case INTEGER_NEGATE: INTEGERS(-x);
    case INTEGER_SQUARE: INTEGERS(x * x);
    case INTEGER_SIGN: INTEGERS((x > 0) - (x < 0));
    case INTEGER_NOT: INTEGERS(~x);
    case INTEGER_ADD: INTEGERS(x + y);
    case INTEGER_SUBTRACT: INTEGERS(x - y);
    case INTEGER_MULTIPLY: INTEGERS(x * y);
    case INTEGER_DIVIDE: INTEGERS(quotient(x, y));
    case INTEGER_FLOOR_DIVIDE: INTEGERS(floor_quotient(x, y));
    case INTEGER_MODULO: INTEGERS(x - floor_quotient(x, y) * y);
    case INTEGER_REMAINDER: INTEGERS(x - quotient(x, y) * y);
    case INTEGER_MAXIMUM: INTEGERS(x > y ? x : y);
    case INTEGER_MINIMUM: INTEGERS(x < y ? x : y);
    case INTEGER_AND: INTEGERS(x & y);
    case INTEGER_OR: INTEGERS(x | y);
    case INTEGER_XOR: INTEGERS(x ^ y);
    case INTEGER_EQUAL: INTEGERS(x == y);
    case INTEGER_NOT_EQUAL: INTEGERS(x != y);
    case INTEGER_LESS: INTEGERS(x < y);
    case INTEGER_LESS_EQUAL: INTEGERS(x <= y);
    case INTEGER_GREATER: INTEGERS(x > y);
    case INTEGER_GREATER_EQUAL: INTEGERS(x >= y);
    case INTEGER_WHERE: INTEGERS(c[i] ? x : y);
    case INTEGER_CONVERT:
        if (instruction->result_type == FLOAT32) { FLOATS(x); }
        if (instruction->result_type == BOOL) { INTEGERS(x != 0); }
        INTEGERS(x);
    default: break;
    }
}

static bool divides_by_zero(const element_instruction *instruction, const int64_t *divisors, size_t count) {
    bool found = false;
    if (instruction->operation >= INTEGER_DIVIDE && instruction->operation <= INTEGER_REMAINDER)
        for (size_t i = 0; i < count; i++) found |= !divisors[i];
    return found;
}

INLINE void load_integers(int64_t *to, const char *from, int64_t stride, size_t count, element_type type) {
    if (stride == 1)
        for (size_t i = 0; i < count; i++) to[i] = load_integer(from, i, type);
    else
        for (size_t i = 0; i < count; i++) to[i] = load_integer(from, (int64_t)i * stride, type);
}

// A row of floats may spill by a vector. A slot has room for that, since its integers are twice as wide.
static void load_row(slot *to, size_t at, const char *from, int64_t stride, size_t count, element_type type) {
    const float *reals = (const float *)from;
    if (type == INT64) load_integers(to->integers + at, from, stride, count, INT64);
    else if (type == BOOL) load_integers(to->integers + at, from, stride, count, BOOL);
    else if (type != FLOAT32) load_integers(to->integers + at, from, stride, count, type);
    else if (stride == 1)
        for (size_t i = 0; i < count; i += LANES) store(to->floats + at + i, load(reals + i));
    else if (stride == 0)
        for (size_t i = 0; i < count; i += LANES) store(to->floats + at + i, splat(*reals));
    else
        for (size_t i = 0; i < count; i++) to->floats[at + i] = reals[(int64_t)i * stride];
}

INLINE void load_folded(
    slot *to, const char *from, const int64_t *offsets, int64_t row, block part, element_type type) {
    for (size_t i = 0, at = 0; i < part.rows.count; i++, from += row * (int64_t)bytes_of(type))
        for (size_t column = 0; column < part.columns.count; column++, at++)
            if (type == FLOAT32) to->floats[at] = ((const float *)from)[offsets[column]];
            else to->integers[at] = load_integer(from, offsets[column], type);
}

// This records what a slot holds. A broadcast operand is often the same from one block to the next.
typedef struct {
    const char *start;
    size_t rows, columns;
} loaded;

// Gives the input's part of the block as one run: where it lies if that is one, and else in the slot.
static const void *operand_of(const job *work, size_t input, block part, slot *room, loaded *last) {
    const element_type type = work->elementwise->input_types[input];
    const int64_t element = bytes_of(type);
    const int64_t row = work->walk.strides[input].row;
    const int64_t stride = work->walk.strides[input].column;
    const int64_t offset = offset_at(&work->walk.stack, work->walk.strides[input].stack, part.matrix) +
                           (int64_t)part.rows.first * row + (int64_t)part.columns.first * stride;
    const char *start = work->elementwise->inputs[input].data + offset * element;
    const size_t columns = part.columns.count;
    const bool has_dense_rows = work->is_folded ? work->is_dense[input] : stride == 1;
    const bool is_one_run = has_dense_rows && (part.rows.count == 1 || row == (int64_t)columns);
    if (is_one_run && (type == FLOAT32 || type == INT64)) return start;
    if (last->start == start && last->columns == columns && last->rows >= part.rows.count) return room;
    if (is_one_run) load_row(room, 0, start, 1, part.rows.count * columns, type);
    else if (work->is_folded && type == FLOAT32) load_folded(room, start, work->offsets[input], row, part, FLOAT32);
    else if (work->is_folded && type == INT64) load_folded(room, start, work->offsets[input], row, part, INT64);
    else if (work->is_folded) load_folded(room, start, work->offsets[input], row, part, type);
    else
        for (size_t i = 0; i < part.rows.count; i++)
            load_row(room, i * columns, start + (int64_t)i * row * element, stride, columns, type);
    *last = (loaded){start, part.rows.count, columns};
    return room;
}

static void store_result(char *to, const slot *result, size_t count, element_type type) {
    if (type == FLOAT32 || type == INT64) memcpy(to, result, count * bytes_of(type));
    else if (bytes_of(type) == 1)
        for (size_t i = 0; i < count; i++) to[i] = result->integers[i];
    else
        for (size_t i = 0; i < count; i++) store_integer(to, i, type, result->integers[i]);
}

static void run_block(job *work, block part, slot *slots, loaded *contents) {
    const elementwise *self = work->elementwise;
    const size_t count = part.rows.count * part.columns.count;
    const size_t last = self->instruction_count - 1;
    const element_type type = self->instructions[last].result_type;
    const size_t first = (part.matrix * work->walk.rows + part.rows.first) * work->walk.columns + part.columns.first;
    char *output = self->output + first * bytes_of(type);
    const bool writes_output = type == FLOAT32 && count % LANES == 0;
    const void *values[MAX_OPERANDS + MAX_INSTRUCTIONS];
    for (size_t i = 0; i < self->input_count; i++) values[i] = operand_of(work, i, part, &slots[i], &contents[i]);
    for (size_t i = 0; i <= last; i++) {
        const element_instruction *instruction = &self->instructions[i];
        void *to = i == last && writes_output ? (void *)output : &slots[self->input_count + i];
        if (divides_by_zero(instruction, values[instruction->b], count)) {
            __atomic_store_n(&work->divides_by_zero, true, __ATOMIC_RELAXED);
            return;
        }
        const void *a = values[instruction->a];
        const void *b = values[instruction->b];
        const void *c = values[instruction->c];
        if (instruction->operation < INTEGER_ABS) apply_to_floats(instruction, to, a, b, c, count);
        else apply_to_integers(instruction, to, a, b, c, count);
        if (instruction->result_type != FLOAT32) wrap(to, count, instruction->result_type);
        values[self->input_count + i] = to;
    }
    if (!writes_output) store_result(output, &slots[self->input_count + last], count, type);
}

static void run_blocks(void *context, size_t thread, size_t task) {
    (void)thread;
    job *work = context;
    const walk *plan = &work->walk;
    slot slots[work->elementwise->input_count + work->elementwise->instruction_count];
    loaded contents[MAX_OPERANDS] = {0};
    const span own = task_span(work->blocks, work->tasks, task);
    const size_t across = divide_up(plan->columns, BLOCK);
    const size_t down = divide_up(plan->rows, work->block_rows);
    size_t matrix = own.first / (across * down);
    size_t row = own.first / across % down * work->block_rows;
    size_t column = own.first % across * BLOCK;
    for (size_t i = 0; i < own.count; i++) {
        const span rows = {row, min_size(work->block_rows, plan->rows - row)};
        run_block(work, (block){matrix, rows, {column, min_size(BLOCK, plan->columns - column)}}, slots, contents);
        column += BLOCK;
        if (column < plan->columns) continue;
        column = 0;
        row += work->block_rows;
        if (row < plan->rows) continue;
        row = 0;
        matrix++;
    }
}

// A block lies within one matrix, so matrices of a few short rows become the rows of a larger one.
static void fold_short_axes(job *work, size_t inputs) {
    walk *plan = &work->walk;
    work->is_folded = plan->columns < 8 && plan->rows > 1;
    if (!work->is_folded) return;
    for (size_t i = 0; i < inputs; i++)
        for (size_t column = 0; column < plan->columns; column++)
            work->offsets[i][column] = (int64_t)column * plan->strides[i].column;
    while (plan->stack.rank && plan->rows * plan->columns <= MAX_FOLDED) {
        const size_t axis = --plan->stack.rank;
        for (size_t i = 0; i < inputs; i++) {
            for (size_t at = plan->columns; at < plan->rows * plan->columns; at++)
                work->offsets[i][at] = work->offsets[i][at - plan->columns] + plan->strides[i].row;
            plan->strides[i].row = plan->strides[i].stack[axis];
        }
        plan->columns *= plan->rows;
        plan->rows = plan->stack.sizes[axis];
    }
    for (size_t i = 0; i < inputs; i++) {
        work->is_dense[i] = true;
        for (size_t at = 0; at < plan->columns; at++) work->is_dense[i] &= work->offsets[i][at] == (int64_t)at;
    }
}

int run_elementwise(void *context, environment *env) {
    const elementwise *self = context;
    const size_t count = count_of(&self->shape);
    if (!count) return 0;
    job work;
    work.elementwise = self;
    work.divides_by_zero = false;
    plan_walk(&work.walk, &self->shape, self->inputs, self->input_count);
    fold_short_axes(&work, self->input_count);
    work.block_rows = max_size(1, BLOCK / work.walk.columns);
    work.blocks = count_of(&work.walk.stack) * divide_up(work.walk.rows, work.block_rows) *
                  divide_up(work.walk.columns, BLOCK);
    void *pool = pool_for(env, 2 * count * self->instruction_count);
    work.tasks = task_count(pool, work.blocks);
    // Subnormal numbers are not flushed, since a comparison or a logarithm would show that.
    pthreadpool_parallelize_1d_with_thread(pool, run_blocks, &work, work.tasks, 0);
    return work.divides_by_zero ? REJECTED : 0;
}
