// Gathers and scatters at indices that are known only at run time, and the update of a cache.
#include "walk.h"

// Gives -1 for an index that is out of range.
INLINE int64_t checked(int64_t index, int64_t size, bool wraps) {
    if (wraps && index < 0) index += size;
    return index >= 0 && index < size ? index : -1;
}

static int check_positions(const lookup *self, environment *env) {
    const size_t depth = self->addressed.rank;
    for (size_t position = 0; position < self->count; position++)
        for (size_t axis = 0; axis < depth; axis++) {
            const int64_t index = load_integer(self->indices, position * depth + axis, self->index_type);
            const int64_t size = self->addressed.sizes[axis];
            if (checked(index, size, self->wraps) < 0) return reject(env, index, size);
        }
    return 0;
}

// The position must have been checked.
INLINE size_t row_at(const lookup *self, size_t position) {
    const size_t depth = self->addressed.rank;
    size_t row = 0;
    for (size_t axis = 0; axis < depth; axis++) {
        const int64_t index = load_integer(self->indices, position * depth + axis, self->index_type);
        row = row * self->addressed.sizes[axis] + (index < 0 ? index + self->addressed.sizes[axis] : (size_t)index);
    }
    return row;
}

typedef struct {
    const lookup *lookup;
    size_t tasks;
} job;

static void gather_rows(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const lookup self = *work->lookup;
    const size_t size = self.inner * self.element_bytes;
    const size_t matrix_bytes = count_of(&self.addressed) * size;
    const span own = task_span(self.outer * self.count, work->tasks, task);
    const char *matrix = self.data + own.first / self.count * matrix_bytes;
    for (size_t i = own.first, position = i % self.count; i < own.first + own.count; i++) {
        copy_bytes(self.rows + i * size, matrix + row_at(&self, position) * size, size);
        if (++position < self.count) continue;
        position = 0;
        matrix += matrix_bytes;
    }
}

int run_gather(void *context, environment *env) {
    const lookup *self = context;
    const int status = check_positions(self, env);
    if (status) return status;
    void *pool = pool_for(env, self->outer * self->count * self->inner);
    job work = {self, task_count(pool, self->outer * self->count)};
    parallelize(pool, gather_rows, &work, work.tasks);
    return 0;
}

int resize_scatter(void *context, environment *env) {
    const lookup *self = context;
    if (self->may_be_in_place)
        env->journal_bytes += self->count * journal_entry_bytes(self->inner * self->element_bytes);
    return 0;
}

int run_scatter(void *context, environment *env) {
    const lookup *self = context;
    const int status = check_positions(self, env);
    const size_t size = self->inner * self->element_bytes;
    for (size_t position = 0; position < self->count && !status; position++) {
        char *row = self->data + row_at(self, position) * size;
        if (self->may_be_in_place) journal(env, row, size);
        copy_bytes(row, self->rows + position * size, size);
    }
    return status;
}

int run_gather_elements(void *context, environment *env) {
    const gather_elements *self = context;
    const size_t count = count_of(&self->shape);
    const size_t element = self->element_bytes;
    const size_t last = self->shape.rank - 1;
    const size_t width = self->shape.sizes[last];
    strided others = self->data;
    others.strides[self->axis] = 0;
    for (size_t first = 0; first < count; first += width) {
        const int64_t start = offset_at(&self->shape, others.strides, first);
        for (size_t i = 0; i < width; i++) {
            const int64_t given = load_integer(self->indices, first + i, self->index_type);
            const int64_t index = checked(given, self->size, self->wraps);
            if (index < 0) return reject(env, given, self->size);
            const int64_t offset = start + (int64_t)i * others.strides[last] + index * self->data.strides[self->axis];
            copy_bytes(self->output + (first + i) * element, others.data + offset * (int64_t)element, element);
        }
    }
    return 0;
}

INLINE char *token_at(const strided *cache, int64_t entry, int64_t head, int64_t token, int64_t element) {
    return cache->data + (entry * cache->strides[0] + head * cache->strides[1] + token * cache->strides[2]) * element;
}

int run_update_cache(void *context, environment *env) {
    const update_cache *self = context;
    const size_t element = self->element_bytes;
    const size_t size = self->width * element;
    for (size_t entry = 0; entry < self->batch; entry++) {
        const int64_t start = self->starts[entry];
        if (start < 0 || start > (int64_t)self->past_length) return reject(env, start, self->past_length);
        if (self->is_in_place && start < (int64_t)self->past_length && !env->has_spare_state) return NOT_IN_PLACE;
        for (size_t head = 0; head < self->heads; head++)
            for (int64_t token = self->is_in_place ? start : 0; token < (int64_t)self->length; token++) {
                char *to = token_at(&self->output, entry, head, token, element);
                if (token < start) memcpy(to, token_at(&self->past, entry, head, token, element), size);
                else if (token - start >= (int64_t)self->update_length) memset(to, 0, size);
                else memcpy(to, token_at(&self->update, entry, head, token - start, element), size);
            }
    }
    return 0;
}
