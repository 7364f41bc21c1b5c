/* A matrix product for all threads: out [M, N] = x [M, K] w [K, N], or += if `add`. It returns 1 if memory ran out.
 *
 * Blocks of both operands are copied into the cache. With `rounded`, that copy rounds them to bf16 and puts two
 * elements in each 32-bit word, for an instruction that does two products at once. Sums are always in fp32.
 * Every element is summed in the same order, whatever the threads and the other rows.
 */

#include "products.h"

#define PANEL (DEPTH * LANES)
#define WORDS 256 /* of the inner dimension at a time */
#define WIDE 256  /* columns at a time */
#define TALL 96   /* rows at a time */

#if defined(__AVX512BF16__)
#include <immintrin.h>
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

/* An operand, as `outer` vectors along the inner dimension. One of the two strides is 1. */
typedef struct { float *data; long outer, inner; } Operand;
typedef uint32_t Word __attribute__((may_alias));

/* torch's own fp32 product is MKL's, which is slower than this one on AMD's processors only. */
int outruns_torch(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd") && LANES >= 8;
#else
    return 0;
#endif
}

INLINE Word nearest_bf16(Word x) { return (x + 0x7fff + (x >> 16 & 1)) & 0xffff0000; }

/* Copy `count` elements of `first`. If `rounded`, the first `paired` of them share their words with those of `second`. */
INLINE void pack_run(float *out, const float *first, const float *second, long count, long paired, int rounded) {
    Word *words = (Word *)out;
    const Word *low = (const Word *)first, *high = (const Word *)second;
    if (!rounded) memcpy(out, first, count * sizeof(float));
    else {
#pragma omp simd
        EACH(i, paired) words[i] = nearest_bf16(low[i]) >> 16 | nearest_bf16(high[i]);
        for (long i = paired; i < count; i++) words[i] = nearest_bf16(low[i]) >> 16;
    }
}

/* Pack a block as it lies in memory: [count, words] if the inner dimension is contiguous, and else [words, count]. */
INLINE void pack(Rows out, Operand m, long first, long count, long start, long inner, long words, int rounded) {
    const float *at = m.data + first * m.outer + start * m.inner, *later = at + words * m.inner;
    if (m.inner == 1) EACH(i, count) pack_run(row(out, i), at + i * m.outer, later + i * m.outer, words, inner - words, rounded);
    else EACH(k, words) pack_run(row(out, k), at + k * m.inner, later + k * m.inner, count, words + k < inner ? count : 0, rounded);
}

/* out [6, PANEL], of which only `rows` and `columns` exist. */
INLINE void tile(Rows out, Rows x, long step, const float *w, long rows, long columns, long words, int add, const int rounded) {
    Vector sums[6][DEPTH];
    UNROLLED EACH(i, 6) UNROLLED EACH(j, DEPTH) sums[i][j] = (Vector){0}, __builtin_prefetch(row(out, i) + j * LANES, 1);
    EACH(k, words) {
        Vector right[DEPTH];
        UNROLLED EACH(j, DEPTH) right[j] = held(w + k * PANEL + j * LANES);
        UNROLLED EACH(i, 6) {
#if HAS_BF16
            if (rounded) {
                __m512bh left = (__m512bh)_mm512_set1_ps(row(x, i)[k * step]);
                UNROLLED EACH(j, DEPTH) sums[i][j] = _mm512_dpbf16_ps(sums[i][j], left, (__m512bh)right[j]);
                continue;
            }
#endif
            UNROLLED EACH(j, DEPTH) sums[i][j] += row(x, i)[k * step] * right[j];
        }
    }
    if (rows == 6 && columns == PANEL) {
        if (add) UNROLLED EACH(i, 6) UNROLLED EACH(j, DEPTH) sums[i][j] += AT(row(out, i) + j * LANES);
        UNROLLED EACH(i, 6) UNROLLED EACH(j, DEPTH) AT(row(out, i) + j * LANES) = sums[i][j];
        return;
    }
    float whole[6][PANEL];
    UNROLLED EACH(i, 6) UNROLLED EACH(j, DEPTH) AT(whole[i] + j * LANES) = sums[i][j];
    EACH(i, rows) EACH(j, columns) row(out, i)[j] = add ? row(out, i)[j] + whole[i][j] : whole[i][j];
}

INLINE void multiply(Rows out, Operand x, Operand w, long M, long N, long K, int add, const int rounded, float *room) {
    float *panels = room, *block = room + WORDS * WIDE;
    Rows along = {block, WORDS + 16}, across = {block, TALL};
    for (long left = 0; left < N; left += WIDE) for (long start = 0; start < K; start += WORDS << rounded) {
        long columns = MIN(WIDE, N - left), inner = MIN(WORDS << rounded, K - start), words = (inner + rounded) >> rounded;
        for (long j = 0; j < columns; j += PANEL) {
            Rows panel = {panels + j * words, PANEL};
            long count = MIN(PANEL, columns - j);
            if (count < PANEL) memset(panel.data, 0, words * PANEL * sizeof(float));
            pack(w.inner == 1 ? along : panel, w, left + j, count, start, inner, words, rounded);
            if (w.inner == 1) transpose(panel, along, count, words);
        }
        for (long top = 0; top < M; top += TALL) {
            long rows = MIN(TALL, M - top);
            if (rows % 6) memset(block, 0, TALL * along.stride * sizeof(float));
            pack(x.inner == 1 ? along : across, x, top, rows, start, inner, words, rounded);
            for (long j = 0; j < columns; j += PANEL) for (long i = 0; i < rows; i += 6) {
#define TILE(x, step) tile(from(out, top + i, left + j), x, step, panels + j * words, MIN(6, rows - i), MIN(PANEL, columns - j), words, add || start, rounded)
                if (x.inner == 1) TILE(from(along, i, 0), 1);
                else TILE(((Rows){block + i, 1}), TALL);
#undef TILE
            }
        }
    }
}

/* Each thread takes a share of the longer side of `out`. */
int product(const Rows *out, const Operand *x, const Operand *w, long M, long N, long K, long add, long rounded, long threads) {
    long unit = M >= N ? 6 : PANEL, share = (MAX(M, N) + threads * unit - 1) / (threads * unit) * unit;
    int failed = 0;
#pragma omp parallel for num_threads(threads) reduction(| : failed)
    for (long first = 0; first < MAX(M, N); first += share) {
        long top = M >= N ? first : 0, left = first - top, count = MIN(share, MAX(M, N) - first);
        Operand own_x = {x->data + top * x->outer, x->outer, x->inner}, own_w = {w->data + left * w->outer, w->outer, w->inner};
        float *room = floats(WORDS * WIDE + TALL * (WORDS + 16));
        if (!room) failed = 1;
        else if (HAS_BF16 && rounded) multiply(from(*out, top, left), own_x, own_w, M >= N ? count : M, M >= N ? N : count, K, add, 1, room);
        else multiply(from(*out, top, left), own_x, own_w, M >= N ? count : M, M >= N ? N : count, K, add, 0, room);
        free(room);
    }
    return failed;
}
