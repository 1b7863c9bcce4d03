// What the kernels' files share.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "interface.h"

// These come from pthreadpool. A null pool is the calling thread.
typedef void task_function(void *context, size_t thread, size_t index);
void pthreadpool_parallelize_1d_with_thread(void *pool, task_function *, void *context, size_t count, uint32_t flags);
size_t pthreadpool_get_threads_count(void *pool);
#pragma GCC visibility pop

#include "vectors.h"

enum { FLUSH_DENORMALS = 1, CACHE_LINE_BYTES = 64, PANEL = PANEL_VECTORS * LANES };

INLINE void parallelize(void *pool, task_function *task, void *context, size_t count) {
    pthreadpool_parallelize_1d_with_thread(pool, task, context, count, FLUSH_DENORMALS);
}

// With less work than this, in additions, waking other threads costs more than they save.
enum { MIN_WORK_FOR_THREADS = 32768 };

INLINE void *pool_for(const environment *env, size_t work) { return work < MIN_WORK_FOR_THREADS ? NULL : env->pool; }

INLINE void need_scratch(environment *env, size_t size) {
    env->scratch_bytes = max_size(env->scratch_bytes, round_up(size, CACHE_LINE_BYTES));
}

INLINE void need_thread_scratch(environment *env, size_t size) {
    env->thread_scratch_bytes = max_size(env->thread_scratch_bytes, round_up(size, CACHE_LINE_BYTES));
}

INLINE int reject(environment *env, int64_t value, int64_t size) {
    env->rejected_value = value;
    env->rejected_size = size;
    return REJECTED;
}

// Keeps bytes of state that are about to be overwritten, for `undo_run`.
void journal(environment *, char *place, size_t size);
INLINE size_t journal_entry_bytes(size_t size) { return round_up(size, sizeof(size_t)) + 2 * sizeof(size_t); }

// Returns how many tasks to cut the items into. A thread gets several, so that a slow core holds up little.
INLINE size_t task_count(void *pool, size_t items) {
    size_t threads = pthreadpool_get_threads_count(pool);
    return min_size(items, threads > 1 ? 4 * threads : 1);
}

typedef struct { size_t first, count; } span;

INLINE span task_span(size_t items, size_t tasks, size_t task) {
    size_t first = items * task / tasks;
    return (span){first, items * (task + 1) / tasks - first};
}
