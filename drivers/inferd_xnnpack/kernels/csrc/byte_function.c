// A function of one byte, between tensors whose pixels may lie apart.
#include "byte_table.h"

enum { BLOCK_VECTORS = 32 };

typedef struct {
    const byte_function *function;
    size_t tasks;
} job;

// The pixels of a block are packed side by side, so that narrow ones share a vector.
static void run_pixels(void *context, size_t thread, size_t task) {
    (void)thread;
    const job *work = context;
    const byte_function self = *work->function;
    const span own = task_span(self.pixels, work->tasks, task);
    all_bytes block[BLOCK_VECTORS + 1];
    uint8_t *const packed = (uint8_t *)block;
    for (size_t channel = 0, width; channel < self.channels; channel += width) {
        width = min_size(self.channels - channel, BLOCK_VECTORS * sizeof(all_bytes));
        const size_t whole = width - width % sizeof(all_bytes);
        const size_t most = BLOCK_VECTORS * sizeof(all_bytes) / width;
        const uint8_t *from = (const uint8_t *)self.input.data + own.first * self.input.stride + channel;
        uint8_t *to = (uint8_t *)self.output.data + own.first * self.output.stride + channel;
        for (size_t done = 0, count; done < own.count; done += count) {
            count = min_size(most, own.count - done);
            for (uint8_t *at = packed; at < packed + count * width; at += width, from += self.input.stride)
                for (size_t i = 0; i < width; i += sizeof(all_bytes))
                    *(all_bytes *)(at + i) = *(const all_bytes *)(from + i);
            look_up(self.table, block, divide_up(count * width, sizeof(all_bytes)));
            for (uint8_t *at = packed; at < packed + count * width; at += width, to += self.output.stride) {
                for (size_t i = 0; i < whole; i += sizeof(all_bytes)) *(all_bytes *)(to + i) = *(all_bytes *)(at + i);
                if (whole < width) store_bytes_of(to + whole, *(all_bytes *)(at + whole), width - whole);
            }
        }
    }
}

int run_byte_function(void *context, environment *env) {
    const byte_function *self = context;
    void *pool = pool_for(env, self->pixels * self->channels);
    job work = {self, task_count(pool, self->pixels)};
    parallelize(pool, run_pixels, &work, work.tasks);
    return 0;
}
