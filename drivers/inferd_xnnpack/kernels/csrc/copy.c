// Copies between strided tensors. It is all that a transpose, a slice, a concatenation or a padding ever costs.
#include "transpose.h"
#include "walk.h"

enum { FROM, TO };
// A transpose works on squares of this side, whose lines all stay in the nearest cache.
enum { SQUARE = 32, PIECE_COLUMNS = 4096 };

typedef struct {
    const copy *copy;
    walk walk;
    size_t piece_rows, piece_columns, pieces, tasks;
} job;

// A piece is a rectangle of elements to copy. Its strides count elements.
typedef struct {
    const char *from;
    char *to;
    size_t rows, columns;
    int64_t from_row, from_column, to_row, to_column;
} piece;

typedef uint64_t two_words __attribute__((aligned(4), may_alias));

// The compiler vectorises the interleaving of three planes, with which most vision models begin.
#define DEFINE_COPY(name, type) \
    static void name(piece at) { \
        const type *restrict from = (const type *)at.from; \
        type *restrict to = (type *)at.to; \
        if (at.columns == 3 && at.from_row == 1 && at.to_row == 3 && at.to_column == 1) { \
            for (size_t row = 0; row < at.rows; row++) \
                UNROLLED (int plane = 0; plane < 3; plane++) to[3 * row + plane] = from[plane * at.from_column + row]; \
            return; \
        } \
        for (size_t row = 0; row < at.rows; row++, from += at.from_row, to += at.to_row) \
            if (at.from_column == 0 && at.to_column == 1) \
                for (size_t i = 0; i < at.columns; i++) to[i] = *from; \
            else \
                for (int64_t i = 0; i < (int64_t)at.columns; i++) to[i * at.to_column] = from[i * at.from_column]; \
    }

DEFINE_COPY(copy_8_bits, uint8_t)
DEFINE_COPY(copy_16_bits, uint16_t)
DEFINE_COPY(copy_32_bits, uint32_t)
DEFINE_COPY(copy_64_bits, two_words)

static piece part_of(piece at, span rows, span columns, int64_t element) {
    at.from += ((int64_t)rows.first * at.from_row + (int64_t)columns.first * at.from_column) * element;
    at.to += ((int64_t)rows.first * at.to_row + (int64_t)columns.first * at.to_column) * element;
    at.rows = rows.count;
    at.columns = columns.count;
    return at;
}

static void transpose_piece(piece at) {
    const size_t rows = at.rows / 4 * 4;
    const size_t columns = at.columns / 4 * 4;
    for (size_t row = 0; row < rows; row += 4)
        for (int64_t column = 0; column < (int64_t)columns; column += 4) {
            four_words square[4];
            const uint32_t *from = (const uint32_t *)at.from + row + column * at.from_column;
            uint32_t *to = (uint32_t *)at.to + row * at.to_row + column;
            UNROLLED (int i = 0; i < 4; i++) square[i] = *(const four_words *)(from + i * at.from_column);
            transpose_square(square);
            UNROLLED (int i = 0; i < 4; i++) *(four_words *)(to + i * at.to_row) = square[i];
        }
    if (columns < at.columns) copy_32_bits(part_of(at, (span){0, rows}, (span){columns, at.columns - columns}, 4));
    if (rows < at.rows) copy_32_bits(part_of(at, (span){rows, at.rows - rows}, (span){0, at.columns}, 4));
}

static void copy_piece(piece at, int64_t element) {
    if (at.from_column == 1 && at.to_column == 1 && at.columns * element >= 16)
        for (int64_t row = 0; row < (int64_t)at.rows; row++)
            memcpy(at.to + row * at.to_row * element, at.from + row * at.from_row * element, at.columns * element);
    else if (element == 4 && at.from_row == 1 && at.to_column == 1 && at.columns >= 4) transpose_piece(at);
    else if (element == 4) copy_32_bits(at);
    else if (element == 8) copy_64_bits(at);
    else if (element == 2) copy_16_bits(at);
    else copy_8_bits(at);
}

static void copy_pieces(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const walk *plan = &work->walk;
    const int64_t element = work->copy->element_bytes;
    const span own = task_span(work->pieces, work->tasks, task);
    const size_t across = divide_up(plan->columns, work->piece_columns);
    const size_t down = divide_up(plan->rows, work->piece_rows);
    for (size_t index = own.first; index < own.first + own.count; index++) {
        const size_t matrix = index / (across * down);
        const size_t row = index / across % down * work->piece_rows;
        const size_t column = index % across * work->piece_columns;
        const piece whole = {
            .from = work->copy->from.data + offset_at(&plan->stack, plan->strides[FROM].stack, matrix) * element,
            .to = work->copy->to.data + offset_at(&plan->stack, plan->strides[TO].stack, matrix) * element,
            .from_row = plan->strides[FROM].row, .from_column = plan->strides[FROM].column,
            .to_row = plan->strides[TO].row, .to_column = plan->strides[TO].column,
        };
        const span rows = {row, min_size(work->piece_rows, plan->rows - row)};
        const span columns = {column, min_size(work->piece_columns, plan->columns - column)};
        copy_piece(part_of(whole, rows, columns, element), element);
    }
}

#define SWAP(a, b) do { __auto_type first = (a); (a) = (b); (b) = first; } while (0)

// If the source is dense along an axis of the stack, that axis gives the rows. The matrices are then plain transposes.
static void take_dense_axis_as_rows(walk *plan) {
    for (size_t axis = 0; axis < plan->stack.rank; axis++) {
        if (plan->strides[FROM].stack[axis] != 1) continue;
        SWAP(plan->stack.sizes[axis], plan->rows);
        for (int end = FROM; end <= TO; end++) SWAP(plan->strides[end].stack[axis], plan->strides[end].row);
        return;
    }
}

// A last axis of two words, such as a complex number, is moved as one element.
static copy with_pairs_joined(copy self) {
    const size_t last = self.shape.rank - 1;
    bool joins = self.shape.rank > 0 && self.element_bytes == 4 && self.shape.sizes[last] == 2;
    joins = joins && self.from.strides[last] == 1 && self.to.strides[last] == 1;
    for (size_t axis = 0; joins && axis < last; axis++)
        joins = !((self.from.strides[axis] | self.to.strides[axis]) & 1);
    if (!joins) return self;
    self.element_bytes = 8;
    self.shape.rank = last;
    for (size_t axis = 0; axis < last; axis++) {
        self.from.strides[axis] /= 2;
        self.to.strides[axis] /= 2;
    }
    return self;
}

int run_copy(void *context, environment *env) {
    const copy joined = with_pairs_joined(*(copy *)context);
    const copy *self = &joined;
    const size_t count = count_of(&self->shape);
    if (!count || self->from.data == self->to.data) return 0;
    job work;
    work.copy = self;
    plan_walk(&work.walk, &self->shape, (strided[]){self->from, self->to}, 2);
    const int64_t column_stride = work.walk.strides[FROM].column;
    if (column_stride > 1) take_dense_axis_as_rows(&work.walk);
    const bool transposes = column_stride > 1 && work.walk.strides[FROM].row == 1;
    work.piece_columns = min_size(work.walk.columns, transposes ? SQUARE : PIECE_COLUMNS);
    work.piece_rows = (transposes ? SQUARE * SQUARE : PIECE_COLUMNS) / work.piece_columns;
    work.pieces = count_of(&work.walk.stack) * divide_up(work.walk.rows, work.piece_rows) *
                  divide_up(work.walk.columns, work.piece_columns);
    void *pool = pool_for(env, count);
    work.tasks = task_count(pool, work.pieces);
    parallelize(pool, copy_pieces, &work, work.tasks);
    return 0;
}
