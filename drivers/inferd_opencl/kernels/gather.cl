// Gathers with indices that are known only in a run.

#include "elements.cl"

// Adds to `place` what one position's indices say. Each of the `axes` is (lowest valid index, size, stride in the
// input, step to the next index). An index that is out of range declines the run, and gives -1.
INLINE int indexed(int place, global const int *indices, global const int4 *axes, int depth, global int *flags) {
    for (int at = 0; at < depth; at++) {
        const int4 axis = axes[at];
        const int index = indices[at * axis.w];
        if (index < axis.x || index >= axis.y) {
            flags[DECLINED] = 1;
            return -1;
        }
        place += (index < 0 ? index + axis.y : index) * axis.z;
    }
    return place;
}

kernel void look_up(LAUNCH, ELEMENTS_IN input, ADDRESSES(input), TABLE indices, ADDRESSES(indices),
                    global const int4 *restrict axes, int depth, int keeps_slices, ELEMENTS_OUT result,
                    int2 result_layout, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 places = ROW_START(input, row) + input_channels[slice];
    const int4 positions = ROW_START(indices, row) + indices_channels[slice];
    element4 value = 0;
    if (keeps_slices) {
        const int at = indexed(places.x, indices + positions.x, axes, depth, flags);
        if (at >= 0) value = LOAD_ELEMENTS(input, at / 4);
    } else {
#define LOOK_UP(lane, number) \
    if (4 * slice + number < width) { \
        const int at = indexed(places.lane, indices + positions.lane, axes, depth, flags); \
        if (at >= 0) value.lane = LOAD_ELEMENT(input, at); \
    }
        LOOK_UP(x, 0)
        LOOK_UP(y, 1)
        LOOK_UP(z, 2)
        LOOK_UP(w, 3)
    }
    STORE_ELEMENTS(value, result, SLICE_IN(result, row, slice), slice, width);
}
