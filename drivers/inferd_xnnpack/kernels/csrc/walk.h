// Walking over strided tensors of one shape, and elements whose type is known only at run time.
#pragma once

#include "kernels.h"

INLINE size_t count_of(const extents *shape) {
    size_t count = 1;
    for (size_t axis = 0; axis < shape->rank; axis++) count *= shape->sizes[axis];
    return count;
}

// Returns the offset, in elements, of the element that is at `index` in row-major order.
INLINE int64_t offset_at(const extents *shape, const int64_t *strides, size_t index) {
    int64_t offset = 0;
    for (size_t axis = shape->rank; axis-- && index; index /= shape->sizes[axis])
        offset += (int64_t)(index % shape->sizes[axis]) * strides[axis];
    return offset;
}

// A walk visits the same elements in the same order, as a stack of matrices with rows as long as all tensors allow.
typedef struct {
    extents stack;
    size_t rows, columns;
    struct { int64_t stack[MAX_RANK], row, column; } strides[MAX_OPERANDS];
} walk;

INLINE void plan_walk(walk *self, const extents *shape, const strided *tensors, size_t count) {
    size_t rank = 0;
    size_t *sizes = self->stack.sizes;
    for (size_t axis = 0; axis < shape->rank; axis++) {
        const size_t size = shape->sizes[axis];
        if (size == 1) continue;
        bool joins = rank > 0;
        for (size_t i = 0; i < count && joins; i++)
            joins = self->strides[i].stack[rank - 1] == tensors[i].strides[axis] * (int64_t)size;
        if (joins) sizes[rank - 1] *= size;
        else sizes[rank++] = size;
        for (size_t i = 0; i < count; i++) self->strides[i].stack[rank - 1] = tensors[i].strides[axis];
    }
    self->columns = rank > 0 ? sizes[rank - 1] : 1;
    self->rows = rank > 1 ? sizes[rank - 2] : 1;
    self->stack.rank = rank > 2 ? rank - 2 : 0;
    for (size_t i = 0; i < count; i++) {
        self->strides[i].column = rank > 0 ? self->strides[i].stack[rank - 1] : 1;
        self->strides[i].row = rank > 1 ? self->strides[i].stack[rank - 2] : 0;
    }
}

INLINE size_t bytes_of(element_type type) {
    return type == INT64                      ? 8
           : type == FLOAT32 || type == INT32 ? 4
           : type == INT16                    ? 2
                                              : 1;
}

INLINE int64_t load_integer(const char *data, int64_t at, element_type type) {
    switch (type) {
    case INT64: return ((const int64_t *)data)[at];
    case INT32: return ((const int32_t *)data)[at];
    case INT16: return ((const int16_t *)data)[at];
    case INT8: return ((const int8_t *)data)[at];
    case BOOL: return data[at] != 0;
    case INT4: return (int8_t)((uint8_t)data[at] << 4) >> 4;
    case UINT4: return data[at] & 15;
    default: return ((const uint8_t *)data)[at];
    }
}

INLINE void store_integer(char *data, size_t at, element_type type, int64_t value) {
    switch (bytes_of(type)) {
    case 8: ((int64_t *)data)[at] = value; break;
    case 4: ((int32_t *)data)[at] = value; break;
    case 2: ((int16_t *)data)[at] = value; break;
    default: data[at] = value;
    }
}

// Registers hold a float as the bits of a float64.
INLINE double real_of(int64_t bits) {
    double real;
    memcpy(&real, &bits, sizeof real);
    return real;
}

// The common sizes are copied with no call.
INLINE void copy_bytes(char *to, const char *from, size_t size) {
    if (size == 4) memcpy(to, from, 4);
    else if (size == 8) memcpy(to, from, 8);
    else if (size == 1) *to = *from;
    else memcpy(to, from, size);
}
