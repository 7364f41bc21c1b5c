/* Routed experts, forward and backward. A thread takes one expert at a time, so that its weights and its tokens stay
 * in the cache from the gather to the last product, and nothing is padded.
 *
 * `order` lists the choices (token k + slot) by expert, and expert e has those from starts[e] to starts[e + 1].
 * A thread takes a fixed run of experts, and adds to its own copy [T, D] of the result, which starts as zeros.
 * The functions return 1 if memory ran out.
 */

#include "products.h"

#define BLOCK 96 /* tokens at a time */
#define WORTH_TURNING 16 /* tokens that repay transposing an expert */
#define PAD 16   /* rows a power of two apart would compete for the same few cache lines */

typedef struct { long tokens, experts, top, hidden, width, threads; } Shape;

INLINE void gather(Rows out, const float *x, const long *order, long count, const Shape *s) {
    EACH(i, count) copy(row(out, i), x + order[i] / s->top * s->hidden, s->hidden);
}

INLINE void scatter_add(float *out, Rows x, const long *order, long count, const Shape *s) {
    EACH(i, count) {
        float *into = out + order[i] / s->top * s->hidden;
#pragma omp simd
        EACH(j, s->hidden) into[j] += row(x, i)[j];
    }
}

/* Divide the experts into runs of equal work. Reading an expert's weights costs about as much as 16 tokens. */
INLINE long first_expert(const Shape *s, const long *starts, long part) {
    long e = 0, total = starts[s->experts] + 16 * s->experts;
    while ((starts[e] + 16 * e) * s->threads < total * part) e++;
    return e;
}
#define OWN_EXPERTS(e) for (long e = first_expert(s, starts, part), end = first_expert(s, starts, part + 1); e < end; e++)

/* `both` [choices, 2W] is kept for the backward pass. */
int experts_forward(const Shape *s, const long *order, const long *starts, const float *x, const float *weights,
                    float *gate_up, float *down, float *both, float *output) {
    long D = s->hidden, W = s->width;
    int failed = 0;
#pragma omp parallel for num_threads(s->threads) reduction(| : failed)
    EACH(part, s->threads) {
        Rows tokens = {floats(BLOCK * (D + PAD + W) + (D + W) * PAD + 3 * D * W), D + PAD}, inner = {row(tokens, BLOCK), W};
        Rows gate_up_turned = {row(inner, BLOCK), 2 * W + PAD}, down_turned = {row(gate_up_turned, D), D + PAD};
        failed |= !tokens.data;
        OWN_EXPERTS(e) for (long at = starts[e]; at < starts[e + 1] && !failed; at += BLOCK) {
            long count = MIN(BLOCK, starts[e + 1] - at), turn = starts[e + 1] - starts[e] >= WORTH_TURNING;
            Rows first = {gate_up + e * 2 * W * D, D}, second = {down + e * D * W, W};
            Rows halves = {both + at * 2 * W, 2 * W};
            gather(tokens, x, order + at, count, s);
            if (turn && at == starts[e]) transpose(gate_up_turned, first, 2 * W, D), transpose(down_turned, second, D, W);
            turn ? blend(halves, tokens, 1, gate_up_turned, count, 2 * W, D, 0) : dots(halves, tokens, first, count, 2 * W, D);
            EACH(i, count) {
                float *gate = row(halves, i), weight = weights[order[at + i]];
#pragma omp simd
                EACH(j, W) row(inner, i)[j] = silu(gate[j]) * gate[W + j] * weight;
            }
            turn ? blend(tokens, inner, 1, down_turned, count, D, W, 0) : dots(tokens, inner, second, count, D, W);
            scatter_add(output + part * s->tokens * D, tokens, order + at, count, s);
        }
        free(tokens.data);
    }
    return failed;
}

/* `gate_up_grad` and `down_grad` may be NULL. */
int experts_backward(const Shape *s, const long *order, const long *starts, const float *x, const float *weights,
                     float *gate_up, float *down, const float *both, const float *grad, float *x_grad,
                     float *weights_grad, float *gate_up_grad, float *down_grad) {
    long D = s->hidden, W = s->width;
    int failed = 0;
#pragma omp parallel for num_threads(s->threads) reduction(| : failed)
    EACH(part, s->threads) {
        Rows tokens = {floats(BLOCK * (D + 3 * W + 2 * PAD)), D + PAD};
        Rows inner = {row(tokens, BLOCK), W}, halves_grad = {row(inner, BLOCK), 2 * W + PAD};
        failed |= !tokens.data;
        OWN_EXPERTS(e)
        for (long at = starts[e]; (at == starts[e] || at < starts[e + 1]) && !failed; at += BLOCK) { /* idle: zeros */
            long count = MIN(BLOCK, starts[e + 1] - at), later = at > starts[e];
            gather(tokens, grad, order + at, count, s);
            blend(inner, tokens, 1, (Rows){down + e * D * W, W}, count, W, D, 0);
            EACH(i, count) {
                const float *gate = both + (at + i) * 2 * W, *up = gate + W, weight = weights[order[at + i]];
                float *values = row(inner, i), *out = row(halves_grad, i), sum = 0;
#pragma omp simd reduction(+ : sum)
                EACH(j, W) { /* `values` arrives as the activation's gradient, and leaves as the activation */
                    float share = sigmoid(gate[j]), opened = gate[j] * share, scaled = values[j] * weight;
                    sum += values[j] * opened * up[j];
                    out[j] = scaled * up[j] * (share + opened * (1 - share));
                    out[W + j] = scaled * opened;
                    values[j] = opened * up[j] * weight;
                }
                weights_grad[order[at + i]] = sum;
            }
            if (down_grad)
                blend((Rows){down_grad + e * D * W, W}, (Rows){tokens.data, 1}, tokens.stride, inner, D, W, count, later);
            blend(tokens, halves_grad, 1, (Rows){gate_up + e * 2 * W * D, D}, count, D, 2 * W, 0);
            scatter_add(x_grad + part * s->tokens * D, tokens, order + at, count, s);
            if (!gate_up_grad) continue;
            gather(tokens, x, order + at, count, s);
            Rows transposed = {halves_grad.data, 1}, into = {gate_up_grad + e * 2 * W * D, D};
            blend(into, transposed, halves_grad.stride, tokens, 2 * W, D, count, later);
        }
        free(tokens.data);
    }
    return failed;
}
