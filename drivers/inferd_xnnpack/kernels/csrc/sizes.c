// Computes every size, stride and offset in a program from the sizes of a request's inputs.
#include "walk.h"

#define MAX_ELEMENTS (INT64_C(1) << 32)
enum { NONE = -1 };

static int64_t bits_of(double real) {
    int64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return bits;
}

// Sums and products saturate, so that a size that is far too large stays so.
static int64_t apply(size_function function, int64_t a, int64_t b, int64_t c) {
    int64_t result;
    switch (function) {
    case SIZE_ADD:
        if (!__builtin_add_overflow(a, b, &result)) return result;
        return a < 0 ? INT64_MIN : INT64_MAX;
    case SIZE_MULTIPLY:
        if (!__builtin_mul_overflow(a, b, &result)) return result;
        return (a ^ b) < 0 ? INT64_MIN : INT64_MAX;
    case SIZE_FLOOR_DIVIDE:
        if (b == 0) return 0;
        if (b == -1) return -a;  // The lowest integer over -1 would trap.
        return a / b - (a % b && (a ^ b) < 0);
    case SIZE_MINIMUM: return a < b ? a : b;
    case SIZE_MAXIMUM: return a > b ? a : b;
    case SIZE_BROADCAST: return a == 1 ? b : a;
    case SIZE_IS_ZERO: return a == 0;
    case SIZE_IS_NEGATIVE: return a < 0;
    case SIZE_SELECT: return a ? b : c;
    case SIZE_TO_REAL: return bits_of(a);
    case SIZE_TRUNCATE: return __builtin_fabs(real_of(a)) < 0x1p63 ? (int64_t)real_of(a) : 0;
    case SIZE_TO_SINGLE: return bits_of((float)real_of(a));
    case SIZE_REAL_ADD: return bits_of(real_of(a) + real_of(b));
    case SIZE_REAL_SUBTRACT: return bits_of(real_of(a) - real_of(b));
    case SIZE_REAL_MULTIPLY: return bits_of(real_of(a) * real_of(b));
    case SIZE_REAL_DIVIDE: return bits_of(real_of(a) / real_of(b));
    case SIZE_REAL_FLOOR: return bits_of(__builtin_floor(real_of(a)));
    case SIZE_REAL_CEIL: return bits_of(__builtin_ceil(real_of(a)));
    }
    return 0;
}

int compute_sizes(program *self) {
    int64_t *registers = self->registers;
    for (const size_instruction *each = self->instructions; each < self->instructions + self->instruction_count; each++)
        registers[each->target] = apply(each->function, registers[each->a], registers[each->b], registers[each->c]);
    for (size_t i = 0; i < self->condition_count; i++)
        if (!registers[self->conditions[i]]) return UNFIT;
    for (size_t i = 0; i < self->buffer_count; i++) {
        const int64_t count = registers[self->buffers[i].count];
        if (count < 0 || count > MAX_ELEMENTS) return UNFIT;
    }
    return 0;
}

// Puts a buffer into the first gap among those that are alive. `link` begins the list of those, by rising offset.
static void place_in_arena(buffer *buffers, int32_t *link, int32_t index, size_t size) {
    buffer *placed = &buffers[index];
    placed->offset = 0;
    while (*link != NONE) {
        buffer *other = &buffers[*link];
        if (other->last_stage < placed->first_stage) {
            *link = other->next_alive;
        } else if (placed->offset + size > other->offset) {
            placed->offset = other->end;
            link = &other->next_alive;
        } else {
            break;
        }
    }
    placed->next_alive = *link;
    *link = index;
}

static void lay_out(program *self) {
    int32_t alive = NONE;
    self->region_bytes[ARENA] = self->region_bytes[PORTS] = 0;
    for (size_t i = 0; i < self->buffer_count; i++) {
        buffer *each = &self->buffers[i];
        if (each->region == NO_REGION) continue;
        const size_t size = round_up(self->registers[each->count] * each->element_bytes, CACHE_LINE_BYTES);
        if (each->region == ARENA) place_in_arena(self->buffers, &alive, i, size);
        else each->offset = self->region_bytes[PORTS];
        each->end = each->offset + size;
        self->region_bytes[each->region] = max_size(self->region_bytes[each->region], each->end);
    }
}

int resize_program(program *self) {
    for (const relocation *each = self->sizes; each < self->sizes + self->size_count; each++)
        *(int64_t *)each->field = self->registers[each->value];
    environment *env = &self->environment;
    env->scratch_bytes = env->thread_scratch_bytes = env->journal_bytes = env->journal_used = 0;
    for (const stage *each = self->stages; each < self->stages + self->stage_count; each++) {
        const int status = each->resize ? each->resize(each->context, env) : 0;
        if (status) return status;
    }
    lay_out(self);
    self->region_bytes[ARENA] += env->threads * env->thread_scratch_bytes + env->scratch_bytes;
    return 0;
}
