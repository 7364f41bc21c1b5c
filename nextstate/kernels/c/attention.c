/* Flash attention on groups of different lengths, forward and backward. The functions return 1 if memory ran out.
 *
 * Scores are held transposed, [keys, queries], so that a vector's lanes are queries. The softmax then needs no sum
 * across lanes, and keys and values are read where they lie.
 */

#include "products.h"

#define QUERIES 64 /* at a time, as in attention_cpu.py */
#define KEYS 48

typedef struct { long count, heads, key_heads, width, causal, threads; } Shape;
/* Some queries of a group, and its keys. `offset` is the first query's place in the group. */
typedef struct { long first_query, queries, first_key, keys, offset; } Span;

INLINE long whole_vectors(long count) { return (count + LANES - 1) / LANES * LANES; }

/* out [width, QUERIES] = scale x [count, width]^T, with zeros up to a whole vector. */
INLINE void load_turned(float *out, Rows x, long count, long width, float scale) {
    if (count < QUERIES) memset(out, 0, width * QUERIES * sizeof(float));
    transpose((Rows){out, QUERIES}, x, count, width);
#pragma omp simd
    EACH(i, width * QUERIES) out[i] *= scale;
}

/* `ahead` is how far the first of these keys lies after the first query, or far below zero if all are visible. */
INLINE void score(float *scores, Rows k, float *queries, long keys, long lanes, long width, long ahead) {
    blend((Rows){scores, QUERIES}, k, 1, (Rows){queries, QUERIES}, keys, lanes, width, 0);
    for (long j = MAX(0, 1 - ahead); j < keys; j++) EACH(i, MIN(lanes, ahead + j)) scores[j * QUERIES + i] = -INFINITY;
}

/* A span has at most QUERIES queries. */
int attention_forward(const Shape *s, const Span *spans, const Rows *q, const Rows *k, const Rows *v, float *output, float *lse) {
    long H = s->heads, d = s->width;
    int failed = 0;
#pragma omp parallel num_threads(s->threads) reduction(| : failed)
    {
        float *queries = floats((2 * d + KEYS) * QUERIES), *sums = queries + d * QUERIES, *scores = sums + d * QUERIES;
        unsigned mode = flush_subnormals();
        failed = !queries;
#pragma omp for collapse(2) schedule(dynamic)
        EACH(h, H) EACH(number, s->count) {
            if (failed) continue;
            Span span = spans[number];
            long lanes = whole_vectors(span.queries), column = h / (H / s->key_heads) * d;
            long visible = s->causal ? span.offset + span.queries : span.keys;
            float top[QUERIES], total[QUERIES] = {0};
            EACH(i, QUERIES) top[i] = -INFINITY;
            load_turned(queries, from(*q, span.first_query, h * d), span.queries, d, 1 / sqrtf(d));
            memset(sums, 0, d * QUERIES * sizeof(float));
            for (long start = 0; start < visible; start += KEYS) {
                long keys = MIN(KEYS, visible - start);
                score(scores, from(*k, span.first_key + start, column), queries, keys, lanes, d, s->causal ? start - span.offset : -KEYS);
                for (long first = 0; first < lanes; first += LANES) {
                    Vector highest = AT(top + first), sum = {0};
                    EACH(j, keys) highest = larger(highest, AT(scores + j * QUERIES + first));
                    EACH(j, keys) sum += AT(scores + j * QUERIES + first) = decayed(AT(scores + j * QUERIES + first) - highest);
                    Vector kept = decayed(AT(top + first) - highest);
                    AT(top + first) = highest, AT(total + first) = AT(total + first) * kept + sum;
                    EACH(c, d) AT(sums + c * QUERIES + first) *= kept;
                }
                Rows values = {row(*v, span.first_key + start) + column, 1};
                blend((Rows){sums, QUERIES}, values, v->stride, (Rows){scores, QUERIES}, d, lanes, keys, 1);
            }
            EACH(i, span.queries) lse[(span.first_query + i) * H + h] = top[i] + logf(total[i]), total[i] = 1 / total[i];
            EACH(c, d) EACH(i, lanes) sums[c * QUERIES + i] *= total[i];
            transpose((Rows){output + (span.first_query * H + h) * d, H * d}, (Rows){sums, QUERIES}, d, span.queries);
        }
        restore_subnormals(mode);
        free(queries);
    }
    return failed;
}

/* A span is a whole group. The gradients start as zeros, and those of k and v are [heads, keys, width]. */
int attention_backward(const Shape *s, const Span *spans, const Rows *grad, const Rows *q, const Rows *k, const Rows *v,
                       const Rows *output, const float *lse, float *q_grad, float *k_grad, float *v_grad, long all_keys) {
    long H = s->heads, d = s->width;
    float scale = 1 / sqrtf(d);
    int failed = 0;
#pragma omp parallel num_threads(s->threads) reduction(| : failed)
    {
        long each = d * QUERIES;
        float *queries = floats(5 * each + 2 * KEYS * QUERIES), *grads = queries + each, *sums = grads + each;
        Rows query_rows = {sums + each, d}, grad_rows = {sums + 2 * each, d};
        Rows shares = {sums + 3 * each, QUERIES}, scores_grad = from(shares, KEYS, 0);
        unsigned mode = flush_subnormals();
        failed = !queries;
#pragma omp for collapse(2) schedule(dynamic)
        EACH(number, s->count) EACH(h, H) for (long offset = 0; offset < spans[number].queries && !failed; offset += QUERIES) {
            Span span = spans[number];
            long count = MIN(QUERIES, span.queries - offset), lanes = whole_vectors(count), query = span.first_query + offset;
            long visible = s->causal ? offset + count : span.keys, column = h / (H / s->key_heads) * d;
            float top[QUERIES] = {0}, mean[QUERIES] = {0};
            int wanted = 0;
            EACH(i, count) {
                copy(row(query_rows, i), row(*q, query + i) + h * d, d), copy(row(grad_rows, i), row(*grad, query + i) + h * d, d);
                top[i] = lse[(query + i) * H + h], mean[i] = dot(row(grad_rows, i), row(*output, query + i) + h * d, d);
            }
            EACH(i, count * d) wanted |= grad_rows.data[i] != 0;
            if (!wanted) continue; /* in the last layer, a prompt's tokens have no gradient */
            load_turned(queries, query_rows, count, d, scale), load_turned(grads, grad_rows, count, d, 1);
            for (long start = 0; start < visible; start += KEYS) {
                long keys = MIN(KEYS, visible - start), key = span.first_key + start, into = (h * all_keys + key) * d;
                score(shares.data, from(*k, key, column), queries, keys, lanes, d, s->causal ? start - offset : -KEYS);
                blend(scores_grad, from(*v, key, column), 1, (Rows){grads, QUERIES}, keys, lanes, d, 0);
                EACH(j, keys) for (long first = 0; first < lanes; first += LANES) {
                    Vector share = AT(row(shares, j) + first) = decayed(AT(row(shares, j) + first) - AT(top + first));
                    AT(row(scores_grad, j) + first) = (AT(row(scores_grad, j) + first) - AT(mean + first)) * share * scale;
                }
                blend((Rows){v_grad + into, d}, shares, 1, grad_rows, keys, d, count, 1);
                blend((Rows){k_grad + into, d}, scores_grad, 1, query_rows, keys, d, count, 1);
                blend((Rows){sums, QUERIES}, (Rows){row(*k, key) + column, 1}, k->stride, scores_grad, d, lanes, keys, start > 0);
            }
            transpose((Rows){q_grad + (query * H + h) * d, H * d}, (Rows){sums, QUERIES}, d, count);
        }
        restore_subnormals(mode);
        free(queries);
    }
    return failed;
}
