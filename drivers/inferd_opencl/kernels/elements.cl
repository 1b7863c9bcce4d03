// What the kernels that only move elements share. They move real numbers, or int32 with INTEGERS.

#include "common.cl"

#ifdef INTEGERS
typedef int element;
typedef int4 element4;
#define ELEMENT int
#define LOAD_ELEMENTS LOAD_INTEGERS
#define LOAD_ELEMENT(buffer, index) (buffer)[index]
#define WRITE_ELEMENTS WRITE_INTEGERS
#define WRITE_ELEMENT(value, buffer, index) ((buffer)[index] = (value))
#define STORE_ELEMENTS(value, buffer, index, slice, width) store_integers(value, buffer, index, slice, width)
#else
typedef float element;
typedef float4 element4;
#define ELEMENT STORED
#define LOAD_ELEMENTS LOAD
#define LOAD_ELEMENT LOAD_ONE
#define WRITE_ELEMENTS WRITE
#define WRITE_ELEMENT WRITE_ONE
#define STORE_ELEMENTS(value, buffer, index, slice, width) store_at(value, buffer, index, slice, width, flags)
#endif

#define ELEMENTS_IN global const ELEMENT *restrict
#define ELEMENTS_OUT global ELEMENT *restrict

// An element's place in an operand is the sum of three entries: for its run of rows, its row in the run, and its
// channel. A negative entry stands for no place.
#define ADDRESSES(name) \
    TABLE name##_runs, TABLE name##_rows, int name##_rows_in_run, global const int4 *restrict name##_channels
#define ROW_START(name, row) row_start(name##_runs, name##_rows, name##_rows_in_run, row)

INLINE int row_start(global const int *runs, global const int *rows, int rows_in_run, int row) {
    const int run = row / rows_in_run;
    const int run_start = runs[run];
    const int in_run = rows[row - run * rows_in_run];
    return run_start < 0 || in_run < 0 ? -1 : run_start + in_run;
}
