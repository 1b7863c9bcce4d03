// Attention that never stores more than a few scores, and reads keys and values where they lie.
//
// The rows of a batch entry are its queries, for all heads that share its keys. Many rows are computed a panel at a
// time, with one row in each lane. A few are computed one by one, with the lanes along the width.
// The kernel declines a run unless all scores and results are within `MAX_ORDINARY`, so its operands need no checks.
#include "activations.h"
#include "functions.h"
#include "tile.h"
#include "transpose.h"
#include "walk.h"

// So many keys are scored at a time, and the softmax is corrected as larger scores turn up.
enum { KEY_CHUNK = 96, GROUP = 4 };
#define MAX_ORDINARY 0x1p50f

typedef struct {
    const attention *attention;
    const environment *env;
    size_t units;
    bool by_panels, declines;
} job;

typedef struct {
    const float *query, *mask;
    float *output;
    int32_t start, stop;
} row;

// These give the strides of a tensor's last three axes, and the offset of the present batch entry.
#define HEAD_STRIDE(tensor) self->tensor.strides[self->batch.rank]
#define ROW_STRIDE(tensor) self->tensor.strides[self->batch.rank + 1]
#define COLUMN_STRIDE(tensor) self->tensor.strides[self->batch.rank + 2]
#define BATCH_OFFSET(tensor) offset_at(&self->batch, self->tensor.strides, entry)

static int32_t clamped(int64_t bound, size_t count) { return bound < 0 ? 0 : min_size(bound, count); }

// Neighbouring rows are of one token, so that a panel's spans are alike.
static row row_at(const attention *self, size_t entry, size_t index) {
    const int64_t token = index / self->group_size;
    const int64_t head = index % self->group_size;
#define ROW_START(tensor, type) \
    ((type *)self->tensor.data + BATCH_OFFSET(tensor) + head * HEAD_STRIDE(tensor) + token * ROW_STRIDE(tensor))
    return (row){
        .query = ROW_START(queries, float),
        .mask = self->mask.data ? ROW_START(mask, float) : NULL,
        .output = ROW_START(output, float),
        .start = self->starts.data ? clamped(*ROW_START(starts, int64_t), self->key_count) : 0,
        .stop = self->stops.data ? clamped(*ROW_START(stops, int64_t), self->key_count) : (int32_t)self->key_count,
    };
}

INLINE ints is_out_of_range(floats x) { return ~(vector_abs(x) <= MAX_ORDINARY); }

INLINE floats masked(const attention *self, floats scores, floats mask, ints *out_of_range) {
    *out_of_range |= ~(mask <= MAX_ORDINARY);
    if (self->mask_replaces) return where(mask != 0, mask, scores);
    return scores + mask;
}

// The pivot is subtracted from the scores. In a row that is empty so far, minus infinity would make them NaN.
INLINE floats pivot_of(floats largest) { return where(largest == -INFINITE, splat(0), largest); }

// This factor makes the exponentials sum to 1. For an empty row it is 0, or else infinite, which declines the run.
INLINE floats normalizer_of(const attention *self, floats total) {
    if (self->zero_empty_rows) return where(total == 0, splat(0), 1 / total);
    return 1 / total;
}

typedef struct {
    row rows[PANEL];
    size_t vectors;  // So many of the panel's vectors have rows.
    ints starts[PANEL_VECTORS], stops[PANEL_VECTORS], out_of_range;
    floats largest[PANEL_VECTORS], totals[PANEL_VECTORS];
} panel;

INLINE floats mask_at(const attention *self, const row *rows, int64_t key) {
    const int64_t at = key * COLUMN_STRIDE(mask);
    if (!ROW_STRIDE(mask) && !HEAD_STRIDE(mask)) return splat(rows->mask[at]);
    floats mask;
    EACH_LANE mask[lane] = rows[lane].mask[at];
    return mask;
}

INLINE floats exp_below_zero(floats x) { return vanishing_power_of_two(x * LOG2_E); }

// Applies the mask and the spans to one vector's scores, and returns the largest.
static floats mask_scores(const attention *self, panel *at, floats *scores, span keys, size_t vector) {
    floats largest = at->largest[vector];
    ints out_of_range = at->out_of_range;
    for (size_t i = 0; i < keys.count; i++) {
        const int32_t key = keys.first + i;
        floats score = scores[i * PANEL_VECTORS];
        out_of_range |= is_out_of_range(score);
        if (self->mask.data) score = masked(self, score, mask_at(self, at->rows + vector * LANES, key), &out_of_range);
        const ints is_seen = (at->starts[vector] <= key) & (key < at->stops[vector]);
        if (self->stops.data) score = where(is_seen, score, splat(-INFINITE));
        largest = vector_max(largest, score);
        scores[i * PANEL_VECTORS] = score;
    }
    at->out_of_range = out_of_range;
    return largest;
}

// The root of the sum of squares is out of range if any score is.
INLINE floats largest_score(panel *at, const floats *scores, size_t count, size_t vector) {
    floats largest[2] = {at->largest[vector], at->largest[vector]};
    floats squares[2] = {0};
    for (size_t i = 0; i < count; i += 2)
        UNROLLED (int turn = 0; turn < 2; turn++) {
            const floats score = scores[min_size(i + turn, count - 1) * PANEL_VECTORS];
            largest[turn] = vector_max(largest[turn], score);
            squares[turn] += score * score;
        }
    at->out_of_range |= ~(squares[0] + squares[1] <= MAX_ORDINARY * MAX_ORDINARY);
    return vector_max(largest[0], largest[1]);
}

// Turns a chunk's scores into exponentials, and scales what has been summed so far to match them.
static void update_softmax(const attention *self, panel *at, floats *scores, span keys, floats *outputs) {
    const bool sees_all = !self->mask.data && !self->stops.data;
    for (size_t vector = 0; vector < at->vectors; vector++, scores++, outputs++) {
        const floats largest =
            sees_all ? largest_score(at, scores, keys.count, vector) : mask_scores(self, at, scores, keys, vector);
        const floats pivot = pivot_of(largest);
        const floats correction = exp_below_zero(at->largest[vector] - pivot);
        floats total = splat(0);
        for (floats *each = scores; each < scores + keys.count * PANEL_VECTORS; each += PANEL_VECTORS) {
            *each = exp_below_zero(*each - pivot);
            total += *each;
        }
        for (size_t i = 0, width = self->value_width; i < width; i++) outputs[i * PANEL_VECTORS] *= correction;
        at->totals[vector] = at->totals[vector] * correction + total;
        at->largest[vector] = largest;
    }
}

// These two move four rows between where they lie and four columns of a panel, which is [width, PANEL].
INLINE void read_rows(const row *rows, int64_t stride, size_t width, float *columns) {
    size_t i = 0;
    for (four_words square[4]; stride == 1 && i + 4 <= width; i += 4) {
        UNROLLED (int k = 0; k < 4; k++) square[k] = *(const four_words *)(rows[k].query + i);
        transpose_square(square);
        UNROLLED (int k = 0; k < 4; k++) *(four_words *)(columns + (i + k) * PANEL) = square[k];
    }
    for (; i < width; i++)
        UNROLLED (int k = 0; k < 4; k++) columns[i * PANEL + k] = rows[k].query[(int64_t)i * stride];
}

INLINE void write_rows(const row *rows, int64_t stride, size_t width, const float *columns) {
    size_t i = 0;
    for (four_words square[4]; stride == 1 && i + 4 <= width; i += 4) {
        UNROLLED (int k = 0; k < 4; k++) square[k] = *(const four_words *)(columns + (i + k) * PANEL);
        transpose_square(square);
        UNROLLED (int k = 0; k < 4; k++) *(four_words *)(rows[k].output + i) = square[k];
    }
    for (; i < width; i++)
        UNROLLED (int k = 0; k < 4; k++) rows[k].output[(int64_t)i * stride] = columns[i * PANEL + k];
}

// Lanes past the last row repeat that one. Returns the keys that any row sees.
static span begin_panel(const attention *self, panel *at, size_t entry, span rows, float *queries) {
    int32_t first = INT32_MAX;
    int32_t end = 0;
    at->vectors = divide_up(rows.count, LANES);
    for (size_t index = 0; index < at->vectors * LANES; index++) {
        const row own = index < rows.count ? row_at(self, entry, rows.first + index) : at->rows[index - 1];
        at->rows[index] = own;
        at->starts[index / LANES][index % LANES] = own.start;
        at->stops[index / LANES][index % LANES] = own.stop;
        first = min_size(first, own.start);
        end = max_size(end, own.stop);
    }
    for (size_t index = 0; index < at->vectors * LANES; index += 4)
        read_rows(at->rows + index, COLUMN_STRIDE(queries), self->width, queries + index);
    const float scale = self->scale;
    for (size_t i = 0; i < self->width; i++)
        for (size_t vector = 0; vector < at->vectors; vector++)
            ((floats *)queries)[i * PANEL_VECTORS + vector] *= scale;
    at->out_of_range = (ints){0};
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        at->largest[vector] = splat(-INFINITE);
        at->totals[vector] = splat(0);
    }
    return (span){first, end > first ? end - first : 0};
}

static bool attend_by_panel(const attention *self, size_t entry, span rows, floats *scratch) {
    floats *queries = scratch;
    floats *outputs = queries + self->width * PANEL_VECTORS;
    floats *scores = outputs + self->value_width * PANEL_VECTORS;
    panel at;
    const span seen = begin_panel(self, &at, entry, rows, (float *)queries);
    const float *keys = (float *)self->keys.data + BATCH_OFFSET(keys);
    const float *values = (float *)self->values.data + BATCH_OFFSET(values);
    memset(outputs, 0, self->value_width * PANEL * sizeof(float));
    for (int64_t key = seen.first, end = key + seen.count; key < end; key += KEY_CHUNK) {
        const size_t count = min_size(KEY_CHUNK, end - key);
        const matrix some_keys = {keys + key * ROW_STRIDE(keys), ROW_STRIDE(keys), COLUMN_STRIDE(keys)};
        const matrix transposed_values = {values + key * ROW_STRIDE(values), COLUMN_STRIDE(values), ROW_STRIDE(values)};
        multiply_panel(some_keys, queries, scores, count, self->width, false, at.vectors);
        update_softmax(self, &at, scores, (span){key, count}, outputs);
        multiply_panel(transposed_values, scores, outputs, self->value_width, count, true, at.vectors);
    }
    for (size_t vector = 0; vector < at.vectors; vector++) {
        const floats factor = normalizer_of(self, at.totals[vector]);
        for (size_t i = 0; i < self->value_width; i++) {
            outputs[i * PANEL_VECTORS + vector] *= factor;
            at.out_of_range |= is_out_of_range(outputs[i * PANEL_VECTORS + vector]);
        }
    }
    for (size_t index = 0; index < rows.count; index += 4)
        write_rows(at.rows + index, COLUMN_STRIDE(output), self->value_width, (float *)outputs + index);
    return !any_of(at.out_of_range);
}

INLINE void score_keys(const attention *self, const float *query, const float *keys, float *scores, int count) {
    floats totals[GROUP] = {0};
    for (size_t i = 0; i < self->width; i += LANES)
        UNROLLED (int key = 0; key < count; key++)
            totals[key] += load(query + i) * load(keys + key * ROW_STRIDE(keys) + i);
    UNROLLED (int key = 0; key < count; key++) scores[key] = reduce_add(totals[key]) * self->scale;
}

INLINE ints sum_values(const attention *self, const float *weights, size_t count, const float *values, floats factor,
                       float *to, int vectors) {
    floats totals[2 * GROUP] = {0};
    ints out_of_range = {0};
    for (size_t key = 0; key < count; key++, values += ROW_STRIDE(values))
        UNROLLED (int i = 0; i < vectors; i++) totals[i] += weights[key] * load(values + i * LANES);
    UNROLLED (int i = 0; i < vectors; i++) {
        store(to + i * LANES, totals[i] * factor);
        out_of_range |= is_out_of_range(totals[i] * factor);
    }
    return out_of_range;
}

static bool attend_by_row(const attention *self, size_t entry, size_t index, float *scores) {
    const row own = row_at(self, entry, index);
    const size_t count = own.stop > own.start ? own.stop - own.start : 0;
    const float *keys = (float *)self->keys.data + BATCH_OFFSET(keys) + own.start * ROW_STRIDE(keys);
    const float *values = (float *)self->values.data + BATCH_OFFSET(values) + own.start * ROW_STRIDE(values);
    int64_t key = 0;
    for (; key + GROUP <= (int64_t)count; key += GROUP)
        score_keys(self, own.query, keys + key * ROW_STRIDE(keys), scores + key, GROUP);
    for (; key < (int64_t)count; key++) score_keys(self, own.query, keys + key * ROW_STRIDE(keys), scores + key, 1);

    floats largest = splat(-INFINITE);
    floats total = splat(0);
    ints out_of_range = {0};
    for (size_t i = 0; i < count; i += LANES) {
        floats score = load_partial(scores + i, count - i);
        floats mask;
        out_of_range |= is_out_of_range(score);
        if (own.mask) {
            EACH_LANE mask[lane] = own.mask[(int64_t)min_size(i + lane, count - 1) * COLUMN_STRIDE(mask)];
            score = masked(self, score, mask, &out_of_range);
        }
        score = where(lane_numbers() < (int32_t)(count - i), score, splat(-INFINITE));
        largest = vector_max(largest, score);
        store(scores + i, score);
    }
    const floats pivot = pivot_of(splat(reduce_max(largest)));
    for (floats *each = (floats *)scores; each < (floats *)(scores + count); each++) {
        *each = exp_below_zero(*each - pivot);
        total += *each;
    }

    const floats factor = normalizer_of(self, splat(reduce_add(total)));
    size_t i = 0;
#define SUM_VALUES_BY(vectors) \
    for (; i + vectors * LANES <= self->value_width; i += vectors * LANES) \
        out_of_range |= sum_values(self, scores, count, values + i, factor, own.output + i, vectors);
    SUM_VALUES_BY(2 * GROUP)
    SUM_VALUES_BY(GROUP)
    SUM_VALUES_BY(1)
    return !any_of(out_of_range);
}

static size_t thread_bytes(const attention *self) {
    const size_t by_panels = (self->width + self->value_width + KEY_CHUNK) * PANEL;
    return round_up(max_size(by_panels, self->key_count + LANES) * sizeof(float), CACHE_LINE_BYTES);
}

// The last rows come first, since under a causal mask they see the most keys.
static void run_unit(void *context, size_t thread, size_t index) {
    job *work = context;
    const attention *self = work->attention;
    void *scratch = work->env->thread_scratch + thread * work->env->thread_scratch_bytes;
    const size_t entry = index / work->units;
    const size_t unit = work->units - 1 - index % work->units;
    const size_t all_rows = self->group_size * self->query_count;
    const span vectors = task_span(divide_up(all_rows, LANES), work->units, unit);
    const span rows = {vectors.first * LANES, min_size(vectors.count * LANES, all_rows - vectors.first * LANES)};
    const bool is_in_range =
        work->by_panels ? attend_by_panel(self, entry, rows, scratch) : attend_by_row(self, entry, unit, scratch);
    if (!is_in_range) __atomic_store_n(&work->declines, true, __ATOMIC_RELAXED);
}

int resize_attention(void *context, environment *env) {
    const attention *self = context;
    need_thread_scratch(env, thread_bytes(self));
    return self->key_count < INT32_MAX ? 0 : UNFIT;
}

int run_attention(void *context, environment *env) {
    const attention *self = context;
    const size_t entries = count_of(&self->batch);
    const size_t rows = self->group_size * self->query_count;
    const bool are_dense = COLUMN_STRIDE(queries) == 1 && COLUMN_STRIDE(keys) == 1 && COLUMN_STRIDE(values) == 1 &&
                           COLUMN_STRIDE(output) == 1;
    const bool has_vectors = are_dense && self->width % LANES == 0 && self->value_width % LANES == 0;
    job work = {self, env, .by_panels = !has_vectors || 3 * rows > PANEL};
    work.units = work.by_panels ? divide_up(rows, PANEL) : rows;
    void *pool = pool_for(env, entries * rows * self->key_count * (self->width + self->value_width));
    parallelize(pool, run_unit, &work, entries * work.units);
    return work.declines ? DECLINED : 0;
}
