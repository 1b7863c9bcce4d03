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
    for (const relocation *each = self->pointers; each < self->pointers + self->pointer_count; each++) {
        const buffer *target = &self->buffers[each->buffer];
        char *start = target->address ? target->address : self->regions[target->region] + target->offset;
        *(char **)each->field = start + self->registers[each->value] * target->element_bytes;
    }
    environment *env = &self->environment;
    env->scratch = self->regions[ARENA] + self->region_bytes[ARENA] - env->scratch_bytes;
    env->thread_scratch = env->scratch - env->threads * env->thread_scratch_bytes;
}

static int run_stages(program *self, double *seconds) {
    self->environment.journal_used = 0;
    for (size_t i = 0; i < self->stage_count; i++) {
        const double start = seconds ? now() : 0;
        const bool is_stopped = __atomic_load_n(self->stop_flag, __ATOMIC_RELAXED);
        const int status = is_stopped ? STOPPED : self->stages[i].run(self->stages[i].context, &self->environment);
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
        memcpy(each->to + turn * each->to_stride, each->from + turn * each->from_stride, each->size);
}

int run_loop(program *self, loop *state) {
    set_pointers(self);
    const transfer *middle = state->transfers + state->before;
    for (state->turns = 0; state->turns < state->max_turns;) {
        make_transfers(state->transfers, middle, state->turns);
        const int status = run_stages(self, NULL);
        if (status) return status;
        const size_t turn = state->turns++;
        make_transfers(middle, state->transfers + state->all, turn);
        if (state->condition && !*state->condition) break;
    }
    return 0;
}

// An entry of the journal is the old bytes, and then this trailer. So the journal can be read from its end.
typedef struct {
    char *place;
    size_t size;
} trailer;

void journal(environment *env, char *place, size_t size) {
    memcpy(env->journal + env->journal_used, place, size);
    env->journal_used += journal_entry_bytes(size);
    ((trailer *)(env->journal + env->journal_used))[-1] = (trailer){place, size};
}

void undo_run(program *self) {
    environment *env = &self->environment;
    while (env->journal_used) {
        const trailer last = ((trailer *)(env->journal + env->journal_used))[-1];
        env->journal_used -= journal_entry_bytes(last.size);
        memcpy(last.place, env->journal + env->journal_used, last.size);
    }
}
