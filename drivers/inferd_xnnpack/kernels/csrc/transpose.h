// Transposes four by four words in registers.
#pragma once

#include "kernels.h"

typedef uint32_t four_words __attribute__((vector_size(16), aligned(4), may_alias));

INLINE void transpose_square(four_words *square) {
    const four_words in[4] = {square[0], square[1], square[2], square[3]};
    UNROLLED (int at = 0; at < 4; at += 2) {
        const four_words left = {in[0][at], in[1][at], in[0][at + 1], in[1][at + 1]};
        const four_words right = {in[2][at], in[3][at], in[2][at + 1], in[3][at + 1]};
        square[at] = (four_words){left[0], left[1], right[0], right[1]};
        square[at + 1] = (four_words){left[2], left[3], right[2], right[3]};
    }
}
