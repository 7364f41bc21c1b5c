/* The gated delta rule, token by token, forward and backward. delta_rule.py has the equations.
 *
 * The columns of a state are independent, so a strip of them stays in the first cache for a whole block of tokens.
 * Only the state that each block leaves is stored. The functions return 1 if memory ran out.
 *
 * With a = exp(g), e_t = v_t - a_t S_{t-1}^T k_t, u = beta e, and D_t the gradient of S_t:
 *
 *     du_t = D_t^T k_t          D_{t-1} = a_t (D_t - beta_t k_t du_t^T) + q_{t-1} do_{t-1}^T
 *     dq_t = S_t do_t           dk_t = D_t u_t - a_t beta_t S_{t-1} du_t
 *
 * dq and dk sum over the columns, so they come from two more sweeps, over D and S transposed.
 */

#include "products.h"

#define BLOCK 128 /* the most tokens of a block, as in delta_rule_cpu.py */
#define STRIP (2 * LANES)

typedef struct { long trees, key_heads, heads, dk, dv, threads; } Shape;
/* Blocks are ordered by tree, parents first. State i is tree i's initial state, and block b leaves state trees + b. */
typedef struct { long start, length, entry; } Block;
typedef struct { const float *key; float *value; } Pair;

/* state = decay state + key value^T for the first `writes` pairs. Each other pair then reads: value = state^T key. */
INLINE void sweep(float *state, long rows, float decay, const int writes, Pair first, Pair second, Pair third) {
    Pair pairs[3] = {first, second, third};
    Vector values[3][2];
    UNROLLED EACH(n, 3) UNROLLED EACH(j, 2) values[n][j] = n < writes ? AT(pairs[n].value + j * LANES) : (Vector){0};
    EACH(i, rows) {
        float keys[3] = {pairs[0].key[i], pairs[1].key[i], pairs[2].key[i]};
        UNROLLED EACH(j, 2) {
            Vector x = decay * AT(state + i * STRIP + j * LANES);
            UNROLLED EACH(n, 3) if (n < writes) x += keys[n] * values[n][j]; else values[n][j] += keys[n] * x;
            AT(state + i * STRIP + j * LANES) = x;
        }
    }
    UNROLLED EACH(n, 3) UNROLLED EACH(j, 2) if (n >= writes) AT(pairs[n].value + j * LANES) = values[n][j];
}

/* Copy a state's columns from `first` on into `strip`, or if `turned` its rows. */
INLINE void load_strip(float *strip, float *state, const Shape *s, long first, int turned) {
    memset(strip, 0, (turned ? s->dv : s->dk) * STRIP * sizeof(float));
    if (turned) transpose((Rows){strip, STRIP}, (Rows){state + first * s->dv, s->dv}, MIN(STRIP, s->dk - first), s->dv);
    else EACH(i, s->dk) copy(strip + i * STRIP, state + i * s->dv + first, MIN(STRIP, s->dv - first));
}

/* One thread's copies of a block's vectors, padded with zeros to whole strips, with one more row than it has tokens. */
typedef struct {
    Rows q, k, error, written, output, erased, q_grad, k_grad, read_grad;
    float *strip, q_scale[BLOCK], k_scale[BLOCK], decay[BLOCK + 1];
} Work;

static float *start_work(Work *w, const Shape *s) {
    long width = (MAX(s->dk, s->dv) + STRIP - 1) / STRIP * STRIP, each = (BLOCK + 1) * width;
    float *room = floats(9 * each + width * STRIP);
    if (!room) return NULL;
    memset(room, 0, 9 * each * sizeof(float));
    Rows *all[] = {&w->q, &w->k, &w->error, &w->written, &w->output, &w->erased, &w->q_grad, &w->k_grad, &w->read_grad};
    EACH(i, 9) *all[i] = (Rows){room + i * each, width};
    w->strip = room + 9 * each;
    return room;
}

INLINE void load_block(Work *w, const Shape *s, Block block, long head, Rows q, Rows k, const float *g) {
    long dk = s->dk, column = head / (s->heads / s->key_heads) * dk;
    EACH(t, block.length) {
        const float *query = row(q, block.start + t) + column, *key = row(k, block.start + t) + column;
        float q_scale = w->q_scale[t] = 1 / sqrtf((dot(query, query, dk) + 1e-6f) * dk);
        float k_scale = w->k_scale[t] = 1 / sqrtf(dot(key, key, dk) + 1e-6f);
#pragma omp simd
        EACH(i, dk) row(w->q, t)[i] = query[i] * q_scale, row(w->k, t)[i] = key[i] * k_scale;
    }
    EACH(t, block.length) w->decay[t] = exponential(g[(block.start + t) * s->heads + head]);
    w->decay[block.length] = 1;
    memset(row(w->k, block.length), 0, dk * sizeof(float));
}

/* `errors` [T, Hv, dv] is kept for the backward pass. */
int delta_rule_forward(const Shape *s, const long *tree_starts, const Block *blocks, const Rows *q, const Rows *k,
                       const Rows *v, const float *g, const float *beta, float *states, float *errors, float *output) {
    long H = s->heads, dk = s->dk, dv = s->dv;
    int failed = 0;
#pragma omp parallel num_threads(s->threads) reduction(| : failed)
    {
        Work w;
        float *room = start_work(&w, s);
        unsigned mode = flush_subnormals();
        failed = !room;
#pragma omp for collapse(2) schedule(dynamic)
        EACH(tree, s->trees) EACH(h, H) for (long b = tree_starts[tree]; b < tree_starts[tree + 1] && room; b++) {
            Block block = blocks[b];
            load_block(&w, s, block, h, *q, *k, g);
            for (long first = 0; first < dv; first += STRIP) {
                long width = MIN(STRIP, dv - first);
                float read[STRIP], written[STRIP] = {0}, result[STRIP];
                load_strip(w.strip, states + (block.entry * H + h) * dk * dv, s, first, 0);
                blend((Rows){read, STRIP}, w.k, 1, (Rows){w.strip, STRIP}, 1, STRIP, dk, 0);
                EACH(t, block.length) {
                    long at = (block.start + t) * H + h;
                    const float *value = row(*v, block.start + t) + h * dv + first;
                    float *error = errors + at * dv + first, decay = w.decay[t], strength = beta[at];
#pragma omp simd
                    EACH(j, width) error[j] = value[j] - decay * read[j], written[j] = strength * error[j];
                    sweep(w.strip, dk, decay, 1, (Pair){row(w.k, t), written}, (Pair){row(w.q, t), result}, (Pair){row(w.k, t + 1), read});
                    copy(output + at * dv + first, result, width);
                }
                EACH(i, dk) copy(states + (((s->trees + b) * H + h) * dk + i) * dv + first, w.strip + i * STRIP, width);
            }
        }
        restore_subnormals(mode);
        free(room);
    }
    return failed;
}

/* `states_grad` arrives with the gradients of the final states. `q_grad` and `k_grad` have a row for each value head. */
int delta_rule_backward(const Shape *s, const long *tree_starts, const Block *blocks, const Rows *q, const Rows *k,
                        const float *g, const float *beta, float *states, const float *errors, const Rows *grad,
                        float *states_grad, float *q_grad, float *k_grad, float *v_grad, float *g_grad, float *beta_grad) {
    long H = s->heads, dk = s->dk, dv = s->dv;
    int failed = 0;
#pragma omp parallel num_threads(s->threads) reduction(| : failed)
    {
        Work w;
        float *room = start_work(&w, s);
        unsigned mode = flush_subnormals();
        failed = !room;
#pragma omp for collapse(2) schedule(dynamic)
        EACH(tree, s->trees) EACH(h, H) for (long b = tree_starts[tree + 1] - 1; b >= tree_starts[tree] && room; b--) {
            Block block = blocks[b];
            long n = block.length, entry = (block.entry * H + h) * dk * dv, exit = ((s->trees + b) * H + h) * dk * dv;
            load_block(&w, s, block, h, *q, *k, g);
            EACH(t, n) {
                long at = (block.start + t) * H + h;
                copy(row(w.output, t), row(*grad, block.start + t) + h * dv, dv);
#pragma omp simd
                EACH(j, dv) row(w.written, t)[j] = beta[at] * errors[at * dv + j];
            }
            memset(row(w.erased, n), 0, w.erased.stride * sizeof(float));

            for (long first = 0; first < dv; first += STRIP) { /* D: du goes to `error`, and -a beta du to `erased` */
                load_strip(w.strip, states_grad + exit, s, first, 0);
                for (long t = n - 1; t >= 0; t--) {
                    float *du = row(w.error, t) + first, factor = -w.decay[t] * beta[(block.start + t) * H + h];
                    sweep(w.strip, dk, w.decay[t + 1], 2, (Pair){row(w.k, t + 1), row(w.erased, t + 1) + first},
                          (Pair){row(w.q, t), row(w.output, t) + first}, (Pair){row(w.k, t), du});
                    UNROLLED EACH(j, 2) AT(row(w.erased, t) + first + j * LANES) = factor * AT(du + j * LANES);
                }
                EACH(i, dk) EACH(j, MIN(STRIP, dv - first))
                    states_grad[entry + i * dv + first + j] += w.decay[0] * w.strip[i * STRIP + j] + w.k.data[i] * w.erased.data[first + j];
            }
            for (long first = 0; first < dk; first += STRIP) {
                load_strip(w.strip, states_grad + exit, s, first, 1); /* D^T: the gradient of k where it writes */
                for (long t = n - 1; t >= 0; t--)
                    sweep(w.strip, dv, w.decay[t + 1], 2, (Pair){row(w.erased, t + 1), row(w.k, t + 1) + first},
                          (Pair){row(w.output, t), row(w.q, t) + first}, (Pair){row(w.written, t), row(w.k_grad, t) + first});
                load_strip(w.strip, states + entry, s, first, 1); /* S^T: those of q, and of k where it reads */
                blend(from(w.read_grad, 0, first), w.erased, 1, (Rows){w.strip, STRIP}, 1, STRIP, dv, 0);
                EACH(t, n) sweep(w.strip, dv, w.decay[t], 1, (Pair){row(w.written, t), row(w.k, t) + first},
                                 (Pair){row(w.output, t), row(w.q_grad, t) + first},
                                 (Pair){row(w.erased, t + 1), row(w.read_grad, t + 1) + first});
            }

            float decay_grad = dot(states + exit, states_grad + exit, dk * dv); /* <D_t, S_t>, carried back through the block */
            for (long t = n - 1; t >= 0; t--) {
                long at = (block.start + t) * H + h;
                const float *query = row(w.q, t), *key = row(w.k, t), *dq = row(w.q_grad, t), *du = row(w.error, t);
                const float *writing = row(w.k_grad, t), *reading = row(w.read_grad, t);
                float along_q = dot(query, dq, dk), along_writing = dot(key, writing, dk), along_reading = dot(key, reading, dk);
                g_grad[at] = decay_grad += along_q - along_writing + along_reading;
                beta_grad[at] = dot(du, errors + at * dv, dv);
#pragma omp simd
                EACH(j, dv) v_grad[at * dv + j] = beta[at] * du[j];
#pragma omp simd
                EACH(i, dk) { /* through the scaling to unit length */
                    q_grad[at * dk + i] = w.q_scale[t] * (dq[i] - query[i] * along_q * dk);
                    k_grad[at * dk + i] = w.k_scale[t] * (writing[i] + reading[i] - key[i] * (along_writing + along_reading));
                }
            }
        }
        restore_subnormals(mode);
        free(room);
    }
    return failed;
}
