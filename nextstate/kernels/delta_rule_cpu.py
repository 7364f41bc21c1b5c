"""The gated delta rule on a CPU, through `c/delta_rule.c`. It computes in fp32, and threads share out heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.compiled import Rows, call, library
from nextstate.kernels.segments import Segments

_BLOCK = 128


class _Blocks(NamedTuple):
    """State i is root i's initial state for i < R, else what block i - R leaves."""

    tree_starts: Tensor  # [R + 1]
    table: Tensor  # [blocks, 3] the first token, the length, and the state that the block starts from
    finals: list[int]  # the state that each segment leaves


def delta_rule_compiled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
    keep: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    blocks = segments.plan(_plan_blocks)
    if initial is None:
        initial = v.new_zeros(len(segments.roots), v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32)
    kept = torch.tensor([blocks.finals[segment] for segment in keep], dtype=torch.long)
    return _CompiledDeltaRule.apply(q, k, v, g.float().contiguous(), beta.float().contiguous(), initial, blocks, kept)


def _plan_blocks(segments: Segments) -> _Blocks:
    roots = len(segments.roots)
    table: list[tuple[int, int, int]] = []
    finals, sizes = [0] * len(segments), [0] * (roots + 1)
    for segment in sorted(range(len(segments)), key=segments.trees.__getitem__):
        parent, tree, stop = segments.parents[segment], segments.trees[segment], segments.last(segment) + 1
        state = finals[parent] if parent >= 0 else tree
        for start in range(segments.starts[segment], stop, _BLOCK):
            table.append((start, min(_BLOCK, stop - start), state))
            state = roots + len(table) - 1
        finals[segment], sizes[tree + 1] = state, len(table)
    return _Blocks(torch.tensor(sizes), torch.from_numpy(np.array(table, dtype=np.int64)), finals)


class _CompiledDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial: Tensor,
        blocks: _Blocks,
        kept: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.roots = roots = len(initial)
        states = g.new_empty(roots + len(blocks.table), *initial.shape[1:])
        states[:roots] = initial
        shape = torch.tensor([roots, k.shape[1], *initial.shape[1:], torch.get_num_threads()])
        errors, output, ctx.work = g.new_empty(v.shape), g.new_empty(v.shape), (shape, *blocks[:2])
        call(
            library("delta_rule").delta_rule_forward, *ctx.work, *map(Rows, (q, k, v)), g, beta, states, errors, output
        )
        ctx.save_for_backward(q, k, g, beta, states, errors, kept)
        return output.to(v.dtype), states.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, finals_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta, states, errors, kept = ctx.saved_tensors
        states_grad = torch.zeros_like(states).index_add_(0, kept, finals_grad)
        keys_grad = g.new_empty(2, *g.shape, k.shape[2])  # of q and k, for each value head
        grads = [torch.empty_like(x) for x in (errors, g, beta)]
        inputs = (*ctx.work, Rows(q), Rows(k), g, beta, states, errors, Rows(output_grad))
        call(library("delta_rule").delta_rule_backward, *inputs, states_grad, *keys_grad, *grads)
        return *keys_grad.unflatten(2, (k.shape[1], -1)).sum(3), *grads, states_grad[: ctx.roots], None, None
