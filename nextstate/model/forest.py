"""The one batch type: sequences merged into trees, so that every common prefix is computed once.

Packed documents are many roots. SFT is a trunk of history with a branch for each turn. A GSPO group is one prompt
with a leaf for each completion. All three come from the same builder, which finds the common prefixes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextstate.kernels.attention import forest_attention
from nextstate.kernels.convolution import causal_conv
from nextstate.kernels.delta_rule import delta_rule
from nextstate.kernels.segments import Indices, Segments
from nextstate.model.config import ModelConfig


@dataclass(frozen=True, eq=False)
class Sample:
    """A sequence, and which of its tokens are targets. The first token cannot be one: nothing predicts it."""

    tokens: Indices
    supervised: NDArray[np.bool_]

    @classmethod
    def completing(cls, prompt: Sequence[int] | Indices, completion: Sequence[int]) -> Self:
        tokens = np.append(prompt, completion).astype(np.int64, copy=False)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))

    @property
    def targets(self) -> int:
        return int(self.supervised[1:].sum())


def common_prefix(a: Indices, b: Indices) -> int:
    shorter = min(len(a), len(b))
    differences = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differences[0]) if len(differences) else shorter


def shared_spans(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """For each sample, the positions that it does not share with the one before it."""
    starts = [0, *(common_prefix(a.tokens, b.tokens) for a, b in pairwise(samples))]
    return [(start, len(sample.tokens)) for start, sample in zip(starts, samples, strict=True)]


def shared_size(samples: Sequence[Sample]) -> int:
    """An upper bound on the tokens of these samples' forest, and a close one if like samples are neighbours."""
    return sum(stop - start for start, stop in shared_spans(samples))


class Forest:
    """A radix tree over sequences, laid out depth first.

    Sequences with different `origins` are never merged: at inference, they continue different cached states.
    """

    def __init__(self, sequences: Sequence[Indices], origins: Sequence[int] | None = None):
        if not sequences or min(map(len, sequences)) == 0:
            raise ValueError("a forest needs at least one sequence, and every sequence at least one token")
        runs: list[Indices] = []
        parents: list[int] = []
        counts: list[int] = []
        self.ends = [0] * len(sequences)
        """The segment that ends each sequence."""
        self.root_members: list[int] = []
        """For each root, one of the sequences that start with it."""

        roots = defaultdict(list)
        for index, sequence in enumerate(sequences):
            roots[origins[index] if origins else 0, sequence[0]].append(index)
        pending = [(members, 0, -1) for members in reversed(roots.values())]
        while pending:
            members, start, parent = pending.pop()
            run = sequences[members[0]][start:]
            for member in members[1:]:
                run = run[: common_prefix(run, sequences[member][start : start + len(run)])]
            segment, stop = len(runs), start + len(run)
            runs.append(run)
            parents.append(parent)
            counts.append(len(members))
            if parent < 0:
                self.root_members.append(members[0])
            children = defaultdict(list)
            for member in members:
                if len(sequences[member]) == stop:
                    self.ends[member] = segment
                else:
                    children[sequences[member][stop]].append(member)
            pending += [(group, stop, segment) for group in reversed(children.values())]

        self.tokens = np.concatenate(runs, dtype=np.int64)
        self.segments = Segments([len(run) for run in runs], parents)
        self.multiplicity = np.repeat(counts, self.segments.lengths)
        """[T] How many of the sequences hold each token."""

    def rows(self, sequence: int) -> Indices:
        """Where each token of a sequence lies in the forest."""
        return self.segments.indices(self.segments.paths[self.ends[sequence]])

    def targets(self, samples: Sequence[Sample]) -> tuple[Indices, Indices]:
        """[N] each: the row that predicts each target, and its label, sample after sample."""
        rows = [self.rows(index)[:-1][sample.supervised[1:]] for index, sample in enumerate(samples)]
        labels = [sample.tokens[1:][sample.supervised[1:]] for sample in samples]
        return np.concatenate(rows), np.concatenate(labels, dtype=np.int64)


class DeltaHeads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        counts = config.linear_num_key_heads, config.linear_num_value_heads
        return cls(*counts, config.linear_key_head_dim, config.linear_value_head_dim)

    @property
    def widths(self) -> list[int]:
        """The channels of q, k and v."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[T, C] -> q and k [T, Hk, dk], v [T, Hv, dv]"""
        q, k, v = qkv.split(self.widths, dim=1)
        return (
            q.unflatten(1, (-1, self.key_dim)),
            k.unflatten(1, (-1, self.key_dim)),
            v.unflatten(1, (-1, self.value_dim)),
        )


class Mixer(Protocol):
    """The operations that mix information between tokens: convolution with the delta rule, and attention.

    Layers own the weights and all per-token work, so one model serves training, decoding and context parallelism.
    """

    positions: Tensor

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """Convolve qkv [T, C] with taps [C, K], then apply the delta rule -> [T, Hv, dv]."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q [T, Hq, d]; k, v [T, Hk, d] -> [T, Hq, d]"""


class ForestMixer:
    """The mixer for training: it runs a whole forest, and keeps no cache."""

    def __init__(self, segments: Segments, device: torch.device):
        self.segments = segments
        self.positions = torch.as_tensor(segments.positions, device=device)

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return delta_rule(*heads.split(causal_conv(qkv, taps, self.segments)), g, beta, self.segments)[0]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return forest_attention(q, k, v, self.segments)
