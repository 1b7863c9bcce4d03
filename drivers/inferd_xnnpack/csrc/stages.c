// Runs a program's stages, so that Python makes one call for all of them.
#include <sys/auxv.h>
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

static void make_transfers(const transfer *first, const transfer *end, size_t turn) {
    for (const transfer *each = first; each < end; each++)
        memcpy(each->to + turn * each->to_step, each->from + turn * each->from_step, each->size);
}

int run_turns(
    const stage *stages, size_t count, void *pool, size_t turns, const transfer *transfers, size_t before, size_t all) {
    for (size_t turn = 0; turn < turns; turn++) {
        make_transfers(transfers, transfers + before, turn);
        int status = run_stages(stages, count, pool, NULL);
        if (status) return status;
        make_transfers(transfers + before, transfers + all, turn);
    }
    return 0;
}

int run_runtime(void *runtime, void *pool) {
    (void)pool;  // it has been created with that
    return xnn_invoke_runtime(runtime);
}

size_t vector_lanes(void) { return LANES; }
size_t panel_columns(void) { return PANEL_VECTORS * LANES; }
bool multiplies_bytes(void) { return HAS_QUADS; }

bool can_run(const char *variant) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!strcmp(variant, "avx2")) return HAS("avx2") && HAS("fma");
    if (!strcmp(variant, "avx512")) return HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (!strcmp(variant, "vnni")) return can_run("avx512") && HAS("avx512vnni");
#else
    if (!strcmp(variant, "dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    return !strcmp(variant, "base");
}
