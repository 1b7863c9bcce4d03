// Stockham's fast Fourier transform, of one row in each lane.
#include "kernels.h"

enum { MAX_RADIX = 31 };

typedef struct { floats real, imaginary; } complex;

typedef struct {
    const fourier *fourier;
    char *scratch;
} job;

// These are the twiddle factors for a transform of `length`. Each is `root_stride` floats after the one before.
typedef struct {
    size_t length, root_stride;
    const float *roots;
} twiddles;

INLINE complex plus(complex a, complex b) { return (complex){a.real + b.real, a.imaginary + b.imaginary}; }
INLINE complex minus(complex a, complex b) { return (complex){a.real - b.real, a.imaginary - b.imaginary}; }
INLINE complex times_minus_i(complex a) { return (complex){a.imaginary, -a.real}; }

INLINE complex times(complex a, const float *root) {
    return (complex){a.real * root[0] - a.imaginary * root[1], a.real * root[1] + a.imaginary * root[0]};
}

// Terms that lie opposite each other have the same cosines, and opposite sines. `roots` are `root_stride` floats apart.
INLINE void odd_butterfly(const complex *in, complex *out, size_t radix, const float *roots, size_t root_stride) {
    out[0] = in[0];
    for (size_t j = 1; j < radix; j++) out[0] = plus(out[0], in[j]);
    for (size_t k = 1; 2 * k < radix; k++) {
        complex even = in[0];
        complex odd = {0};
        for (size_t j = 1; 2 * j < radix; j++) {
            const float *root = roots + j * k % radix * root_stride;
            const complex sum = plus(in[j], in[radix - j]);
            const complex difference = minus(in[j], in[radix - j]);
            even = plus(even, (complex){sum.real * root[0], sum.imaginary * root[0]});
            odd = plus(odd, (complex){-difference.imaginary * root[1], difference.real * root[1]});
        }
        out[k] = plus(even, odd);
        out[radix - k] = minus(even, odd);
    }
}

INLINE void butterfly(const complex *in, complex *out, size_t radix, twiddles factors) {
    if (radix == 2) {
        out[0] = plus(in[0], in[1]);
        out[1] = minus(in[0], in[1]);
    } else if (radix == 4) {
        const complex evens = plus(in[0], in[2]);
        const complex odds = plus(in[1], in[3]);
        const complex first = minus(in[0], in[2]);
        const complex second = times_minus_i(minus(in[1], in[3]));
        out[0] = plus(evens, odds);
        out[1] = plus(first, second);
        out[2] = minus(evens, odds);
        out[3] = minus(first, second);
    } else {
        odd_butterfly(in, out, radix, factors.roots, factors.root_stride * factors.length / radix);
    }
}

// Splits each of `stride` interleaved transforms into `radix` shorter ones.
INLINE void run_pass(twiddles factors, const complex *from, complex *to, size_t stride, size_t radix) {
    const size_t part = factors.length / radix;
    for (size_t first = 0; first < part; first += stride)
        for (size_t i = 0; i < stride; i++) {
            complex in[MAX_RADIX], out[MAX_RADIX];
            in[0] = from[first + i];
            for (size_t j = 1; j < radix; j++) in[j] = from[first + i + j * part];
            butterfly(in, out, radix, factors);
            to[first * radix + i] = out[0];
            for (size_t k = 1; k < radix; k++)
                to[first * radix + k * stride + i] = times(out[k], factors.roots + factors.root_stride * first * k);
        }
}

// Returns the one of the two arrays that holds the result.
static complex *transform(twiddles factors, complex *from, complex *to) {
    for (size_t stride = 1, radix; stride < factors.length; stride *= radix) {
        const size_t rest = factors.length / stride;
        for (radix = rest % 4 ? 2 : 4; rest % radix;) radix++;
        if (radix == 4) run_pass(factors, from, to, stride, 4);
        else if (radix == 2) run_pass(factors, from, to, stride, 2);
        else if (radix == 3) run_pass(factors, from, to, stride, 3);
        else if (radix == 5) run_pass(factors, from, to, stride, 5);
        else run_pass(factors, from, to, stride, radix);
        complex *done = to;
        to = from;
        from = done;
    }
    return from;
}

// A real row is transformed as half as many complex numbers. This takes its even and its odd samples apart again.
INLINE complex of_real_row(const fourier *self, const complex *halves, size_t frequency) {
    const size_t half = self->length / 2;
    const size_t at = frequency < half ? frequency : frequency - half;
    const complex own = halves[at];
    const complex other = halves[at ? half - at : 0];
    const complex mirrored = {other.real, -other.imaginary};
    const complex evens = plus(own, mirrored);
    const complex odds = times_minus_i(minus(own, mirrored));
    const complex twice = plus(evens, times(odds, self->roots + 2 * frequency));
    return (complex){0.5f * twice.real, 0.5f * twice.imaginary};
}

static size_t thread_bytes(const fourier *self) { return 2 * self->length * sizeof(complex); }

// The inverse is the conjugate of the transform of the conjugate. Lanes past the last row repeat that one.
static void run_rows(void *context, size_t thread, size_t task) {
    const job *work = context;
    const fourier self = *work->fourier;
    complex *data = (complex *)(work->scratch + thread * thread_bytes(&self));
    const twiddles factors = {self.is_real ? self.length / 2 : self.length, self.is_real ? 4 : 2, self.roots};
    const span rows = {task * LANES, min_size(LANES, self.rows - task * LANES)};
    const float sign = self.is_inverse ? -1 : 1;
    const float factor = self.is_inverse ? 1.f / self.length : 1;
    const float *inputs[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        inputs[lane] = self.input + (rows.first + min_size(lane, rows.count - 1)) * 2 * factors.length;
    for (size_t i = 0; i < factors.length; i++) {
        float parts[2][LANES];
        UNROLLED (int lane = 0; lane < LANES; lane++) {
            parts[0][lane] = inputs[lane][2 * i];
            parts[1][lane] = inputs[lane][2 * i + 1];
        }
        data[i] = (complex){load(parts[0]), (self.is_real ? 1 : sign) * load(parts[1])};
    }
    const complex *result = transform(factors, data, data + factors.length);
    for (size_t i = 0; i < self.output_length; i++) {
        const complex value = self.is_real ? of_real_row(&self, result, i) : result[i];
        const floats real = factor * value.real;
        const floats imaginary = sign * factor * value.imaginary;
        float *to = self.output + 2 * (rows.first * self.output_length + i);
        for (size_t lane = 0; lane < rows.count; lane++, to += 2 * self.output_length) {
            to[0] = real[lane];
            to[1] = imaginary[lane];
        }
    }
}

int resize_fourier(void *context, environment *env) {
    need_scratch(env, env->threads * thread_bytes(context));
    return 0;
}

int run_fourier(void *context, environment *env) {
    const fourier *self = context;
    job work = {self, env->scratch};
    parallelize(pool_for(env, 8 * self->rows * self->length), run_rows, &work, divide_up(self->rows, LANES));
    return 0;
}
