/* The whole model for a few tokens at a time, where torch would spend longer on its calls than on arithmetic.
 *
 * All threads run each block together. A block adds its update to x [rows length, D], and must equal its module in
 * model/layers.py or model/moe.py. Activations are in fp32. model/fused.py declares the same structures, field for field.
 */

#include "stored.h"

/* Matrices are stored as the model's `weights` say. Vectors are in fp32, and a norm's is its whole scale. */
typedef struct { const char *weight; const float *bias; } Linear;
typedef struct {
    const float *norm, *q_norm, *k_norm, *taps, *rates, *dt_bias, *out_norm, *mlp_norm; /* taps [K, C]; rates = exp(A_log) */
    Linear in[4], out; /* q, k and v; or qkv, z, b and a */
    Linear gate, up, down, router, shared_gate, experts_gate_up, experts_down;
} Layer;
typedef struct {
    long layers, hidden, vocabulary, heads, kv_heads, head_dim, rotary, key_heads, value_heads, key_dim, value_dim, taps;
    long experts, top, width, shared_width, gated, renormalised, weights, cache, threads;
    float eps;
    const Layer *layer;
    const float *frequencies, *norm;
    Linear embedding, head;
} Model;

/* Some of a prompt's keys and values, [tokens, Hk, d] each, which end at token `stop` of the prompt. */
typedef struct { char *keys, *values; long stop; } Run;

/* What a layer remembers. Attention has `own` [2, seats, Hk, room, d], the keys and values that the rows added, and each
 * prompt's runs. Gated DeltaNet has the convolution's tails, the states, and what it last projected. */
typedef struct { char *own; long seats, room; const Run **prompts; float *tails, *states, *projected; } Memory;
typedef struct { long prompt, start, added; } Place;

typedef struct { const Model *m; float *x, *normed, *room; long rows, length, tokens; } Pass;

/* One of several equal shares of a product's outputs. Shares are few and long, since memory is read fastest that way. */
typedef struct { long first, count; } Share;
INLINE Share share_of(long columns, long index, long shares) {
    long size = (columns + 16 * shares - 1) / (16 * shares) * 16, first = MIN(columns, index * size);
    return (Share){first, MIN(size, columns - first)};
}

INLINE void rms_norm(float *out, const float *x, const float *weight, long size, float eps) {
    float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
    EACH(i, size) out[i] = x[i] * scale * weight[i];
}

static void normalize(Pass p, const float *weight) {
    long D = p.m->hidden;
#pragma omp for
    EACH(t, p.tokens) rms_norm(p.normed + t * D, p.x + t * D, weight, D, p.m->eps);
}

/* A share of a linear layer's outputs. */
static void project(const Model *m, Rows out, Rows x, Linear w, long tokens, Share own, long inner) {
    out = from(out, 0, own.first);
    long ahead = tokens > 1 ? 2048 : 0; /* with more arithmetic between them, the loads alone do not run far enough ahead */
    multiply(out, x, below((Stored){w.weight, inner, m->weights, ahead}, own.first, 0), tokens, own.count, inner);
    if (w.bias) EACH(t, tokens) EACH(j, own.count) row(out, t)[j] += w.bias[own.first + j];
}

/* Of the normed tokens. It does not wait for the other threads. */
static void linear(Pass p, Rows out, Linear w, long columns) {
    long D = p.m->hidden;
#pragma omp for nowait
    EACH(i, p.m->threads) project(p.m, out, (Rows){p.normed, D}, w, p.tokens, share_of(columns, i, p.m->threads), D);
}

/* x += w mixed */
static void add_linear(Pass p, float *mixed, Linear w, long inner) {
    long D = p.m->hidden;
#pragma omp for
    EACH(i, p.m->threads) {
        Share own = share_of(D, i, p.m->threads);
        project(p.m, (Rows){p.normed, D}, (Rows){mixed, inner}, w, p.tokens, own, inner);
        EACH(t, p.tokens) EACH(j, own.count) p.x[t * D + own.first + j] += p.normed[t * D + own.first + j];
    }
}

/* Gated DeltaNet. A token's row of `projected` holds q, k and v before the convolution, then z, b and a. */

INLINE long channels(const Model *m) { return 2 * m->key_heads * m->key_dim + m->value_heads * m->value_dim; }
INLINE long projected_width(const Model *m) { return channels(m) + m->value_heads * (m->value_dim + 2); }

INLINE void convolve(const Model *m, const Layer *w, float *restrict out, Rows inputs, Rows tail, long t, long first, long size) {
    EACH(c, size) out[c] = 0;
    EACH(j, m->taps) {
        long at = t + j - (m->taps - 1);
        const float *source = (at < 0 ? row(tail, t + j) : row(inputs, at)) + first, *taps = w->taps + j * channels(m) + first;
        EACH(c, size) out[c] += source[c] * taps[c];
    }
    EACH(c, size) out[c] = silu(out[c]);
}

/* Advance each row's tail and states by its count of tokens, and write their gated outputs unless `mixed` is NULL. */
static void recur(const Model *m, const Layer *w, const Memory *memory, float *mixed, const long *counts, long rows, long length) {
    long C = channels(m), H = m->value_heads, dk = m->key_dim, dv = m->value_dim, kept = m->taps - 1;
    Rows all = {memory->projected, projected_width(m)};
#pragma omp for collapse(2)
    EACH(b, rows) EACH(h, H) {
        Rows inputs = from(all, b * length, 0), tail = {memory->tails + b * kept * C, C};
        Rows state = {memory->states + (b * H + h) * dk * dv, dv};
        long key = h / (H / m->key_heads) * dk;
        float qk[2 * dk], *q = qk, *k = qk + dk, v[dv], read[2 * dv];
        EACH(t, counts ? counts[b] : length) {
            convolve(m, w, q, inputs, tail, t, key, dk);
            convolve(m, w, k, inputs, tail, t, m->key_heads * dk + key, dk);
            convolve(m, w, v, inputs, tail, t, 2 * m->key_heads * dk + h * dv, dv);
            float q_scale = 1 / sqrtf((dot(q, q, dk) + 1e-6f) * dk), k_scale = 1 / sqrtf(dot(k, k, dk) + 1e-6f);
            EACH(i, dk) q[i] *= q_scale, k[i] *= k_scale;
            float *z = row(inputs, t) + C, beta = sigmoid(z[H * dv + h]), a = z[H * dv + H + h] + w->dt_bias[h];
            float decay = exponential(-w->rates[h] * (a > 20 ? a : log1pf(expf(a)))), overlap = dot(q, k, dk);
            blend((Rows){read, dv}, (Rows){qk, dk}, 1, state, 2, dv, dk, 0);
            EACH(j, dv) v[j] = beta * (v[j] - decay * read[dv + j]), read[j] = decay * read[j] + overlap * v[j];
            EACH(i, dk) {
                float *values = row(state, i), written = k[i];
#pragma omp simd
                EACH(j, dv) values[j] = decay * values[j] + written * v[j];
            }
            if (!mixed) continue;
            float *out = mixed + ((b * length + t) * H + h) * dv;
            rms_norm(out, read, w->out_norm, dv, m->eps);
            EACH(j, dv) out[j] *= silu(z[h * dv + j]);
        }
    }
#pragma omp for nowait
    EACH(b, rows) EACH(j, kept) {
        long at = j + (counts ? counts[b] : length);
        float *tail = memory->tails + b * kept * C;
        memcpy(tail + j * C, at < kept ? tail + at * C : row(all, b * length + at - kept), C * sizeof(float));
    }
}

static void delta_block(Pass p, const Layer *w, const Memory *memory) {
    long C = channels(p.m), H = p.m->value_heads, width = H * p.m->value_dim;
    Rows out = {memory->projected, projected_width(p.m)};
    linear(p, out, w->in[0], C);
    linear(p, from(out, 0, C), w->in[1], width);
    linear(p, from(out, 0, C + width), w->in[2], H);
    linear(p, from(out, 0, C + width + H), w->in[3], H);
#pragma omp barrier
    recur(p.m, w, memory, p.room, NULL, p.rows, p.length);
    add_linear(p, p.room, w->out, width);
}

/* Attention. A tile is some neighbouring tokens with one prompt, which they read together. If tiles are few, the prompt
 * is cut into parts for several threads, and the parts' softmaxes are merged afterwards. */

#define TILE 16
#define KEYS 64 /* scored at a time */

typedef struct { const Place *places; const float *turns; long *starts, tiles, parts; } Tiling;

/* A query's row of `sums` holds its weighted values [d], then its top score, and the sum of the weights. */
static void attend(Rows sums, Rows q, long queries, Stored keys, Stored values, long count, long d) {
    float room[queries * KEYS] __attribute__((aligned(64))), wide[KEYS * d] __attribute__((aligned(64)));
    Rows scores = {room, KEYS};
    /* The next block's values are fetched while these keys are read, and its keys while these values are. */
    keys.ahead = (intptr_t)below(values, KEYS, 0).data - (intptr_t)keys.data;
    multiply(scores, q, keys, queries, count, d);
    EACH(i, queries) {
        float *score = row(scores, i), *sum = row(sums, i), top = sum[d], total = 0;
#pragma omp simd reduction(max : top)
        EACH(j, count) top = score[j] > top ? score[j] : top;
#pragma omp simd reduction(+ : total)
        EACH(j, count) total += score[j] = exponential(score[j] - top);
        if (top != sum[d]) {
            float shrink = exponential(sum[d] - top);
            EACH(j, d) sum[j] *= shrink;
            sum[d] = top, sum[d + 1] *= shrink;
        }
        sum[d + 1] += total;
    }
    for (long first = 0, step = queries > 8 ? KEYS : 8; first < count; first += step) {
        Rows read = values.kind == SINGLE ? (Rows){(float *)below(values, first, 0).data, values.stride} : (Rows){wide, d};
        EACH(j, MIN(step, count - first)) {
            for (long i = 0; i < d * element_size(keys.kind); i += 64) __builtin_prefetch(below(keys, KEYS + first + j, 0).data + i, 0, 2);
            if (values.kind != SINGLE) load(row(read, j), below(values, first + j, 0), d);
        }
        blend(sums, from(scores, 0, first), 1, read, queries, d, MIN(step, count - first), 1);
    }
}

INLINE void norm_and_rotate(const Model *m, float *out, const float *x, const float *weight, const float *turns) {
    long half = m->rotary / 2;
    if (weight) rms_norm(out, x, weight, m->head_dim, m->eps);
    else memcpy(out, x, m->head_dim * sizeof(float));
    EACH(i, half) {
        float first = out[i], second = out[half + i];
        out[i] = first * turns[i] - second * turns[half + i], out[half + i] = second * turns[i] + first * turns[half + i];
    }
}

INLINE long attention_room(const Model *m, long parts) {
    return m->heads * (4 * m->head_dim + parts * (m->head_dim + LANES)) + 2 * m->kv_heads * m->head_dim;
}

static void attention_block(Pass p, const Layer *w, const Memory *memory, const Tiling *tiling) {
    const Model *m = p.m;
    long T = p.tokens, d = m->head_dim, Hk = m->kv_heads, G = m->heads / Hk, width = m->heads * d, asked = width << m->gated;
    Rows projected = {p.room, asked + 2 * Hk * d}; /* each head's query and any gate, then keys, then values */
    Rows queries = {row(projected, T), d};         /* [Hk, T, G] rows */
    float *mixed = row(queries, m->heads * T);
    Rows sums = {mixed + T * width, d + LANES}; /* [parts, Hk, T, G] rows */
    Stored own = {memory->own, d, m->cache};
    long to_values = memory->seats * Hk * memory->room;
    linear(p, projected, w->in[0], asked);
    linear(p, from(projected, 0, asked), w->in[1], Hk * d);
    linear(p, from(projected, 0, asked + Hk * d), w->in[2], Hk * d);
#pragma omp barrier
#pragma omp for collapse(2)
    EACH(t, T) EACH(h, Hk) {
        long b = t / p.length, at = (b * Hk + h) * memory->room + tiling->places[b].added + t % p.length;
        const float *turns = tiling->turns + t * m->rotary, *token = row(projected, t);
        float key[d], *q = row(queries, (h * T + t) * G);
        EACH(g, G) norm_and_rotate(m, q + g * d, token + ((h * G + g) * d << m->gated), w->q_norm, turns);
        EACH(i, G * d) q[i] *= 1 / sqrtf(d);
        norm_and_rotate(m, key, token + asked + h * d, w->k_norm, turns);
        store(below(own, at, 0), key, d);
        store(below(own, at + to_values, 0), token + asked + (Hk + h) * d, d);
    }
#pragma omp for collapse(2) schedule(dynamic)
    EACH(tile, tiling->tiles) EACH(part, tiling->parts) {
        long first = tiling->starts[tile], stop = tiling->starts[tile + 1], count = (stop - first) * G;
        Place place = tiling->places[first / p.length];
        const Run *run = memory->prompts[place.prompt];
        Rows mine = from(sums, part * m->heads * T, 0);
        EACH(h, Hk) EACH(i, count) {
            float *sum = row(mine, (h * T + first) * G + i);
            memset(sum, 0, (d + 2) * sizeof(float)), sum[d] = -INFINITY;
        }
        for (long j = place.start * part / tiling->parts, end = place.start * (part + 1) / tiling->parts, begins = 0, n; j < end; j += n) {
            while (run->stop <= j) begins = run++->stop;
            Stored keys = {run->keys, Hk * d, m->cache}, values = {run->values, Hk * d, m->cache};
            n = MIN(KEYS, MIN(end, run->stop) - j);
            EACH(h, Hk) {
                long at = (h * T + first) * G;
                attend(from(mine, at, 0), from(queries, at, 0), count, below(keys, j - begins, h * d), below(values, j - begins, h * d), n, d);
            }
        }
        for (long i = part; i < (stop - first) * Hk; i += tiling->parts) { /* the parts take turns at the rows' own keys */
            long t = first + i / Hk, h = i % Hk, b = t / p.length, at = (h * T + t) * G, start = (b * Hk + h) * memory->room;
            for (long j = 0, end = tiling->places[b].added + t % p.length + 1; j < end; j += KEYS)
                attend(from(mine, at, 0), from(queries, at, 0), G, below(own, start + j, 0), below(own, start + j + to_values, 0), MIN(KEYS, end - j), d);
        }
    }
#pragma omp for collapse(2)
    EACH(t, T) EACH(head, m->heads) {
        Rows parts = {row(sums, (head / G * T + t) * G + head % G), sums.stride * m->heads * T};
        float *out = mixed + t * width + head * d, top = -INFINITY, total = 0;
        EACH(part, tiling->parts) top = fmaxf(top, row(parts, part)[d]);
        EACH(i, d) out[i] = 0;
        EACH(part, tiling->parts) {
            float *sum = row(parts, part), share = exponential(sum[d] - top);
            EACH(i, d) out[i] += share * sum[i];
            total += share * sum[d + 1];
        }
        EACH(i, d) out[i] *= 1 / total;
        if (m->gated) EACH(i, d) out[i] *= sigmoid(row(projected, t)[(2 * head + 1) * d + i]);
    }
    add_linear(p, mixed, w->out, width);
}

/* The experts, or with none the dense MLP. */

/* A share of silu(gate x) * up x. */
static void swiglu(const Model *m, Rows out, Rows spare, Rows x, Linear gate, Linear up, long tokens, Share own) {
    project(m, out, x, gate, tokens, own, m->hidden);
    project(m, spare, x, up, tokens, own, m->hidden);
    out = from(out, 0, own.first), spare = from(spare, 0, own.first);
    EACH(t, tokens) EACH(j, own.count) row(out, t)[j] = silu(row(out, t)[j]) * row(spare, t)[j];
}

/* One of the matrices of D by W weights that lie one after another in `all`. */
INLINE Linear expert_matrix(const Model *m, Linear all, long index) {
    return (Linear){all.weight + index * m->hidden * m->width * element_size(m->weights), NULL};
}

INLINE long chosen(const Model *m) { return m->experts ? m->top : 0; }
INLINE long mlp_room(const Model *m) { return 2 * m->shared_width + chosen(m) * (m->hidden + 2 * m->width + 1) + m->experts + 1; }

/* `numbers` has room for 2 (T k + E + 1). */
static void mlp_block(Pass p, const Layer *w, long *numbers) {
    const Model *m = p.m;
    long T = p.tokens, D = m->hidden, E = m->experts, k = chosen(m), W = m->width, S = m->shared_width;
    Rows normed = {p.normed, D}, shared = {p.room, S}, spare = {row(shared, T), S};
    Rows routed = {row(spare, T), D}, inner = {row(routed, T * k), 2 * W}; /* a row for each choice, sorted by expert */
    Rows logits = {row(inner, T * k), E + 1};                              /* the last is the shared expert's gate */
    float *weights = row(logits, T);
    long *choices = numbers, *places = choices + T * k, *used = places + T * k, *starts = used + E, *count = starts + E + 1;
    linear(p, logits, w->router, E);
    linear(p, from(logits, 0, E), w->shared_gate, E && S);
#pragma omp for
    EACH(i, m->threads) swiglu(m, shared, spare, normed, w->gate, w->up, T, share_of(S, i, m->threads));
    if (!E) return add_linear(p, shared.data, w->down, S);
#pragma omp for
    EACH(t, T) {
        float opened = S ? sigmoid(row(logits, t)[E]) : 0;
        EACH(i, S) row(shared, t)[i] *= opened;
        if (!m->renormalised) softmax(row(logits, t), E);
        choose_largest(choices + t * k, weights + t * k, row(logits, t), E, k);
        if (m->renormalised) softmax(weights + t * k, k);
    }
#pragma omp single
    {
        memset(starts, 0, (E + 2) * sizeof(long));
        EACH(i, T * k) starts[choices[i]]++;
        EACH(e, E) {
            if (starts[e] > (e ? starts[e - 1] : 0)) used[(*count)++] = e;
            starts[e + 1] += starts[e];
        }
        EACH(i, T * k) memcpy(row(routed, places[i] = --starts[choices[i]]), row(normed, i / k), D * sizeof(float));
    }
    long shares = (m->threads - 1) / *count + 1; /* of each expert */
#pragma omp for collapse(2)
    EACH(i, *count) EACH(j, shares) {
        long e = used[i], at = starts[e];
        Linear gate = expert_matrix(m, w->experts_gate_up, 2 * e), up = expert_matrix(m, w->experts_gate_up, 2 * e + 1);
        swiglu(m, from(inner, at, 0), from(inner, at, W), from(routed, at, 0), gate, up, starts[e + 1] - at, share_of(W, j, shares));
    }
#pragma omp for collapse(2)
    EACH(i, *count) EACH(j, shares) {
        long e = used[i], at = starts[e];
        project(m, from(routed, at, 0), from(inner, at, 0), expert_matrix(m, w->experts_down, e), starts[e + 1] - at, share_of(D, j, shares), W);
    }
    if (S) add_linear(p, shared.data, w->down, S);
#pragma omp for
    EACH(t, T) EACH(j, k) EACH(i, D) p.x[t * D + i] += weights[t * k + j] * row(routed, places[t * k + j])[i];
}

static void plan_tiles(Tiling *tiling, const Model *m, long tokens, long length) {
    long longest = 0;
    EACH(t, tokens) {
        const Place *place = tiling->places + t / length;
        long first = t ? tiling->starts[tiling->tiles - 1] : 0;
        if (!t || t - first == TILE || place->prompt != tiling->places[first / length].prompt) tiling->starts[tiling->tiles++] = t;
        longest = MAX(longest, place->start + place->added);
    }
    tiling->starts[tiling->tiles] = tokens;
    tiling->parts = MIN((m->threads - 1) / tiling->tiles + 1, 1 + longest / KEYS + (tokens > 1));
}

/* tokens [rows, length] -> logits [rows length, V]. Returns 1 if memory ran out. */
int forward(const Model *m, const Memory *memories, const Place *places, const long *tokens, float *logits, long rows, long length) {
    long T = rows * length, D = m->hidden, half = m->rotary / 2;
    long *numbers = malloc((2 * (T * chosen(m) + m->experts + 1) + T + 1) * sizeof(long));
    if (!numbers) return 1;
    Tiling tiling = {places, .starts = numbers};
    plan_tiles(&tiling, m, T, length);
    long needs[] = {attention_room(m, tiling.parts), mlp_room(m), m->value_heads * m->value_dim}, room = 0;
    EACH(i, 3) room = MAX(room, needs[i]);
    float *x = floats(T * (2 * D + room + m->rotary)), *turns = x + T * (2 * D + room);
    if (!x) return free(numbers), 1;
    Pass p = {m, x, x + T * D, x + 2 * T * D, rows, length, T};
    tiling.turns = turns;
#pragma omp parallel num_threads(m->threads)
    {
#pragma omp for
        EACH(t, T) {
            load(x + t * D, below((Stored){m->embedding.weight, D, m->weights}, tokens[t], 0), D);
            EACH(i, half) {
                float angle = (places[t / length].start + places[t / length].added + t % length) * m->frequencies[i];
                turns[2 * t * half + i] = cosf(angle), turns[(2 * t + 1) * half + i] = sinf(angle);
            }
        }
        EACH(i, m->layers) {
            const Layer *w = m->layer + i;
            normalize(p, w->norm);
            if (w->taps) delta_block(p, w, memories + i);
            else attention_block(p, w, memories + i, &tiling);
            normalize(p, w->mlp_norm);
            mlp_block(p, w, numbers + T + 1);
        }
        normalize(p, m->norm);
        linear(p, (Rows){logits, m->vocabulary}, m->head, m->vocabulary);
    }
    return free(x), free(numbers), 0;
}

/* Read again only the first tokens of what `forward` projected, into the tails and states that it started from. */
int replay(const Model *m, const Memory *memories, const long *counts, long rows, long length) {
#pragma omp parallel num_threads(m->threads)
    EACH(i, m->layers) if (m->layer[i].taps) recur(m, m->layer + i, memories + i, NULL, counts, rows, length);
    return 0;
}
