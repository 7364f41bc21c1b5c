/* Muon's step for matrices that fit in a core's cache, each from its gradient to its new value in one visit.
 * engine/optimizer.py has the method and the reference. It returns 1 if memory ran out.
 */

#include "products.h"

typedef struct { float *value, *grad, *momentum; long rows, columns; } Matrix;

/* `steps` Newton-Schulz steps on x [m, n], into `out`. A step multiplies x by a polynomial P of G = x x^T, and so G
 * becomes P G P. The later steps therefore need only [m, m] products, though each multiplies G's rounding error by 12. */
static void newton_schulz(Rows out, Rows x, long m, long n, long steps, const float *terms, float *room) {
    Rows gram = {room, m}, polynomial = from(gram, m, 0), total = from(gram, 2 * m, 0), spare = from(gram, 3 * m, 0);
    transpose((Rows){out.data, m}, x, m, n);
    blend(gram, x, 1, (Rows){out.data, m}, m, m, n, 0);
    EACH(step, steps) {
        if (step) blend(spare, polynomial, 1, gram, m, m, m, 0), blend(gram, spare, 1, polynomial, m, m, m, 0);
        blend(polynomial, gram, 1, gram, m, m, m, 0);
#pragma omp simd
        EACH(i, m * m) polynomial.data[i] = terms[1] * gram.data[i] + terms[2] * polynomial.data[i];
        EACH(i, m) row(polynomial, i)[i] += terms[0];
        if (step) blend(spare, polynomial, 1, total, m, m, m, 0);
        copy(total.data, step ? spare.data : polynomial.data, m * m);
    }
    blend(out, total, 1, x, m, n, m, 0);
}

/* `largest` is the most elements of a matrix. */
int muon(const Matrix *matrices, long count, long largest, const float *terms, float beta, float rate, float decay, long threads) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        float *room = floats(6 * largest);
        unsigned mode = flush_subnormals();
        failed = !room;
#pragma omp for schedule(dynamic)
        EACH(number, count) {
            if (failed) continue;
            Matrix at = matrices[number];
            long m = MIN(at.rows, at.columns), n = MAX(at.rows, at.columns), size = m * n;
            float *x = room, *next = room + size, *swap, squares = 0;
#pragma omp simd reduction(+ : squares)
            EACH(i, size) {
                at.momentum[i] += (1 - beta) * (at.grad[i] - at.momentum[i]);
                x[i] = at.grad[i] + beta * (at.momentum[i] - at.grad[i]), squares += x[i] * x[i];
            }
            float scale = 1 / MAX(sqrtf(squares), 1e-12f), stride = rate * 0.2f * sqrtf(n);
#pragma omp simd
            EACH(i, size) x[i] *= scale;
#define THEN(work) (work, swap = x, x = next, next = swap)
            if (at.rows > m) THEN(transpose((Rows){next, n}, (Rows){x, m}, n, m));
            for (long left = 5, steps; left; left -= steps) { /* in runs of two and three, where that is less work */
                steps = n < 2 * m ? 1 : left == 5 ? 2 : 3;
                THEN(newton_schulz((Rows){next, n}, (Rows){x, n}, m, n, steps, terms, room + 2 * size));
            }
            if (at.rows > m) THEN(transpose((Rows){next, m}, (Rows){x, n}, m, n));
#undef THEN
#pragma omp simd
            EACH(i, size) at.value[i] = at.value[i] * (1 - rate * decay) - stride * x[i];
        }
        restore_subnormals(mode);
        free(room);
    }
    return failed;
}
