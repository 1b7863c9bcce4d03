// Attention that never stores more than a few scores, and reads keys and values where they lie.
//
// The rows of a batch entry are its queries, for all heads that share its keys. Many rows are computed a panel at a
// time, with one row in each lane. A few are computed one by one, with the lanes along the width.
// The kernel declines a run unless all scores and results are ordinary, so its operands need no checks.
#include "functions.h"
#include "tile.h"
#include "walk.h"

// So many keys are scored at a time, and the softmax is corrected as larger scores turn up.
enum { CHUNK = 96, GROUP = 4 };
#define LARGEST 0x1p50f

typedef struct { const attention *attention; char *scratch; size_t units; bool by_panels, declines; } job;
typedef struct { const float *query, *mask; float *output; int32_t start, stop; } row;

// The strides of a tensor's last three axes.
#define SHARING(tensor) self->tensor.strides[self->batch.rank]
#define DOWN(tensor) self->tensor.strides[self->batch.rank + 1]
#define ACROSS(tensor) self->tensor.strides[self->batch.rank + 2]
#define ENTRY(tensor) offset_at(&self->batch, self->tensor.strides, entry)

static int32_t clamped(int64_t bound, size_t count) { return bound < 0 ? 0 : least(bound, count); }

// Neighbouring rows are of one token, so that a panel's spans are alike.
static row row_at(const attention *self, size_t entry, size_t index) {
    const int64_t token = index / self->group_size, head = index % self->group_size;
#define PLACE(tensor, type) ((type *)self->tensor.data + ENTRY(tensor) + head * SHARING(tensor) + token * DOWN(tensor))
    return (row){
        .query = PLACE(queries, float),
        .mask = self->mask.data ? PLACE(mask, float) : NULL,
        .output = PLACE(output, float),
        .start = self->starts.data ? clamped(*PLACE(starts, int64_t), self->key_count) : 0,
        .stop = self->stops.data ? clamped(*PLACE(stops, int64_t), self->key_count) : (int32_t)self->key_count,
    };
}

INLINE ints is_unusual(floats x) { return ~(magnitude(x) <= LARGEST); }

INLINE floats masked(const attention *self, floats scores, floats mask, ints *unusual) {
    *unusual |= ~(mask <= LARGEST);
    if (self->mask_replaces) return pick(mask != 0, mask, scores);
    return scores + mask;
}

// What is subtracted from the scores. In a row that is empty so far, minus infinity would make them NaN.
INLINE floats pivot_of(floats largest) { return pick(largest == -INFINITE, splat(0), largest); }

// The factor that makes the powers sum to 1. For an empty row it is 0, or else infinite, which declines the run.
INLINE floats share_of_total(const attention *self, floats total) {
    if (self->zero_empty_rows) return pick(total == 0, splat(0), 1 / total);
    return 1 / total;
}

typedef struct {
    row rows[PANEL];
    ints starts[PANEL_VECTORS], stops[PANEL_VECTORS], unusual;
    floats largest[PANEL_VECTORS], totals[PANEL_VECTORS];
} panel;

INLINE floats mask_at(const attention *self, const row *rows, int64_t key) {
    const int64_t at = key * ACROSS(mask);
    if (!DOWN(mask) && !SHARING(mask)) return splat(rows->mask[at]);
    floats mask;
    EACH_LANE mask[lane] = rows[lane].mask[at];
    return mask;
}

// Turns a chunk's scores into powers, and scales what has been summed so far to match them.
static void take_powers(const attention *self, panel *at, floats *scores, span keys, floats *mixed) {
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        floats largest = at->largest[vector];
        ints unusual = at->unusual;
        for (size_t i = 0; i < keys.count; i++) {
            const int32_t key = keys.first + i;
            floats score = scores[i * PANEL_VECTORS + vector];
            unusual |= is_unusual(score);
            if (self->mask.data) score = masked(self, score, mask_at(self, at->rows + vector * LANES, key), &unusual);
            const ints is_seen = (at->starts[vector] <= key) & (key < at->stops[vector]);
            if (self->stops.data) score = pick(is_seen, score, splat(-INFINITE));
            largest = larger(largest, score);
            scores[i * PANEL_VECTORS + vector] = score;
        }
        const floats pivot = pivot_of(largest), correction = small_exp(at->largest[vector] - pivot);
        floats total = splat(0);
        for (floats *each = scores + vector; each < scores + keys.count * PANEL_VECTORS; each += PANEL_VECTORS)
            total += *each = small_exp(*each - pivot);
        for (size_t i = 0; i < self->value_width; i++) mixed[i * PANEL_VECTORS + vector] *= correction;
        at->totals[vector] = at->totals[vector] * correction + total;
        at->largest[vector] = largest;
        at->unusual = unusual;
    }
}

// Lanes past the last row repeat that one. Returns the keys that any row sees.
static span begin_panel(const attention *self, panel *at, size_t entry, span rows, float *queries) {
    int32_t first = INT32_MAX, end = 0;
    for (size_t lane = 0; lane < PANEL; lane++) {
        const row own = lane < rows.count ? row_at(self, entry, rows.first + lane) : at->rows[lane - 1];
        at->rows[lane] = own;
        at->starts[lane / LANES][lane % LANES] = own.start;
        at->stops[lane / LANES][lane % LANES] = own.stop;
        first = least(first, own.start);
        end = greatest(end, own.stop);
        for (size_t i = 0; i < self->width; i++)
            queries[i * PANEL + lane] = own.query[(int64_t)i * ACROSS(queries)] * self->scale;
    }
    at->unusual = (ints){0};
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        at->largest[vector] = splat(-INFINITE);
        at->totals[vector] = splat(0);
    }
    return (span){first, end > first ? end - first : 0};
}

static bool attend_by_panel(const attention *self, size_t entry, span rows, floats *scratch) {
    floats *queries = scratch;
    floats *mixed = queries + self->width * PANEL_VECTORS;
    floats *scores = mixed + self->value_width * PANEL_VECTORS;
    panel at;
    const span seen = begin_panel(self, &at, entry, rows, (float *)queries);
    const float *keys = (float *)self->keys.data + ENTRY(keys), *values = (float *)self->values.data + ENTRY(values);
    memset(mixed, 0, self->value_width * PANEL * sizeof(float));
    for (int64_t key = seen.first, end = key + seen.count; key < end; key += CHUNK) {
        const size_t count = least(CHUNK, end - key);
        const matrix some_keys = {keys + key * DOWN(keys), DOWN(keys), ACROSS(keys)};
        const matrix transposed_values = {values + key * DOWN(values), ACROSS(values), DOWN(values)};
        multiply_panel(some_keys, queries, scores, count, self->width, false);
        take_powers(self, &at, scores, (span){key, count}, mixed);
        multiply_panel(transposed_values, scores, mixed, self->value_width, count, true);
    }
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        const floats factor = share_of_total(self, at.totals[vector]);
        for (size_t i = 0; i < self->value_width; i++) {
            mixed[i * PANEL_VECTORS + vector] *= factor;
            at.unusual |= is_unusual(mixed[i * PANEL_VECTORS + vector]);
        }
    }
    for (size_t lane = 0; lane < rows.count; lane++)
        for (size_t i = 0; i < self->value_width; i++)
            at.rows[lane].output[(int64_t)i * ACROSS(output)] = ((float *)mixed)[i * PANEL + lane];
    return !any_of(at.unusual);
}

INLINE void score_keys(const attention *self, const float *query, const float *keys, float *scores, int count) {
    floats totals[GROUP] = {0};
    for (size_t i = 0; i < self->width; i += LANES)
        UNROLLED (int key = 0; key < count; key++) totals[key] += load(query + i) * load(keys + key * DOWN(keys) + i);
    UNROLLED (int key = 0; key < count; key++) scores[key] = total_of(totals[key]) * self->scale;
}

INLINE ints mix_values(const attention *self, const float *powers, size_t count, const float *values, floats factor,
                       float *to, int vectors) {
    floats totals[2 * GROUP] = {0};
    ints unusual = {0};
    for (size_t key = 0; key < count; key++, values += DOWN(values))
        UNROLLED (int i = 0; i < vectors; i++) totals[i] += powers[key] * load(values + i * LANES);
    UNROLLED (int i = 0; i < vectors; i++) {
        store(to + i * LANES, totals[i] * factor);
        unusual |= is_unusual(totals[i] * factor);
    }
    return unusual;
}

static bool attend_by_row(const attention *self, size_t entry, size_t index, float *scores) {
    const row own = row_at(self, entry, index);
    const size_t count = own.stop > own.start ? own.stop - own.start : 0;
    const float *keys = (float *)self->keys.data + ENTRY(keys) + own.start * DOWN(keys);
    const float *values = (float *)self->values.data + ENTRY(values) + own.start * DOWN(values);
    int64_t key = 0;
    for (; key + GROUP <= (int64_t)count; key += GROUP)
        score_keys(self, own.query, keys + key * DOWN(keys), scores + key, GROUP);
    for (; key < (int64_t)count; key++) score_keys(self, own.query, keys + key * DOWN(keys), scores + key, 1);

    floats largest = splat(-INFINITE), total = splat(0);
    ints unusual = {0};
    for (size_t i = 0; i < count; i += LANES) {
        floats score = load_some(scores + i, count - i), mask;
        unusual |= is_unusual(score);
        if (own.mask) {
            EACH_LANE mask[lane] = own.mask[(int64_t)least(i + lane, count - 1) * ACROSS(mask)];
            score = masked(self, score, mask, &unusual);
        }
        score = pick(lane_numbers() < (int32_t)(count - i), score, splat(-INFINITE));
        largest = larger(largest, score);
        store(scores + i, score);
    }
    const floats pivot = pivot_of(splat(largest_of(largest)));
    for (floats *each = (floats *)scores; each < (floats *)(scores + count); each++)
        total += *each = small_exp(*each - pivot);

    const floats factor = share_of_total(self, splat(total_of(total)));
    size_t i = 0;
#define MIX_BY(vectors) \
    for (; i + vectors * LANES <= self->value_width; i += vectors * LANES) \
        unusual |= mix_values(self, scores, count, values + i, factor, own.output + i, vectors);
    MIX_BY(2 * GROUP)
    MIX_BY(GROUP)
    MIX_BY(1)
    return !any_of(unusual);
}

static size_t thread_bytes(const attention *self) {
    const size_t by_panels = (self->width + self->value_width + CHUNK) * PANEL;
    return padded(greatest(by_panels, self->key_count + LANES) * sizeof(float), LINE_BYTES);
}

// The last rows come first, since under a causal mask they see the most keys.
static void run_unit(void *context, size_t thread, size_t index) {
    job *work = context;
    const attention *self = work->attention;
    void *scratch = work->scratch + thread * thread_bytes(self);
    const size_t entry = index / work->units, unit = work->units - 1 - index % work->units;
    const span rows = {unit * PANEL, least(PANEL, self->group_size * self->query_count - unit * PANEL)};
    const bool is_right =
        work->by_panels ? attend_by_panel(self, entry, rows, scratch) : attend_by_row(self, entry, unit, scratch);
    if (!is_right) __atomic_store_n(&work->declines, true, __ATOMIC_RELAXED);
}

int resize_attention(void *context, environment *shared) {
    const attention *self = context;
    need_scratch(shared, shared->threads * thread_bytes(self));
    return self->key_count < INT32_MAX ? 0 : UNFIT;
}

int run_attention(void *context, environment *shared) {
    const attention *self = context;
    const size_t entries = count_of(&self->batch), rows = self->group_size * self->query_count;
    const bool are_dense = ACROSS(queries) == 1 && ACROSS(keys) == 1 && ACROSS(values) == 1 && ACROSS(output) == 1;
    const bool has_vectors = are_dense && self->width % LANES == 0 && self->value_width % LANES == 0;
    job work = {self, shared->scratch, .by_panels = !has_vectors || 3 * rows > PANEL};
    work.units = work.by_panels ? divide_up(rows, PANEL) : rows;
    void *pool = pool_for(shared, entries * rows * self->key_count * (self->width + self->value_width));
    spread(pool, run_unit, &work, entries * work.units);
    return work.declines ? DECLINED : 0;
}
