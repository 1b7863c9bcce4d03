// Winograd's transforms of inputs and of sums along one axis, for three taps and tiles of 2 or 4 outputs.
//
// Positions stand for the points 0, 1, -1 and infinity, or 0, A, -A, B, -B and infinity; `matrices.py` transforms the
// weights to match. These points lose about a quarter as much to rounding as 1 and 2 would.
#pragma once

#include "layer.h"

#define A 0.625f
#define B 1.5f
enum { MAX_POSITIONS = 6 };

INLINE void transform_input(const reals *d, reals *out, int tile) {
    if (tile == 2) {
        out[0] = d[2] - d[0];
        out[1] = d[2] + d[1];
        out[2] = d[2] - d[1];
        out[3] = d[3] - d[1];
        return;
    }
    reals even_a = d[4] - all(B * B) * d[2];
    reals odd_a = d[3] - all(B * B) * d[1];
    reals even_b = d[4] - all(A * A) * d[2];
    reals odd_b = d[3] - all(A * A) * d[1];
    out[0] = even_a - all(A * A) * (d[2] - all(B * B) * d[0]);
    out[1] = even_a + all(A) * odd_a;
    out[2] = even_a - all(A) * odd_a;
    out[3] = even_b + all(B) * odd_b;
    out[4] = even_b - all(B) * odd_b;
    out[5] = d[5] - all(B * B) * d[3] - all(A * A) * odd_a;
}

// The vectors of a quantised layer hold int32.
INLINE void transform_sums(const reals *m, reals *out, int tile, bool is_bytes) {
    if (is_bytes) {
        out[0] = (reals)(((ints)m[0] + (ints)m[1] + (ints)m[2]) >> 1);
        out[1] = (reals)(((ints)m[1] - (ints)m[2] + (ints)m[3]) >> 1);
        return;
    }
    reals even_a = m[1] + m[2];
    reals odd_a = m[1] - m[2];
    if (tile == 2) {
        out[0] = m[0] + even_a;
        out[1] = odd_a + m[3];
        return;
    }
    reals even_b = m[3] + m[4];
    reals odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = all(A) * odd_a + all(B) * odd_b;
    out[2] = all(A * A) * even_a + all(B * B) * even_b;
    out[3] = all(A * A * A) * odd_a + all(B * B * B) * odd_b + m[5];
}
