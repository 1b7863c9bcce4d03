// XNNPACK's allocator, through which its workspaces and indirection buffers are reserved before they are taken.
#include <stdlib.h>

#include "kernels.h"

enum { MIN_RESERVED_BYTES = 1 << 16 };

static bool (*approve)(size_t bytes);

static bool may_take(size_t size) { return size < MIN_RESERVED_BYTES || approve(size); }

static void *allocate(void *context, size_t size) {
    (void)context;
    return may_take(size) ? malloc(size) : NULL;
}

static void *reallocate(void *context, void *block, size_t size) {
    (void)context;
    return may_take(size) ? realloc(block, size) : NULL;
}

static void *allocate_aligned(void *context, size_t alignment, size_t size) {
    (void)context;
    void *block;
    return may_take(size) && !posix_memalign(&block, alignment, size) ? block : NULL;
}

static void deallocate(void *context, void *block) {
    (void)context;
    free(block);
}

// This is the layout of `xnn_allocator`.
static void *allocator[] = {NULL, allocate, reallocate, deallocate, allocate_aligned, deallocate};

void *asking_allocator(bool (*is_granted)(size_t bytes)) {
    approve = is_granted;
    return allocator;
}

// ExecuTorch's backend initialises XNNPACK while its library loads, and only the first call may choose the allocator.
// If that library is loaded as a dependency of this one, the call ends here, and leaves the choice to the driver.
__attribute__((visibility("default"))) int xnn_initialize(const void *chosen) {
    (void)chosen;
    return 0;
}
