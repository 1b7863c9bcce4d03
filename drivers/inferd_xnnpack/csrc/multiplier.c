// XNNPACK's fully connected operator as a plain matrix product.
//
// An operator asks its weights cache for the address of its weights each time that it is reshaped. Here each has a
// cache of its own, which gives whatever matrix is due, so that one operator serves all 36 of a Winograd layer.
#include <math.h>
#include <stdlib.h>

#include "glue.h"

enum { OUT_OF_MEMORY = 6 };

typedef struct { uint32_t seed; const void *kernel, *bias; uint32_t fingerprint; } weights_key;
typedef struct {
    void *context;
    size_t (*look_up)(void *, const weights_key *);
    void *(*reserve_space)(void *, size_t);
    size_t (*look_up_or_insert)(void *, const weights_key *, void *, size_t);
    bool (*is_finalized)(void *);
    void *(*offset_to_addr)(void *, size_t);
    void *delete_cache, *alias_data;
} weights_provider;

int xnn_create_fully_connected_nc_f32(
    size_t depth, size_t columns, size_t input_stride, size_t output_stride, const float *kernel, const float *bias,
    float low, float high, uint32_t flags, weights_provider *, void **out);
int xnn_reshape_fully_connected_nc_f32(void *op, size_t rows, void *pool);
int xnn_setup_fully_connected_nc_f32(void *op, const float *input, float *output);
int xnn_run_operator(void *op, void *pool);
int xnn_delete_operator(void *op);

struct multiplier {
    weights_provider provider;
    void *op, *packed;
    packed_layout *layout;  // only while it packs
};

static size_t look_up(void *context, const weights_key *key) {
    packed_layout *layout = ((multiplier *)context)->layout;
    if (!layout) return 0;
    layout->seed = key->seed, layout->fingerprint = key->fingerprint;
    return SIZE_MAX;
}

static void *reserve_space(void *context, size_t size) {
    multiplier *self = context;
    self->layout->size = size;
    return self->packed;
}

static size_t insert(void *context, const weights_key *key, void *packed, size_t size) {
    (void)context, (void)key, (void)packed, (void)size;
    return 0;
}

static bool is_finalized(void *context) { return context; }
static void *address(void *context, size_t offset) { return (char *)((multiplier *)context)->packed + offset; }

static int create(multiplier *self, size_t depth, size_t columns, size_t left, size_t sums, const float *weights) {
    self->provider = (weights_provider){self, look_up, reserve_space, insert, is_finalized, address, NULL, NULL};
    return xnn_create_fully_connected_nc_f32(
        depth, columns, left, sums, weights, NULL, -INFINITY, INFINITY, 0, &self->provider, &self->op);
}

int pack_matrix(size_t depth, size_t columns, const float *weights, void *packed, packed_layout *layout) {
    multiplier self = {.packed = packed, .layout = layout};
    layout->size = 0;
    int status = create(&self, depth, columns, depth, columns, weights);
    if (!status) xnn_delete_operator(self.op);
    return !packed && layout->size ? 0 : status;
}

int create_multiplier(size_t depth, size_t columns, size_t left_stride, size_t sums_stride, multiplier **out) {
    if (!(*out = calloc(1, sizeof(multiplier)))) return OUT_OF_MEMORY;
    int status = create(*out, depth, columns, left_stride, sums_stride, NULL);
    if (status) free(*out);
    return status;
}

void delete_multiplier(multiplier *self) {
    xnn_delete_operator(self->op);
    free(self);
}

int multiply_floats(multiplier *self, const void *weights, const float *left, float *sums, size_t rows, void *pool) {
    self->packed = (void *)weights;
    int status = xnn_reshape_fully_connected_nc_f32(self->op, rows, pool);
    if (!status) status = xnn_setup_fully_connected_nc_f32(self->op, left, sums);
    return status ? status : xnn_run_operator(self->op, pool);
}
