/* Matrix products for one thread that read the weights where they lie, with no packing. */

#include "vectors.h"

typedef struct { float *data; long stride; } Rows;
INLINE float *row(Rows x, long index) { return x.data + index * x.stride; }
INLINE Rows from(Rows x, long index, long column) { return (Rows){row(x, index) + column, x.stride}; }

INLINE Four narrow(Vector x) {
#if LANES == 16
    typedef float Eight __attribute__((vector_size(32)));
    union { Vector whole; Eight half[2]; } wide = {x};
    union { Eight whole; Four half[2]; } less = {wide.half[0] + wide.half[1]};
    return less.half[0] + less.half[1];
#elif LANES == 8
    union { Vector whole; Four half[2]; } less = {x};
    return less.half[0] + less.half[1];
#else
    return x;
#endif
}

INLINE Four pair_sums(Four a, Four b) { return (Four){a[0], a[2], b[0], b[2]} + (Four){a[1], a[3], b[1], b[3]}; }

INLINE void dots_block(Rows out, Rows x, Rows w, const int rows, long inner) {
    Vector sums[DEPTH][4];
    UNROLLED EACH(i, rows) UNROLLED EACH(j, 4) sums[i][j] = (Vector){0};
    long k = 0;
    for (; k + LANES <= inner; k += LANES) {
        Vector inputs[DEPTH];
        UNROLLED EACH(i, rows) inputs[i] = held(row(x, i) + k);
        UNROLLED EACH(j, 4) {
            Vector weights = held(row(w, j) + k);
            __builtin_prefetch(w.data + 2048 + 4 * k + j * LANES, 0, 2); /* 8 KB ahead, in address order */
            UNROLLED EACH(i, rows) sums[i][j] += weights * inputs[i];
        }
    }
    UNROLLED EACH(i, rows) *(Four *)row(out, i) = pair_sums(
        pair_sums(narrow(sums[i][0]), narrow(sums[i][1])), pair_sums(narrow(sums[i][2]), narrow(sums[i][3])));
    for (; k < inner; k++) EACH(i, rows) EACH(j, 4) row(out, i)[j] += row(x, i)[k] * row(w, j)[k];
}

/* out [rows, columns] = x [rows, inner] w [columns, inner]^T */
static void dots(Rows out, Rows x, Rows w, long rows, long columns, long inner) {
    for (long start = 0; start < columns; start += 16) { /* few enough weights to stay in the first cache */
        long stop = MIN(start + 16, columns - columns % 4), i = 0;
#define TAKE(count)                                                                                 \
    for (; i + count <= rows; i += count)                                                           \
        for (long j = start; j < stop; j += 4) dots_block(from(out, i, j), from(x, i, 0), from(w, j, 0), count, inner);
        TAKE(DEPTH) TAKE(2) TAKE(1)
#undef TAKE
    }
    for (long j = columns - columns % 4; j < columns; j++) EACH(i, rows) row(out, i)[j] = dot(row(x, i), row(w, j), inner);
}

INLINE void blend_block(Rows out, Rows x, long step, Rows w, const int rows, const int vectors, long inner, int add) {
    Vector sums[8][DEPTH];
    UNROLLED EACH(i, rows) UNROLLED EACH(j, vectors) sums[i][j] = add ? AT(row(out, i) + j * LANES) : (Vector){0};
    EACH(k, inner) {
        Vector right[DEPTH];
        UNROLLED EACH(j, vectors) right[j] = held(row(w, k) + j * LANES);
        UNROLLED EACH(i, rows) UNROLLED EACH(j, vectors) sums[i][j] += row(x, i)[k * step] * right[j];
    }
    UNROLLED EACH(i, rows) UNROLLED EACH(j, vectors) AT(row(out, i) + j * LANES) = sums[i][j];
}

INLINE void blend_panel(Rows out, Rows x, long step, Rows w, long rows, const int vectors, long inner, int add) {
    long i = 0;
#define TAKE(count) for (; i + count <= rows; i += count) blend_block(from(out, i, 0), from(x, i, 0), step, w, count, vectors, inner, add);
    if (2 * vectors <= DEPTH) TAKE(8)
    TAKE(6) TAKE(4) TAKE(3) TAKE(2) TAKE(1)
#undef TAKE
}

/* One square of SQUARE rows and columns. Each round interleaves the first half of the rows with the second. */
#if LANES == 16 && (defined(__clang__) || __GNUC__ >= 12)
#define SQUARE 16
typedef Vector Side;
#define ZIP(a, b, n) __builtin_shufflevector(a, b, n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23)
#else
#define SQUARE 4
typedef Four Side;
#define ZIP(a, b, n) (Four){a[n], b[n], a[n + 1], b[n + 1]}
#endif
INLINE void transpose_square(Rows out, Rows w) {
    Side now[SQUARE], next[SQUARE];
    UNROLLED EACH(i, SQUARE) now[i] = *(Side *)row(w, i);
    UNROLLED for (int size = 1; size < SQUARE; size *= 2) {
        UNROLLED EACH(i, SQUARE / 2)
            next[2 * i] = ZIP(now[i], now[i + SQUARE / 2], 0), next[2 * i + 1] = ZIP(now[i], now[i + SQUARE / 2], SQUARE / 2);
        UNROLLED EACH(i, SQUARE) now[i] = next[i];
    }
    UNROLLED EACH(i, SQUARE) *(Side *)row(out, i) = now[i];
}

/* out [columns, rows] = w [rows, columns]^T, which lets many rows of x use `blend`, the faster product. */
static void transpose(Rows out, Rows w, long rows, long columns) {
    long whole_rows = rows - rows % SQUARE, whole_columns = columns - columns % SQUARE;
    for (long i = 0; i < whole_rows; i += SQUARE)
        for (long j = 0; j < whole_columns; j += SQUARE) transpose_square(from(out, j, i), from(w, i, j));
    EACH(i, rows) for (long j = i < whole_rows ? whole_columns : 0; j < columns; j++) row(out, j)[i] = row(w, i)[j];
}

/* out [rows, columns] = x [rows, inner] w [inner, columns], or += if `add`. The elements of a row of x are `step` apart. */
static void blend(Rows out, Rows x, long step, Rows w, long rows, long columns, long inner, int add) {
    long j = 0;
    for (; j + DEPTH * LANES <= columns; j += DEPTH * LANES) blend_panel(from(out, 0, j), x, step, from(w, 0, j), rows, DEPTH, inner, add);
    for (; j + 2 * LANES <= columns; j += 2 * LANES) blend_panel(from(out, 0, j), x, step, from(w, 0, j), rows, 2, inner, add);
    for (; j + LANES <= columns; j += LANES) blend_panel(from(out, 0, j), x, step, from(w, 0, j), rows, 1, inner, add);
    for (; j < columns; j++) EACH(i, rows) {
        float sum = add ? row(out, i)[j] : 0;
        EACH(k, inner) sum += row(x, i)[k * step] * row(w, k)[j];
        row(out, i)[j] = sum;
    }
}
