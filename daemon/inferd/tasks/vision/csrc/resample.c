// Resizes, normalises and lays out a picture one row at a time, so that all steps between stay in the cache.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <emmintrin.h>
#endif

#pragma GCC visibility push(default)
#include "resample.h"
#pragma GCC visibility pop

// Such a function is compiled anew for each constant that it is called with.
#define SPECIALISED static inline __attribute__((always_inline))

enum { PIXEL_BYTES = 4, LANES = 8, LEVELS = 256, FRACTION_BITS = 8 };

// Between the steps, a level has 16 bits, of which half are its fraction. A vector holds two pixels of colour.
typedef uint16_t vector __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef uint64_t pixel __attribute__((aligned(2), may_alias));
typedef uint64_t pixel_pair __attribute__((vector_size(LANES * 2)));

static inline uint16_t weighted(uint16_t level, uint16_t weight) { return (uint32_t)level * weight >> 16; }

// Vector types have no operator for the upper half of a product.
static inline vector weighted_lanes(vector levels, vector weights) {
#ifdef __aarch64__
    uint32x4_t low = vmull_u16(vget_low_u16(levels), vget_low_u16(weights));
    uint32x4_t high = vmull_high_u16(levels, weights);
    return vuzp2q_u16(vreinterpretq_u16_u32(low), vreinterpretq_u16_u32(high));
#else
    return (vector)_mm_mulhi_epu16((__m128i)levels, (__m128i)weights);
#endif
}

SPECIALISED void blend_rows_of(int taps, const uint8_t *restrict rows, size_t row_bytes,
                               const uint16_t *restrict weights, size_t count, uint16_t *restrict blended) {
    for (size_t at = 0; at < count; at++) {
        uint16_t sum = blended[at];
        for (int tap = 0; tap < taps; tap++) sum += weighted(rows[tap * row_bytes + at] << FRACTION_BITS, weights[tap]);
        blended[at] = sum;
    }
}

// Blends `count` bytes of each of `taps` rows into one row. It adds half a level, so that cutting off rounds.
static void blend_rows(int taps, const uint8_t *rows, size_t row_bytes, const uint16_t *weights, size_t count,
                       uint16_t *blended) {
    for (size_t at = 0; at < count; at++) blended[at] = 1 << (FRACTION_BITS - 1);
    for (; taps > 3; taps -= 2, rows += 2 * row_bytes, weights += 2) {
        blend_rows_of(2, rows, row_bytes, weights, count, blended);
    }
    switch (taps) {
    case 1: blend_rows_of(1, rows, row_bytes, weights, count, blended); break;
    case 2: blend_rows_of(2, rows, row_bytes, weights, count, blended); break;
    case 3: blend_rows_of(3, rows, row_bytes, weights, count, blended); break;
    }
}

static int pairs_of_taps(const struct filter *across) { return (across->taps + 1) / 2; }

// Gives each weight a lane for each byte of a pixel. An odd number of taps gains one that weighs nothing.
static void spread_weights(const struct filter *across, vector *spread) {
    const uint16_t *weights = across->weights;
    for (int column = 0; column < across->outputs; column++, weights += across->taps) {
        for (int tap = 0; tap < across->taps; tap += 2) {
            uint16_t one = weights[tap];
            uint16_t next = tap + 1 < across->taps ? weights[tap + 1] : 0;
            *spread++ = (vector){one, one, one, one, next, next, next, next};
        }
    }
}

SPECIALISED void blend_colours_of(int pairs, const uint16_t *restrict row, struct filter across,
                                  const vector *restrict weights, pixel *restrict blended) {
    for (int column = 0; column < across.outputs; column++, weights += pairs) {
        const vector *window = (const vector *)(row + across.starts[column] * PIXEL_BYTES);
        vector sums = {0};
        for (int pair = 0; pair < pairs; pair++) sums += weighted_lanes(window[pair], weights[pair]);
        blended[column] = ((pixel_pair)sums)[0] + ((pixel_pair)sums)[1];  // No lane carries into the next.
    }
}

static void blend_colours(const uint16_t *row, const struct filter *across, const vector *weights, pixel *blended) {
    switch (pairs_of_taps(across)) {
    case 1: blend_colours_of(1, row, *across, weights, blended); break;
    case 2: blend_colours_of(2, row, *across, weights, blended); break;
    case 3: blend_colours_of(3, row, *across, weights, blended); break;
    default: blend_colours_of(pairs_of_taps(across), row, *across, weights, blended);
    }
}

// A grey level goes where a colour's first would.
static void blend_greys(const uint16_t *row, const struct filter *across, uint16_t *blended) {
    const uint16_t *weights = across->weights;
    for (int column = 0; column < across->outputs; column++) {
        const uint16_t *window = row + across->starts[column];
        uint16_t sum = 0;
        for (int tap = 0; tap < across->taps; tap++) sum += weighted(window[tap], *weights++);
        blended[column * PIXEL_BYTES] = sum;
    }
}

SPECIALISED void store_row_of(size_t value_bytes, const uint16_t *levels, size_t columns, struct target target,
                              char *row) {
    for (int channel = 0; channel < target.channels; channel++) {
        const char *table = target.tables + channel * LEVELS * value_bytes;
        char *value = row + channel * target.channel_stride;
#pragma GCC unroll 4
        for (size_t column = 0; column < columns; column++, value += target.column_stride) {
            size_t level = levels[column * PIXEL_BYTES + channel] >> FRACTION_BITS;
            memcpy(value, table + level * value_bytes, value_bytes);
        }
    }
}

static void store_row(const uint16_t *levels, size_t columns, const struct target *target, char *row) {
    switch (target->value_bytes) {
    case 1: store_row_of(1, levels, columns, *target, row); break;
    case 2: store_row_of(2, levels, columns, *target, row); break;
    case 4: store_row_of(4, levels, columns, *target, row); break;
    default: store_row_of(target->value_bytes, levels, columns, *target, row);
    }
}

// The scratch memory has the spread weights, a row of the target, and a row of the source with one spare pixel.
size_t scratch_bytes(const struct source *source, const struct filter *across) {
    size_t column_bytes = pairs_of_taps(across) * sizeof(vector) + sizeof(pixel);
    return across->outputs * column_bytes + (source->width + 1) * sizeof(pixel);
}

void resample(const struct source *source, const struct filter *across, const struct filter *down,
              const struct target *target, void *scratch) {
    vector *spread = scratch;
    uint16_t *narrow = (uint16_t *)(spread + across->outputs * pairs_of_taps(across));
    uint16_t *wide = narrow + across->outputs * PIXEL_BYTES;
    spread_weights(across, spread);

    // A crop reads only a part of each row.
    size_t row_bytes = source->width * source->pixel_bytes;
    size_t begin = across->starts[0] * source->pixel_bytes;
    size_t end = (across->starts[across->outputs - 1] + across->taps) * source->pixel_bytes;
    memset(wide + end, 0, sizeof(pixel));

    for (int row = 0; row < down->outputs; row++) {
        const uint8_t *rows = source->pixels + down->starts[row] * row_bytes;
        blend_rows(down->taps, rows + begin, row_bytes, down->weights + row * down->taps, end - begin, wide + begin);
        if (source->pixel_bytes == PIXEL_BYTES) {
            blend_colours(wide, across, spread, (pixel *)narrow);
        } else {
            blend_greys(wide, across, narrow);
        }
        store_row(narrow, across->outputs, target, target->values + row * target->row_stride);
    }
}
