// Runs a program's stages, so that Python makes one call for all of them.
#include <time.h>

#include "glue.h"

int xnn_invoke_runtime(void *runtime);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int run_stages(const stage *stages, size_t count, void *pool, double *seconds) {
    for (size_t i = 0; i < count; i++) {
        double start = seconds ? now() : 0;
        int status = stages[i].run(stages[i].context, pool);
        if (status) return status;
        if (seconds) seconds[i] += now() - start;
    }
    return 0;
}

int run_runtime(void *runtime, void *pool) {
    (void)pool;  // it has been created with that
    return xnn_invoke_runtime(runtime);
}

size_t vector_lanes(void) { return LANES; }

bool has_avx2(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}
