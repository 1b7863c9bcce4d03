// What this build of the kernels is made for.
#include <sys/auxv.h>

#include "layer.h"

size_t vector_lanes(void) { return REALS; }
size_t panel_columns(void) { return PANEL_VECTORS * REALS; }
size_t panel_start(size_t columns, size_t panel) { return start_of_panel(divide_up(columns, REALS), panel) * REALS; }
bool multiplies_bytes(void) { return HAS_INT8_DOT; }
bool widens_halves(void) { return WIDENS_HALVES; }

bool can_run(const char *variant) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!strcmp(variant, "avx2")) return HAS("avx2") && HAS("fma");
    if (!strcmp(variant, "avx512")) return HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (!strcmp(variant, "vnni")) return can_run("avx512") && HAS("avx512vnni");
#else
    if (!strcmp(variant, "dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (!strcmp(variant, "half")) return can_run("dotprod") && getauxval(AT_HWCAP) & HWCAP_ASIMDHP;
#endif
    return !strcmp(variant, "base");
}
