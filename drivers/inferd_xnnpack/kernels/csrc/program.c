// Runs a program's stages, so that Python makes one call for all of them, and for all turns of a loop.
#include <time.h>

#include "kernels.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// The scratch follows the arena's buffers.
static void set_pointers(program *self) {
    for (const patch *each = self->pointers; each < self->pointers + self->pointer_count; each++) {
        const buffer *target = &self->buffers[each->buffer];
        char *start = target->address ? target->address : self->regions[target->region] + target->offset;
        *(char **)each->field = start + self->registers[each->value] * target->element_bytes;
    }
    self->environment.scratch = self->regions[ARENA] + self->region_bytes[ARENA] - self->environment.scratch_bytes;
}

static int run_stages(program *self, double *seconds) {
    self->environment.journal_used = 0;
    for (size_t i = 0; i < self->stage_count; i++) {
        const double start = seconds ? now() : 0;
        const int status = self->stages[i].run(self->stages[i].context, &self->environment);
        if (status) {
            self->failed_stage = i;
            undo_run(self);
            return status;
        }
        if (seconds) seconds[i] += now() - start;
    }
    return 0;
}

int run_program(program *self, double *seconds) {
    set_pointers(self);
    return run_stages(self, seconds);
}

static void make_transfers(const transfer *first, const transfer *end, size_t turn) {
    for (const transfer *each = first; each < end; each++)
        memcpy(each->to + turn * each->to_step, each->from + turn * each->from_step, each->size);
}

int run_loop(program *self, loop *turns) {
    set_pointers(self);
    const transfer *middle = turns->transfers + turns->before;
    for (turns->turns = 0; turns->turns < turns->max_turns;) {
        make_transfers(turns->transfers, middle, turns->turns);
        const int status = run_stages(self, NULL);
        if (status) return status;
        make_transfers(middle, turns->transfers + turns->all, turns->turns++);
        if (turns->condition && !*turns->condition) break;
    }
    return 0;
}

// An entry of the journal is the old bytes, and then this. So the journal can be read from its end.
typedef struct { char *place; size_t size; } trailer;

void journal(environment *shared, char *place, size_t size) {
    memcpy(shared->journal + shared->journal_used, place, size);
    shared->journal_used += journal_entry_bytes(size);
    ((trailer *)(shared->journal + shared->journal_used))[-1] = (trailer){place, size};
}

void undo_run(program *self) {
    environment *shared = &self->environment;
    while (shared->journal_used) {
        const trailer last = ((trailer *)(shared->journal + shared->journal_used))[-1];
        shared->journal_used -= journal_entry_bytes(last.size);
        memcpy(last.place, shared->journal + shared->journal_used, last.size);
    }
}
