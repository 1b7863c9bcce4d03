// What Python knows of `resample.c`. CFFI parses this file, so it has no preprocessor lines.

// The head of the struct of this name in Arrow's C data interface, through which Pillow lends its pixels.
struct ArrowArray {
    int64_t length;
    int64_t null_count;
    int64_t offset;
    int64_t n_buffers;
    int64_t n_children;
    const void **buffers;
    struct ArrowArray **children;
};

// A filter along one axis. Output i is the weighted sum of the `taps` inputs from `starts[i]` on.
struct filter {
    int outputs;
    int taps;
    // These never fall, and no window reaches past the picture.
    const int32_t *starts;
    // Each output has `taps` of them, whose sum is 1 in a fixed point of 16 bits.
    const uint16_t *weights;
};

// Rows of bytes with no gaps between them. A pixel has one byte if it is grey, and else four.
struct source {
    const uint8_t *pixels;
    int width;
    int pixel_bytes;
};

// Three axes of an array. The strides are in bytes, and may be negative.
struct target {
    char *values;
    ptrdiff_t row_stride;
    ptrdiff_t column_stride;
    ptrdiff_t channel_stride;
    int channels;
    int value_bytes;
    // Each channel has 256 values here, one for each level of a pixel.
    const char *tables;
};

size_t scratch_bytes(const struct source *source, const struct filter *across);

// Resizes the source, rounds it to whole levels, and stores what the tables have for those.
void resample(const struct source *source, const struct filter *across, const struct filter *down,
              const struct target *target, void *scratch);
