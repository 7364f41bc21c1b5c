/* The small operations between the products, each in one pass over memory. The Python module of each has its equation.
 *
 * Where a sum runs over all rows, every thread adds its own rows into its own row of `totals`, which starts as zeros.
 */

#include "products.h"

#define PARALLEL _Pragma("omp parallel for num_threads(threads) if(rows * size > 1 << 15)")
#define OWN_ROWS(t) EACH(part, threads) for (long t = rows * part / threads; t < rows * (part + 1) / threads; t++)

INLINE float silu_slope(float x, float share) { return share * (1 + x * (1 - share)); }

int norm_forward(const Rows *x, const float *weight, float eps, float *y, long rows, long size, long threads) {
    PARALLEL EACH(t, rows) {
        const float *in = row(*x, t), scale = 1 / sqrtf(dot(in, in, size) / size + eps);
#pragma omp simd
        EACH(i, size) y[t * size + i] = in[i] * scale * weight[i];
    }
    return 0;
}

int norm_backward(const Rows *x, const float *weight, float eps, const Rows *grad, float *x_grad, float *totals, long rows,
                  long size, long threads) {
    PARALLEL OWN_ROWS(t) {
        const float *in = row(*x, t), *up = row(*grad, t), scale = 1 / sqrtf(dot(in, in, size) / size + eps);
        float along = 0;
#pragma omp simd reduction(+ : along)
        EACH(i, size) along += up[i] * weight[i] * in[i];
        along *= scale * scale / size;
#pragma omp simd
        EACH(i, size) {
            x_grad[t * size + i] = (up[i] * weight[i] - in[i] * along) * scale;
            totals[part * size + i] += up[i] * in[i] * scale;
        }
    }
    return 0;
}

int swiglu_forward(const Rows *gate, const Rows *up, float *y, long rows, long size, long threads) {
    PARALLEL EACH(t, rows) {
#pragma omp simd
        EACH(i, size) y[t * size + i] = silu(row(*gate, t)[i]) * row(*up, t)[i];
    }
    return 0;
}

int swiglu_backward(const Rows *gate, const Rows *up, const Rows *grad, float *gate_grad, float *up_grad, long rows, long size,
                    long threads) {
    PARALLEL EACH(t, rows) {
#pragma omp simd
        EACH(i, size) {
            float x = row(*gate, t)[i], share = sigmoid(x), outer = row(*grad, t)[i];
            gate_grad[t * size + i] = outer * row(*up, t)[i] * silu_slope(x, share), up_grad[t * size + i] = outer * x * share;
        }
    }
    return 0;
}

/* The convolution. `sources` [T, K] is the table of `Segments.windows`, and `taps` is [K, C]. */

INLINE const float *source_row(Rows x, const float *tails, long source, long size) {
    return source >= 0 ? row(x, source) : tails + (-1 - source) * size;
}

INLINE void convolve(float *out, Rows x, const float *tails, const float *taps, const long *sources, long width, long size,
                     long first, long count) {
    EACH(j, width) {
        const float *in = source_row(x, tails, sources[j], size) + first, *tap = taps + j * size + first;
#pragma omp simd
        EACH(c, count) out[c] = (j ? out[c] : 0) + in[c] * tap[c];
    }
}

int convolution_forward(const Rows *x, const float *tails, const float *taps, const long *sources, long width, float *y,
                        long rows, long size, long threads) {
    PARALLEL EACH(t, rows) {
        convolve(y + t * size, *x, tails, taps, sources + t * width, width, size, 0, size);
#pragma omp simd
        EACH(c, size) y[t * size + c] = silu(y[t * size + c]);
    }
    return 0;
}

/* Threads divide the channels, since a token adds to the gradients of earlier rows. `taps_grad` starts as zeros. */
int convolution_backward(const Rows *x, const float *tails, const float *taps, const long *sources, long width,
                         const Rows *grad, float *x_grad, float *taps_grad, long rows, long size, long threads) {
    long share = MIN(512, (size + 16 * threads - 1) / (16 * threads) * 16);
    PARALLEL for (long first = 0; first < size; first += share) EACH(t, rows) {
        long count = MIN(share, size - first);
        float inner[512];
        convolve(inner, *x, tails, taps, sources + t * width, width, size, first, count);
#pragma omp simd
        EACH(c, count) inner[c] = row(*grad, t)[first + c] * silu_slope(inner[c], sigmoid(inner[c])), x_grad[t * size + first + c] = 0;
        EACH(j, width) {
            long source = sources[t * width + j], at = j * size + first;
            const float *in = source_row(*x, tails, source, size) + first;
#pragma omp simd
            EACH(c, count) taps_grad[at + c] += inner[c] * in[c];
            if (source < 0) continue;
#pragma omp simd
            EACH(c, count) x_grad[source * size + first + c] += inner[c] * taps[at + c];
        }
    }
    return 0;
}

/* The router. */

int top_experts(const Rows *logits, long *choices, long top, long rows, long size, long threads) {
    PARALLEL EACH(t, rows) {
        float best[top];
        choose_largest(choices + t * top, best, row(*logits, t), size, top);
    }
    return 0;
}

int importance_forward(const Rows *logits, const float *counts, float *totals, long rows, long size, long threads) {
    PARALLEL OWN_ROWS(t) {
        float shares[size];
        copy(shares, row(*logits, t), size), softmax(shares, size);
#pragma omp simd
        EACH(e, size) totals[part * size + e] += counts[t] * shares[e];
    }
    return 0;
}

int importance_backward(const Rows *logits, const float *counts, const float *grad, float *logits_grad, long rows, long size,
                        long threads) {
    PARALLEL EACH(t, rows) {
        float *shares = logits_grad + t * size;
        copy(shares, row(*logits, t), size), softmax(shares, size);
        float mean = dot(shares, grad, size);
#pragma omp simd
        EACH(e, size) shares[e] *= counts[t] * (grad[e] - mean);
    }
    return 0;
}

/* The output head. Logits become probabilities less the one-hot label, the gradient of the negative log-prob. */
int cross_entropy(float *logits, const long *labels, float temperature, float *chosen, float *entropy, long rows, long size,
                  long threads) {
    PARALLEL EACH(t, rows) {
        float *x = logits + t * size, label = x[labels[t]], top = -INFINITY, sum = 0, moment = 0, scale = 1 / temperature;
#pragma omp simd reduction(max : top)
        EACH(i, size) top = x[i] > top ? x[i] : top;
#pragma omp simd reduction(+ : sum, moment)
        EACH(i, size) {
            float below = (x[i] - top) * scale, share = below < -50 ? 0 : exponential(below); /* no subnormals */
            sum += x[i] = share, moment += share * below;
        }
#pragma omp simd
        EACH(i, size) x[i] *= 1 / sum;
        chosen[t] = (label - top) * scale - logf(sum), entropy[t] = logf(sum) - moment / sum;
        x[labels[t]] -= 1;
    }
    return 0;
}
