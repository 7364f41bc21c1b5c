/* Products with matrices that are stored in fp32 or in bf16. Sums are always in fp32. */

#include "products.h"
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

/* WIDENED reads bf16 and computes in fp32. ROUNDED also rounds the inputs to bf16, which halves the arithmetic where
 * the processor multiplies bf16; on any other it is WIDENED. */
enum { SINGLE, WIDENED, ROUNDED };
/* A product that reads an element fetches what lies `ahead` of it, in bytes. 0 leaves that to the processor. */
typedef struct { const char *data; long stride, kind, ahead; } Stored;

INLINE long element_size(long kind) { return kind == SINGLE ? 4 : 2; }
INLINE Stored below(Stored w, long index, long column) {
    return (Stored){w.data + (index * w.stride + column) * element_size(w.kind), w.stride, w.kind, w.ahead};
}

INLINE float widened(uint16_t half) {
    union { uint32_t bits; float value; } x = {(uint32_t)half << 16};
    return x.value;
}

/* To the nearest bf16, ties to even. */
INLINE uint16_t rounded(float value) {
    union { float value; uint32_t bits; } x = {value};
    return value != value ? 0x7fc0 : (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
}

static void load(float *out, Stored from, long size) {
    if (from.kind == SINGLE) memcpy(out, from.data, size * sizeof(float));
    else EACH(i, size) out[i] = widened(((const uint16_t *)from.data)[i]);
}

static void store(Stored to, const float *x, long size) {
    if (to.kind == SINGLE) memcpy((char *)to.data, x, size * sizeof(float));
    else EACH(i, size) ((uint16_t *)to.data)[i] = rounded(x[i]);
}

/* A vector of bf16 weights holds a pair in each lane: a shift gives the first as an fp32, and a mask the second. */
typedef uint32_t Pairs __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

/* Lay out inputs to match: rounded into pairs, or as a vector of the pairs' first elements and one of their second. */
INLINE void stage(float *restrict out, const float *restrict x, long size, const int kind) {
    for (long k = 0; k < size; k += 2 * LANES) {
#ifdef __AVX512BF16__
        if (kind == ROUNDED) {
            AT(out + k / 2) = (Vector)_mm512_cvtne2ps_pbh(AT(x + k + LANES), AT(x + k));
            continue;
        }
#endif
        EACH(i, LANES) out[k + i] = x[k + 2 * i], out[k + LANES + i] = x[k + 2 * i + 1];
    }
}

/* `rows` of x with four rows of w that lie `apart` from each other, as their outputs do. */
INLINE void stored_block(Rows out, Rows x, Stored w, long apart, const int rows, long inner, const int kind) {
    Vector sums[DEPTH][4];
    UNROLLED EACH(i, rows) UNROLLED EACH(j, 4) sums[i][j] = (Vector){0};
    const long size = element_size(kind), stride = apart * w.stride * size;
    for (long k = 0; k < inner; k += 4 * LANES / size) {
        Vector first[DEPTH], second[DEPTH];
        UNROLLED EACH(i, rows) {
            first[i] = held(row(x, i) + (kind == ROUNDED ? k / 2 : k));
            if (kind == WIDENED) second[i] = held(row(x, i) + k + LANES);
        }
        UNROLLED EACH(j, 4) {
            const char *at = w.data + j * stride + k * size;
            Vector weights = held((const float *)at);
            if (rows > 1 || w.ahead) __builtin_prefetch(at + w.ahead, 0, 2);
            UNROLLED EACH(i, rows) {
                if (kind == SINGLE) sums[i][j] += weights * first[i];
                if (kind == WIDENED) {
                    sums[i][j] += (Vector)((Pairs)weights << 16) * first[i];
                    sums[i][j] += (Vector)((Pairs)weights & 0xffff0000) * second[i];
                }
#ifdef __AVX512BF16__
                if (kind == ROUNDED) sums[i][j] = _mm512_dpbf16_ps(sums[i][j], (__m512bh)weights, (__m512bh)first[i]);
#endif
            }
        }
    }
    UNROLLED EACH(i, rows) {
        Four four = pair_sums(pair_sums(narrow(sums[i][0]), narrow(sums[i][1])), pair_sums(narrow(sums[i][2]), narrow(sums[i][3])));
        UNROLLED EACH(j, 4) row(out, i)[j * apart] = four[j];
    }
}

/* `count` blocks, for up to DEPTH rows of x. */
INLINE void stored_panel(Rows out, Rows x, Stored w, long apart, long count, long rows, long inner, const int kind) {
    float room[kind == SINGLE ? 1 : DEPTH * inner + 1] __attribute__((aligned(64)));
    Rows staged = kind == SINGLE ? x : (Rows){room, inner};
    if (kind != SINGLE) EACH(i, rows) stage(row(staged, i), row(x, i), inner, kind);
#define TAKE(n) if (n <= DEPTH && rows == n) EACH(j, count) stored_block(from(out, 0, j), staged, below(w, j, 0), apart, n, inner, kind);
    TAKE(1) TAKE(2) TAKE(3) TAKE(4)
#undef TAKE
}

/* out [rows, columns] = x [rows, inner] w [columns, inner]^T
 *
 * The four quarters of w are read side by side, each from its start to its end. The processor's prefetcher follows four
 * long streams, where it would lose four neighbouring rows at every step. */
static __attribute__((noinline)) void multiply(Rows out, Rows x, Stored w, long rows, long columns, long inner) {
    long whole = inner - inner % (4 * LANES / element_size(w.kind)), quarter = columns / 4;
    long step = rows > DEPTH ? 16 : quarter; /* few enough weights to stay in the cache for the next rows of x */
    for (long j = 0; j < quarter; j += step) for (long i = 0; i < rows; i += DEPTH) {
#define PANEL_OF(kind) stored_panel(from(out, i, j), from(x, i, 0), below(w, j, 0), quarter, MIN(step, quarter - j), MIN(DEPTH, rows - i), whole, kind)
        if (w.kind == SINGLE) PANEL_OF(SINGLE);
#ifdef __AVX512BF16__
        else if (w.kind == ROUNDED) PANEL_OF(ROUNDED);
#endif
        else PANEL_OF(WIDENED);
#undef PANEL_OF
    }
    for (long j = whole < inner ? 0 : 4 * quarter; j < columns; j++) { /* what the blocks do not divide */
        long done = j < 4 * quarter ? whole : 0;
        float rest[inner - done];
        load(rest, below(w, j, done), inner - done);
        EACH(i, rows) row(out, i)[j] = (j < 4 * quarter ? row(out, i)[j] : 0) + dot(row(x, i) + done, rest, inner - done);
    }
}
