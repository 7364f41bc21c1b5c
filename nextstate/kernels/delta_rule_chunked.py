"""The gated delta rule in chunks of c tokens, in plain torch with a hand-written backward pass.

In a chunk that starts from state S, let G be the running sum of g, e = exp(G), and Γ_ij = exp(G_i - G_j) for j <= i:

    M  = (I + strict(beta k kᵀ ∘ Γ))⁻¹
    n  = M beta (v - e k S)                  the values that the chunk writes
    o  = e q S + (q kᵀ ∘ Γ) n
    S' = e_last S + (Γ_last k)ᵀ n

Only n and S' depend on the chunk before. Everything else is one batched product over all chunks of the forest,
and the scan takes one step for each level of the tree of chunks, whatever the number of segments.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.norm import rms_norm
from nextstate.kernels.segments import Segments, spans

UNIT_EPS = 1e-6
# Far below fp32's resolution, yet high enough that products stay clear of subnormals, which are slow on many CPUs.
_LOWEST_EXPONENT = -30.0


class Chunks(NamedTuple):
    """Chunks are ordered by level. State i is root i's initial state for i < R, else what chunk i - R leaves."""

    size: int
    levels: list[tuple[int, int]]
    entry: Tensor  # [chunks] the state that each chunk starts from
    finals: list[int]  # the state that each segment leaves
    key_rows: Tensor  # [chunks Hv c] rows of a [T Hk, dk] view
    value_rows: Tensor  # [chunks Hv c] rows of a [T Hv, dv] view
    token_rows: Tensor  # [T Hv] the inverse of value_rows
    real: Tensor  # [chunks Hv, c, 1] 0 on padding


def delta_rule_chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
    keep: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    (_, key_heads, dk), (_, heads, dv) = k.shape, v.shape
    chunks = segments.plan(_plan_chunks, key_heads, heads, dk, v.device)
    if initial is None:
        initial = v.new_zeros(len(segments.roots), heads, dk, dv, dtype=torch.float32)
    ones = initial.new_ones(dk)
    q = rms_norm(q.float(), ones / dk, UNIT_EPS / dk)
    k = rms_norm(k.float(), ones * dk**-0.5, UNIT_EPS / dk)
    kept = torch.tensor([chunks.finals[segment] for segment in keep], dtype=torch.long, device=v.device)
    output, finals = _ChunkedDeltaRule.apply(q, k, v.float(), g.float(), beta.float(), initial, chunks, kept)
    return output.to(v.dtype), finals


def _plan_chunks(segments: Segments, key_heads: int, heads: int, dk: int, device: torch.device) -> Chunks:
    lengths = np.array(segments.lengths)
    # A chunk costs about c² for its triangles, c dk for its rows and dk² for its state.
    size = min((4, 8, 16, 32, 64), key=lambda c: (-(-lengths // c)).sum() * (c * c + 2 * c * dk + dk * dk))
    counts = -(-lengths // size)
    first_level: list[int] = []
    for parent in segments.parents:
        first_level.append(first_level[parent] + counts[parent] if parent >= 0 else 0)
    level = spans(first_level, counts)
    order = level.argsort(kind="stable")
    leaves = len(segments.roots) + order.argsort()
    ends = counts.cumsum()
    entry = np.roll(leaves, 1)
    parents = np.array(segments.parents)
    entry[ends - counts] = np.where(parents >= 0, leaves[ends[parents] - 1], segments.trees)

    tokens = spans(segments.starts, counts * size).reshape(-1, 1, size)[order]
    last = np.repeat(np.array(segments.starts) + lengths - 1, counts)[order, None, None]
    real = np.broadcast_to(tokens <= last, (len(order), heads, size)).flatten()
    tokens, head = np.minimum(tokens, last), np.arange(heads)[:, None]
    value_rows = (tokens * heads + head).ravel()
    token_rows = np.empty(segments.tokens * heads, dtype=np.int64)
    token_rows[value_rows[real]] = np.flatnonzero(real)
    return Chunks(
        size=size,
        levels=list(pairwise(accumulate(np.bincount(level).tolist(), initial=0))),
        entry=torch.as_tensor(entry[order], device=device),
        finals=leaves[ends - 1].tolist(),
        key_rows=torch.as_tensor((tokens * key_heads + head // (heads // key_heads)).ravel(), device=device),
        value_rows=torch.as_tensor(value_rows, device=device),
        token_rows=torch.as_tensor(token_rows, device=device),
        real=torch.as_tensor(real, dtype=torch.float32, device=device).view(-1, size, 1),
    )


def _to_chunks(x: Tensor, rows: Tensor, size: int) -> Tensor:
    """[T, H, d] -> [chunks Hv, c, d]. Padding repeats a real token; with g = beta = 0 it changes no state."""
    return x.flatten(0, 1).index_select(0, rows).view(-1, size, x.shape[-1])


def _to_tokens(x: Tensor, chunks: Chunks, heads: int) -> Tensor:
    """[chunks Hv, c, d] -> [T, Hv, d]"""
    return x.flatten(0, 1).index_select(0, chunks.token_rows).view(-1, heads, x.shape[-1])


def _row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class _ChunkedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial: Tensor,
        chunks: Chunks,
        kept: Tensor,
    ) -> tuple[Tensor, Tensor]:
        roots, heads, dk, dv = initial.shape
        ctx.chunks, ctx.key_heads = chunks, k.shape[1]
        q, k = (_to_chunks(x, chunks.key_rows, chunks.size) for x in (q, k))
        v, g, beta = (_to_chunks(x, chunks.value_rows, chunks.size) for x in (v, g[..., None], beta[..., None]))
        total, beta = g.mul_(chunks.real).cumsum(1), beta.mul_(chunks.real)
        e = total.clamp(min=_LOWEST_EXPONENT).exp_()
        identity = torch.eye(chunks.size, device=v.device)
        decay = (total - total.mT).clamp_(_LOWEST_EXPONENT, 0).exp_().mul_(torch.ones_like(identity).tril())
        inverse = torch.linalg.solve_triangular(
            (k @ k.mT).mul_(decay).mul_(beta), identity, upper=False, unitriangular=True
        )
        mixing = inverse * beta.mT
        written = mixing @ v
        erasing = mixing.mul_(e.mT) @ k
        late_k = k * decay[:, -1, :, None]

        states = initial.new_empty(roots + len(chunks.entry), heads, dk, dv)
        states[:roots] = initial
        for start, stop in chunks.levels:
            at = slice(start * heads, stop * heads)
            state = states[roots + start : roots + stop]
            state = state.copy_(states.index_select(0, chunks.entry[start:stop])).view(-1, dk, dv)
            written[at].baddbmm_(erasing[at], state, alpha=-1)
            state.mul_(e[at, -1:]).baddbmm_(late_k[at].mT, written[at])

        scores = (q @ k.mT).mul_(decay)
        output = (q @ states.index_select(0, chunks.entry).flatten(0, 1)).mul_(e).baddbmm_(scores, written)
        ctx.save_for_backward(q, k, v, beta, e, decay, inverse, erasing, written, scores, states, kept)
        return _to_tokens(output, chunks, heads), states.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, finals_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, beta, e, decay, inverse, erasing, written, scores, states, kept = ctx.saved_tensors
        chunks: Chunks = ctx.chunks
        _, heads, dk, dv = states.shape
        roots = len(states) - len(chunks.entry)
        output_grad = _to_chunks(output_grad, chunks.value_rows, chunks.size).mul_(chunks.real)
        late = decay[:, -1, :, None]
        late_k = k * late

        states_grad = torch.zeros_like(states).index_add_(0, kept, finals_grad)
        exit_grad = states_grad[roots:].flatten(0, 1)
        written_grad = scores.mT @ output_grad
        entry_grad = (q * e).mT @ output_grad
        for start, stop in reversed(chunks.levels):
            at = slice(start * heads, stop * heads)
            written_grad[at].baddbmm_(late_k[at], exit_grad[at])
            entry_grad[at].addcmul_(exit_grad[at], e[at, -1:]).baddbmm_(erasing[at].mT, written_grad[at], alpha=-1)
            states_grad.index_add_(0, chunks.entry[start:stop], entry_grad[at].view(-1, heads, dk, dv))

        entry = states.index_select(0, chunks.entry).flatten(0, 1)
        solved = inverse.mT @ written_grad
        scores_grad = (output_grad @ written.mT).mul_(decay)
        overlap_grad = (solved @ written.mT).mul_(decay).neg_()
        overlap_grad.diagonal(dim1=1, dim2=2).zero_()
        q_grad = (output_grad @ entry.mT).mul_(e).baddbmm_(scores_grad, k)
        # k acts twice: it reads the state (a factor exp(G_i)), and it is written into it (a factor exp(-G_j)).
        # Keeping the two gradients apart gives those of G and beta without another pass over the triangles.
        reading = (solved @ entry.mT).mul_(-e).baddbmm_(overlap_grad, k)
        writing = (written @ exit_grad.mT).mul_(late).baddbmm_(scores_grad.mT, q)
        writing.baddbmm_(overlap_grad.mul_(beta).mT, k)
        read_dot = _row_dot(k, reading)
        total_grad = _row_dot(q, q_grad) + beta * read_dot - _row_dot(k, writing)
        total_grad[:, -1] += _row_dot(states[roots:].view(-1, dk * dv), exit_grad.view(-1, dk * dv))
        g_grad = total_grad.flip(1).cumsum(1).flip(1)
        beta_grad = _row_dot(solved, v) + read_dot

        grads = (q_grad, writing.addcmul_(reading, beta), solved.mul_(beta), g_grad, beta_grad)
        q_grad, k_grad, v_grad, g_grad, beta_grad = (_to_tokens(grad, chunks, heads) for grad in grads)
        if heads != ctx.key_heads:
            q_grad, k_grad = (grad.unflatten(1, (ctx.key_heads, -1)).sum(2) for grad in (q_grad, k_grad))
        return q_grad, k_grad, v_grad, g_grad[..., 0], beta_grad[..., 0], states_grad[:roots], None, None
