"""Causal softmax attention over a forest: a token attends to its ancestors, and to its own segment up to itself.

It runs as a few rounds of variable-length attention, merged by their log-sum-exp. The first round is causal, inside
each segment. A segment's ancestors are then split by the binary digits of their number: with 13 = 8 + 4 + 1 ancestors,
it attends to the first 8 in one round, the next 4 in another and the last in a third. Segments that attend to the same
block of ancestors form one group, which reads the block once. So a trunk of 100 turns takes 8 rounds, no score is
computed twice or masked away, and no branch holds a copy of its ancestors.

At inference, the cached keys and values of each root follow the forest's own T rows, root after root.
"""

from collections import defaultdict
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.attention_cpu import CompiledAttention
from nextstate.kernels.attention_varlen import (
    BlockedAttention,
    FlashAttn,
    FlashAttn3,
    Groups,
    PaddedFlash,
    TorchFlash,
    VariableLength,
)
from nextstate.kernels.paths import KernelPath, path_for
from nextstate.kernels.segments import Segments, spans

_KERNELS: dict[KernelPath, type[VariableLength]] = {
    KernelPath.FLASH_ATTN_3: FlashAttn3,
    KernelPath.FLASH_ATTN: FlashAttn,
    KernelPath.TORCH_FLASH: TorchFlash,
    KernelPath.PADDED_FLASH: PaddedFlash,
    KernelPath.BLOCKED: BlockedAttention,
    KernelPath.C: CompiledAttention,
}


def forest_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """q [T, Hq, d]; k, v [T + past, Hk, d] -> [T, Hq, d]"""
    return attention_in_rounds(q, k, v, segments, _KERNELS[path_for("attention", q, q.shape[-1])])


def forest_attention_reference(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    past = list(accumulate(segments.past, initial=segments.tokens))
    outputs = []
    for path, tree, length in zip(segments.paths, segments.trees, segments.lengths, strict=True):
        seen = np.concatenate([np.arange(past[tree], past[tree + 1]), segments.indices(path)])
        scores = torch.einsum("qhd,khd->hqk", q[seen[-length:]].float(), k[seen].float()) * q.shape[-1] ** -0.5
        future = torch.ones(length, len(seen), dtype=torch.bool, device=q.device).triu(len(seen) - length + 1)
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), v[seen].float())
        )
    return torch.cat(outputs).to(q.dtype)


class _Round(NamedTuple):
    kernel: VariableLength
    queries: Tensor
    keys: Tensor


def attention_in_rounds(q: Tensor, k: Tensor, v: Tensor, segments: Segments, kernel: type[VariableLength]) -> Tensor:
    return _MergedAttention.apply(q, k, v, *segments.plan(_plan_rounds, kernel, q.device))


def _plan_rounds(
    segments: Segments, kernel: type[VariableLength], device: torch.device
) -> tuple[VariableLength, list[_Round]]:
    """Return the kernel of the causal round, and the rounds that attend to ancestors."""
    # The past of each root counts as one more segment, above that root.
    starts = [*segments.starts, *accumulate(segments.past, initial=segments.tokens)]
    lengths = [*segments.lengths, *segments.past]
    blocks: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for path, tree in zip(segments.paths, segments.trees, strict=True):
        ancestors = [len(segments) + tree, *path[:-1]] if segments.past[tree] else path[:-1]
        while ancestors:
            size = len(ancestors) & -len(ancestors)
            blocks[size][tuple(ancestors[-size:])].append(path[-1])
            ancestors = ancestors[:-size]

    def gather(groups: Any) -> tuple[list[int], Tensor]:
        members = [segment for group in groups for segment in group]
        rows = spans([starts[segment] for segment in members], [lengths[segment] for segment in members])
        return [sum(lengths[segment] for segment in group) for group in groups], torch.as_tensor(rows, device=device)

    rounds = []
    for groups in blocks.values():
        (query_lengths, queries), (key_lengths, keys) = gather(groups.values()), gather(groups.keys())
        rounds.append(_Round(kernel(Groups(query_lengths, key_lengths, causal=False), device), queries, keys))
    return kernel(Groups(segments.lengths, segments.lengths, causal=True), device), rounds


class _Keeping(AbstractContextManager[None]):
    """Inside the block, each attention adds its output and log-sum-exp to `kept` or, on a `replay`, takes them."""

    def __init__(self, kept: list[tuple[Tensor, Tensor]], replay: bool):
        self.kept, self.replay = kept, replay

    def __enter__(self) -> None:
        self._token = _keeping.set(self)

    def __exit__(self, *_: object) -> None:
        _keeping.reset(self._token)


_keeping: ContextVar[_Keeping | None] = ContextVar("keeping", default=None)


def keeping_attention() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for torch's `checkpoint`, with which a recomputed layer does not attend a second time.

    Attention is most of the arithmetic on long sequences, and its output is a small part of a layer's activations.
    """
    kept: list[tuple[Tensor, Tensor]] = []
    return _Keeping(kept, replay=False), _Keeping(kept, replay=True)


def _merged(q: Tensor, k: Tensor, v: Tensor, own: VariableLength, rounds: list[_Round]) -> tuple[Tensor, Tensor]:
    output, lse = own.forward(q, k[: len(q)], v[: len(q)])
    for kernel, queries, keys in rounds:
        part, part_lse = kernel.forward(q.index_select(0, queries), k.index_select(0, keys), v.index_select(0, keys))
        output, so_far = output.float(), lse.index_select(0, queries)
        share = (part_lse - so_far).sigmoid()[..., None]
        output.index_copy_(0, queries, output.index_select(0, queries).lerp_(part.float(), share))
        lse.index_copy_(0, queries, torch.logaddexp(so_far, part_lse))
    return output.to(q.dtype), lse


class _MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, own: VariableLength, rounds: list[_Round]) -> Tensor:
        keeping = _keeping.get()
        output, lse = (
            keeping.kept.pop(0) if keeping and keeping.kept and keeping.replay else _merged(q, k, v, own, rounds)
        )
        if keeping and not keeping.replay:
            keeping.kept.append((output.detach(), lse))
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.own, ctx.rounds = own, rounds
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, lse = ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format) for x in (q, k, v)]
        for total, part in zip(totals, ctx.own.backward(grad, q, k[: len(q)], v[: len(q)], output, lse), strict=True):
            total[: len(q)] = part
        for kernel, queries, keys in ctx.rounds:
            inputs = zip((grad, q, k, v, output, lse), (queries, queries, keys, keys, queries, queries), strict=True)
            parts = kernel.backward(*(x.index_select(0, rows) for x, rows in inputs))
            for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total.flatten(1).index_add_(0, rows, part.float().flatten(1))
        return *(total.to(q.dtype) for total in totals), None, None
