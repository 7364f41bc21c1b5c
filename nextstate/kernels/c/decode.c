/* The model's blocks for a few tokens at a time, where torch would spend longer on its calls than on arithmetic.
 *
 * Each block adds its update to x [rows length, D], and must equal its module in model/layers.py or model/moe.py.
 * It returns 1 if memory ran out. model/fused.py declares the same structures, field for field.
 */

#include "products.h"

typedef struct {
    long hidden, heads, kv_heads, head_dim, rotary, key_heads, value_heads, key_dim, value_dim, taps;
    long experts, top, width, shared_width, vocabulary, threads;
    float eps, theta;
} Shape;
typedef struct { float *norm, *qkv, *z, *b, *a, *taps, *A_log, *dt_bias, *out_norm, *out; } DeltaWeights;
typedef struct { float *norm, *q, *k, *v, *q_norm, *k_norm, *out; } AttentionWeights;
typedef struct { float *norm, *gate, *up, *down, *router, *shared_gate, *experts_gate_up, *experts_down; } MlpWeights;
typedef struct { float *norm, *out; } HeadWeights;

INLINE void rms_norm(float *out, const float *x, const float *weight, float offset, long size, float eps) {
    float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
    EACH(i, size) out[i] = x[i] * scale * (weight[i] + offset);
}

/* These three are called by all threads of a block. `linear` does not wait for the others. */

static void normalize(const Shape *s, float *out, const float *x, const float *weight, long tokens) {
#pragma omp for
    EACH(t, tokens) rms_norm(out + t * s->hidden, x + t * s->hidden, weight, 1, s->hidden, s->eps);
}

static void linear(Rows out, float *x, float *w, long tokens, long columns, long inner) {
#pragma omp for nowait
    for (long j = 0; j < columns; j += 32)
        dots(from(out, 0, j), (Rows){x, inner}, (Rows){w + j * inner, inner}, tokens, MIN(32, columns - j), inner);
}

static void add_linear(const Shape *s, float *x, float *room, float *mixed, float *w, long tokens, long inner) {
    linear((Rows){room, s->hidden}, mixed, w, tokens, s->hidden, inner);
#pragma omp barrier
#pragma omp for
    EACH(i, tokens * s->hidden) x[i] += room[i];
}

/* Gated DeltaNet. A token's row of `projected` holds q, k and v before the convolution, then z, b and a. */

INLINE long channels(const Shape *s) { return 2 * s->key_heads * s->key_dim + s->value_heads * s->value_dim; }
INLINE long projected_width(const Shape *s) { return channels(s) + s->value_heads * (s->value_dim + 2); }

INLINE void convolve(const Shape *s, const DeltaWeights *w, float *out, Rows inputs, Rows tail, long t, long first, long size) {
    EACH(c, size) out[c] = 0;
    EACH(j, s->taps) {
        long at = t + j - (s->taps - 1);
        const float *source = (at < 0 ? row(tail, t + j) : row(inputs, at)) + first, *taps = w->taps + first * s->taps + j;
        EACH(c, size) out[c] += source[c] * taps[c * s->taps];
    }
    EACH(c, size) out[c] = silu(out[c]);
}

/* Advance each row's tail and states by its count of tokens, and write their gated outputs unless `mixed` is NULL. */
static void recur(const Shape *s, const DeltaWeights *w, float *mixed, float *projected, float *tails, float *states,
                  const long *counts, long rows, long length) {
    long C = channels(s), H = s->value_heads, dk = s->key_dim, dv = s->value_dim, kept = s->taps - 1;
    Rows all = {projected, projected_width(s)};
#pragma omp for collapse(2)
    EACH(b, rows) EACH(h, H) {
        Rows inputs = from(all, b * length, 0), tail = {tails + b * kept * C, C}, state = {states + (b * H + h) * dk * dv, dv};
        long key = h / (H / s->key_heads) * dk;
        float qk[2 * dk], *q = qk, *k = qk + dk, v[dv], read[2 * dv];
        EACH(t, counts ? counts[b] : length) {
            convolve(s, w, q, inputs, tail, t, key, dk);
            convolve(s, w, k, inputs, tail, t, s->key_heads * dk + key, dk);
            convolve(s, w, v, inputs, tail, t, 2 * s->key_heads * dk + h * dv, dv);
            float q_scale = 1 / sqrtf((dot(q, q, dk) + 1e-6f) * dk), k_scale = 1 / sqrtf(dot(k, k, dk) + 1e-6f);
            EACH(i, dk) q[i] *= q_scale, k[i] *= k_scale;
            float *z = row(inputs, t) + C, beta = sigmoid(z[H * dv + h]), a = z[H * dv + H + h] + w->dt_bias[h];
            float decay = exponential(-expf(w->A_log[h]) * (a > 20 ? a : log1pf(expf(a)))), overlap = dot(q, k, dk);
            blend((Rows){read, dv}, (Rows){qk, dk}, 1, state, 2, dv, dk, 0);
            EACH(j, dv) v[j] = beta * (v[j] - decay * read[dv + j]), read[j] = decay * read[j] + overlap * v[j];
            EACH(i, dk) {
                float *values = row(state, i), written = k[i];
#pragma omp simd
                EACH(j, dv) values[j] = decay * values[j] + written * v[j];
            }
            if (!mixed) continue;
            float *out = mixed + ((b * length + t) * H + h) * dv;
            rms_norm(out, read, w->out_norm, 0, dv, s->eps);
            EACH(j, dv) out[j] *= silu(z[h * dv + j]);
        }
    }
#pragma omp for nowait
    EACH(b, rows) EACH(j, kept) {
        long at = j + (counts ? counts[b] : length);
        float *tail = tails + b * kept * C;
        memcpy(tail + j * C, at < kept ? tail + at * C : row(all, b * length + at - kept), C * sizeof(float));
    }
}

int delta_block(const Shape *s, const DeltaWeights *w, float *x, float *projected, float *tails, float *states, long rows,
                long length) {
    long T = rows * length, D = s->hidden, C = channels(s), H = s->value_heads, width = H * s->value_dim;
    float *normed = floats(T * (D + width));
    if (!normed) return 1;
    Rows out = {projected, projected_width(s)};
#pragma omp parallel num_threads(s->threads)
    {
        normalize(s, normed, x, w->norm, T);
        linear(out, normed, w->qkv, T, C, D);
        linear(from(out, 0, C), normed, w->z, T, width, D);
        linear(from(out, 0, C + width), normed, w->b, T, H, D);
        linear(from(out, 0, C + width + H), normed, w->a, T, H, D);
#pragma omp barrier
        recur(s, w, normed + T * D, projected, tails, states, NULL, rows, length);
        add_linear(s, x, normed, normed + T * D, w->out, T, width);
    }
    free(normed);
    return 0;
}

/* Read again only the first tokens of what `delta_block` projected, from the tails and states that it started with. */
int delta_replay(const Shape *s, const DeltaWeights *w, const long *counts, float *projected, float *tails, float *states,
                 long rows, long length) {
#pragma omp parallel num_threads(s->threads)
    recur(s, w, NULL, projected, tails, states, counts, rows, length);
    return 0;
}

/* Attention. A row reads its prompt in `shared` [2, prompts, Hk, longest, d], then itself in `own` [2, B, Hk, room, d]. */

typedef struct { long prompt, start, added; } Place;

INLINE void norm_and_rotate(const Shape *s, float *out, const float *x, const float *weight, const float *turns) {
    long half = s->rotary / 2;
    rms_norm(out, x, weight, 1, s->head_dim, s->eps);
    EACH(i, half) {
        float first = out[i], second = out[half + i];
        out[i] = first * turns[i] - second * turns[half + i], out[half + i] = second * turns[i] + first * turns[half + i];
    }
}

int attention_block(const Shape *s, const AttentionWeights *w, float *x, const Place *places, float *shared, long prompts,
                    long longest, float *own, long room, long rows, long length) {
    long T = rows * length, D = s->hidden, d = s->head_dim, Hk = s->kv_heads, G = s->heads / Hk, width = s->heads * d;
    float *normed = floats(T * (D + 4 * width + 2 * Hk * d));
    if (!normed) return 1;
    float *queries = normed + T * D, *mixed = queries + T * width;
    Rows projected = {mixed + T * width, 2 * width + 2 * Hk * d}; /* each head's query and gate, then keys, then values */
    int failed = 0;
#pragma omp parallel num_threads(s->threads) reduction(| : failed)
    {
        normalize(s, normed, x, w->norm, T);
        linear(projected, normed, w->q, T, 2 * width, D);
        linear(from(projected, 0, 2 * width), normed, w->k, T, Hk * d, D);
        linear(from(projected, 0, 2 * width + Hk * d), normed, w->v, T, Hk * d, D);
#pragma omp barrier
#pragma omp for
        EACH(t, T) {
            long b = t / length, at = places[b].added + t % length, half = s->rotary / 2;
            float turns[s->rotary], *token = row(projected, t);
            EACH(i, half) {
                float angle = (places[b].start + at) * (1 / powf(s->theta, (float)(2 * i) / s->rotary));
                turns[i] = cosf(angle), turns[half + i] = sinf(angle);
            }
            EACH(h, s->heads) norm_and_rotate(s, queries + t * width + h * d, token + 2 * h * d, w->q_norm, turns);
            EACH(i, width) queries[t * width + i] *= 1 / sqrtf(d);
            EACH(h, Hk) {
                float *key = own + ((b * Hk + h) * room + at) * d;
                norm_and_rotate(s, key, token + 2 * width + h * d, w->k_norm, turns);
                memcpy(key + rows * Hk * room * d, token + 2 * width + (Hk + h) * d, d * sizeof(float));
            }
        }
        Rows scores = {floats(G * (longest + room)), longest + room};
        failed = !scores.data;
#pragma omp for collapse(2)
        EACH(h, Hk) EACH(t, T) {
            if (failed) continue;
            long b = t / length, start = places[b].start, added = places[b].added + t % length + 1;
            Rows q = {queries + t * width + h * G * d, d}, out = {mixed + t * width + h * G * d, d};
            Rows prompt = {shared + (places[b].prompt * Hk + h) * longest * d, d}, mine = {own + (b * Hk + h) * room * d, d};
            dots(scores, q, prompt, G, start, d);
            dots(from(scores, 0, start), q, mine, G, added, d);
            EACH(g, G) softmax(row(scores, g), start + added);
            blend(out, scores, 1, from(prompt, prompts * Hk * longest, 0), G, d, start, 0);
            blend(out, from(scores, 0, start), 1, from(mine, rows * Hk * room, 0), G, d, added, 1);
            EACH(g, G) EACH(i, d) row(out, g)[i] *= sigmoid(row(projected, t)[(2 * (h * G + g) + 1) * d + i]);
        }
        free(scores.data);
        add_linear(s, x, normed, mixed, w->out, T, width);
    }
    free(normed);
    return failed;
}

/* The experts, or with none the dense MLP. */

int mlp_block(const Shape *s, const MlpWeights *w, float *x, long T) {
    long D = s->hidden, E = s->experts, k = E ? s->top : 0, W = s->width, S = s->shared_width;
    float *normed = floats(T * (2 * D + E + 2 * S + k * (1 + D + 2 * W)));
    long *choices = malloc((2 * T * k + 2 * E + 1) * sizeof(long));
    if (!normed || !choices) return free(normed), free(choices), 1;
    Rows routed = {normed + T * D, D}, inner = {row(routed, T * k), 2 * W}; /* a row for each choice, sorted by expert */
    float *shared = row(inner, T * k), *logits = shared + T * D, *gate = logits + T * E, *up = gate + T * S, *weights = up + T * S;
    long *places = choices + T * k, *used = places + T * k, *starts = used + E, count = 0;
#pragma omp parallel num_threads(s->threads)
    {
        normalize(s, normed, x, w->norm, T);
        linear((Rows){logits, E}, normed, w->router, T, E, D);
        linear((Rows){gate, S}, normed, w->gate, T, S, D);
        linear((Rows){up, S}, normed, w->up, T, S, D);
#pragma omp barrier
#pragma omp for
        EACH(t, T) {
            float opened = E ? sigmoid(dot(normed + t * D, w->shared_gate, D)) : 1;
            EACH(i, S) gate[t * S + i] = silu(gate[t * S + i]) * up[t * S + i] * opened;
            if (E) choose_largest(choices + t * k, weights + t * k, logits + t * E, E, k), softmax(weights + t * k, k);
        }
        linear((Rows){shared, D}, gate, w->down, T, D, S);
#pragma omp single
        {
            memset(starts, 0, (E + 1) * sizeof(long));
            EACH(i, T * k) starts[choices[i]]++;
            EACH(e, E) {
                if (starts[e] > (e ? starts[e - 1] : 0)) used[count++] = e;
                starts[e + 1] += starts[e];
            }
            EACH(i, T * k) memcpy(row(routed, places[i] = --starts[choices[i]]), normed + i / k * D, D * sizeof(float));
        }
#pragma omp for schedule(dynamic)
        EACH(i, count) {
            long e = used[i], size = starts[e + 1] - starts[e];
            Rows tokens = from(routed, starts[e], 0), both = from(inner, starts[e], 0);
            dots(both, tokens, (Rows){w->experts_gate_up + e * 2 * W * D, D}, size, 2 * W, D);
            EACH(t, size) EACH(j, W) row(both, t)[j] = silu(row(both, t)[j]) * row(both, t)[W + j];
            dots(tokens, both, (Rows){w->experts_down + e * D * W, W}, size, D, W);
        }
#pragma omp for
        EACH(t, T) {
            EACH(j, k) EACH(i, D) shared[t * D + i] += weights[t * k + j] * row(routed, places[t * k + j])[i];
            EACH(i, D) x[t * D + i] += shared[t * D + i];
        }
    }
    return free(normed), free(choices), 0;
}

/* The last norm, in place, and the logits [T, V]. */
int head(const Shape *s, const HeadWeights *w, float *x, float *logits, long T) {
#pragma omp parallel num_threads(s->threads)
    {
        normalize(s, x, x, w->norm, T);
        linear((Rows){logits, s->vocabulary}, x, w->out, T, s->vocabulary, s->hidden);
    }
    return 0;
}
