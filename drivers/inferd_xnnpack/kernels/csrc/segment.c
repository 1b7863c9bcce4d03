// An XNNPACK runtime as a stage.
#include "walk.h"

typedef struct {
    uint32_t id;
    void *data;
} external_value;

#pragma GCC visibility push(default)
int xnn_reshape_external_value(void *runtime, uint32_t id, size_t rank, const size_t *sizes);
int xnn_reshape_runtime(void *runtime);
int xnn_get_external_value_shape(void *runtime, uint32_t id, size_t *rank, size_t *sizes);
int xnn_setup_runtime_v2(void *runtime, size_t count, const external_value *);
int xnn_invoke_runtime(void *runtime);
#pragma GCC visibility pop

int resize_segment(void *context, environment *env) {
    (void)env;
    segment *self = context;
    self->is_set_up = false;
    self->is_empty = true;
    for (size_t id = self->inputs; id < self->count; id++) self->is_empty &= !count_of(&self->values[id].shape);
    if (self->is_empty) return 0;
    int status = 0;
    for (size_t id = 0; id < self->inputs && !status; id++) {
        const extents *shape = &self->values[id].shape;
        status = xnn_reshape_external_value(self->runtime, id, shape->rank, shape->sizes);
    }
    if (!status) status = xnn_reshape_runtime(self->runtime);
    // XNNPACK infers shapes for itself, and would overrun a buffer that ours made too small.
    for (size_t id = self->inputs; id < self->count && !status; id++) {
        extents theirs;
        status = xnn_get_external_value_shape(self->runtime, id, &theirs.rank, theirs.sizes);
        if (!status && count_of(&theirs) != count_of(&self->values[id].shape)) status = UNFIT;
    }
    return status;
}

static int set_up(segment *self) {
    external_value places[self->count];
    for (size_t id = 0; id < self->count; id++) {
        self->values[id].bound_data = self->values[id].data;
        places[id] = (external_value){id, self->values[id].data};
    }
    const int status = xnn_setup_runtime_v2(self->runtime, self->count, places);
    self->is_set_up = !status;
    return status;
}

int run_segment(void *context, environment *env) {
    (void)env;  // The runtime has been created with the pool.
    segment *self = context;
    if (self->is_empty) return 0;
    for (size_t id = 0; id < self->count; id++) self->is_set_up &= self->values[id].data == self->values[id].bound_data;
    const int status = self->is_set_up ? 0 : set_up(self);
    return status ? status : xnn_invoke_runtime(self->runtime);
}
