/* Vectors of the machine's own width, and the element-wise functions that must vectorise with them. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
/* How many vectors of sums a product holds for each of four rows: what 32 registers, or 16, have room for. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define DEPTH 4
#else
#define DEPTH 2
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
#define AT(pointer) (*(Vector *)(pointer))

/* Left alone, gcc loads a vector again for every product that uses it, and the loads then set the pace. */
INLINE Vector held(const float *pointer) {
    Vector x = AT(pointer);
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* Starts on a cache line. NULL if there is no memory. */
INLINE float *floats(long count) { return aligned_alloc(64, (count / 16 + 1) * 64); }

/* libm's expf is a call for each element. This is exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, good to 2e-7. */
INLINE float exponential(float x) {
    x = x < -80 ? -80 : x > 80 ? 80 : x;
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f; /* the sum's last bits now hold n */
    float r = x - n * 0.693145752f - n * 1.42860677e-6f;
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    union { float value; uint32_t bits; } power = {shifted};
    power.bits = (power.bits + 127) << 23;
    return series * power.value;
}

typedef int32_t Mask __attribute__((vector_size(4 * LANES)));

INLINE Vector larger(Vector a, Vector b) {
    Vector out;
#pragma omp simd
    EACH(i, LANES) out[i] = MAX(a[i], b[i]);
    return out;
}

/* The same function for x <= 0, on a vector. It is 0 below -80. */
INLINE Vector decayed(Vector x) {
    Vector shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f, r = x - n * 0.693147181f;
    Vector series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return (Vector)((Mask)(series * (Vector)(((Mask)shifted + 127) << 23)) & ~(x < -80));
}

/* Subnormal numbers take a hundred cycles on many x86 processors. This thread treats them as zero between these calls. */
#ifdef __SSE__
INLINE unsigned flush_subnormals(void) {
    unsigned mode = __builtin_ia32_stmxcsr();
    return __builtin_ia32_ldmxcsr(mode | 0x8040), mode;
}
INLINE void restore_subnormals(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
INLINE unsigned flush_subnormals(void) { return 0; }
INLINE void restore_subnormals(unsigned mode) {}
#endif

/* For short rows, where a call of memcpy costs more than the copy. */
INLINE void copy(float *out, const float *x, long size) {
    long i = 0;
    for (; i + LANES <= size; i += LANES) AT(out + i) = held(x + i);
    if (i < size) memcpy(out + i, x + i, (size - i) * sizeof(float));
}

/* The indices and values of the `top` largest of x, in falling order. */
INLINE void choose_largest(long *choices, float *values, const float *x, long size, long top) {
    float floor = -INFINITY; /* the top-th largest of the lanes' maxima, below which nothing is chosen */
    if (size % LANES == 0) {
        Vector maxima = AT(x);
        Mask rank = {0};
        for (long i = LANES; i < size; i += LANES) maxima = larger(maxima, AT(x + i));
        EACH(i, LANES) rank -= maxima[i] >= maxima;
        EACH(i, LANES) floor = rank[i] >= top && maxima[i] > floor ? maxima[i] : floor;
    }
    long candidates[size + 1], count = 0, found = 0;
    EACH(i, size) candidates[count] = i, count += !(x[i] < floor);
    EACH(i, count) {
        float value = x[candidates[i]];
        if (found == top && !(value > values[top - 1])) continue;
        long at = found < top ? found++ : top - 1;
        for (; at && value > values[at - 1]; at--) values[at] = values[at - 1], choices[at] = choices[at - 1];
        values[at] = value, choices[at] = candidates[i];
    }
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

INLINE float dot(const float *a, const float *b, long size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    EACH(i, size) sum += a[i] * b[i];
    return sum;
}

INLINE void softmax(float *x, long size) {
    float top = -INFINITY, sum = 0;
#pragma omp simd reduction(max : top)
    EACH(i, size) top = x[i] > top ? x[i] : top;
#pragma omp simd reduction(+ : sum)
    EACH(i, size) sum += x[i] = exponential(x[i] - top);
    EACH(i, size) x[i] *= 1 / sum;
}
