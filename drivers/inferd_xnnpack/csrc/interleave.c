// Planar colour to interleaved, the first step of most vision models. XNNPACK's transpose is slow at three rows.
#include "glue.h"

typedef struct { const interleaving *image; size_t tasks; } job;

// The compiler vectorises these well: to shuffles, or to NEON's interleaving store.
#define INTERLEAVE(name, type) \
    static void name(const type *restrict from, type *restrict to, size_t plane, span part) { \
        for (size_t i = part.first; i < part.first + part.count; i++) \
            to[3 * i] = from[i], to[3 * i + 1] = from[plane + i], to[3 * i + 2] = from[2 * plane + i]; \
    }

INTERLEAVE(interleave_bytes, uint8_t)
INTERLEAVE(interleave_words, uint32_t)

static void run_part(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const interleaving *self = work->image;
    span part = share_of(self->pixels, work->tasks, task);
    for (size_t image = 0, at = 0; image < self->images; image++, at += 3 * self->pixels)
        if (self->is_bytes)
            interleave_bytes((uint8_t *)self->input + at, (uint8_t *)self->output + at, self->pixels, part);
        else
            interleave_words((uint32_t *)self->input + at, (uint32_t *)self->output + at, self->pixels, part);
}

int run_interleaving(void *context, void *pool) {
    job work = {context, task_count(pool, ((interleaving *)context)->pixels)};
    spread(pool, run_part, &work, work.tasks);
    return 0;
}
