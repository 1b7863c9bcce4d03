// A stable merge sort that keeps only the best of each row. An entry is a key and the index that it came from.

#include "common.cl"

// The better element gets the larger key. Keys are made from bits, since a device may compare tiny floats as zeros.
kernel void make_keys(LAUNCH, SOURCE_ROWS(input), int largest, int is_nan_best, global int *restrict keys,
                      global int *restrict indices, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 bits = as_int4(LOAD_ROWS(input, row, slice));
    const int4 magnitude = bits & 0x7fffffff;
    const int4 ordered = select(magnitude, -magnitude, bits < 0);
    const int4 key = select(largest ? ordered : -ordered, (int4)(is_nan_best ? INT_MAX : INT_MIN),
                            magnitude > 0x7f800000);
    store_integers(key, keys, row * work.x + slice, slice, width);
    store_integers(4 * slice + (int4)(0, 1, 2, 3), indices, row * work.x + slice, slice, width);
}

// Each row is sorted runs of `run` entries, of which the last may be shorter. This merges each `fan_in` runs into one,
// and keeps its first `merged_run` entries. A work item counts the entries that come before its own.
kernel void merge_runs(LAUNCH, TABLE keys, TABLE indices, int run, int fan_in, global int *restrict merged_keys,
                       global int *restrict merged_indices, int merged_run, int merged_width) {
    POSITION_OR_RETURN(entry, row);
    const int width = work.x;
    const int first = row * 4 * slices_of(width);
    const int key = keys[first + entry];
    const int group = entry / run / fan_in;
    const int group_start = group * fan_in * run;
    const int group_end = group_start + min(fan_in * run, width - group_start);

    int rank = 0;
    for (int start = group_start; start < group_end && rank < merged_run; start += run) {
        int low = start;
        int high = min(start + run, group_end);
        while (low < high) {
            const int middle = (low + high) / 2;
            const int other = keys[first + middle];
            if (other > key || (other == key && middle < entry)) low = middle + 1;
            else high = middle;
        }
        rank += low - start;
    }
    if (rank >= merged_run) return;

    const int merged_first = row * 4 * slices_of(merged_width);
    const int at = group * merged_run + rank;
    merged_keys[merged_first + at] = key;
    merged_indices[merged_first + at] = indices[first + entry];
    if (at == merged_width - 1)
        for (int padding = merged_width; padding % 4; padding++) merged_indices[merged_first + padding] = 0;
}
