"""The interface between the loop and a sharded model, and the packing of trees into micro-batches."""

import ctypes
import heapq
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nextstate.engine.saving import Piece
from nextstate.engine.settings import ParallelSettings, StageSettings
from nextstate.engine.world import Ranks
from nextstate.model.checkpoint import Checkpoint
from nextstate.model.forest import Sample, shared_size
from nextstate.model.language_model import LanguageModel, Scores
from nextstate.model.weights import Shapes, Weights

Tree = Sequence[Sample]
"""Samples with a common prefix. They are never split between micro-batches."""
IDLE = [Sample(np.zeros(2, dtype=np.int64), np.array([False, True]))]
"""A dummy batch. A rank with no work runs it with zero loss weight, so that it joins every collective."""


class BatchSize(NamedTuple):
    tokens: int
    """Of all samples, each counted whole."""
    computed: int
    """The same, with a shared prefix counted once."""
    flops: float


class OwnTrees(list[Tree]):
    """The trees of a global batch that this rank's context group has read. No rank holds the others'."""

    passes: int
    """The micro-batches that every rank runs: as many as the busiest one needs."""
    whole: BatchSize
    """Of the global batch."""


class Engine(ABC):
    model: LanguageModel
    shapes: Shapes
    """The full shape of each parameter, not that of this rank's shard."""

    def __init__(self, source: Weights, settings: StageSettings, parallel: ParallelSettings, world: Ranks):
        self.source, self.settings, self.parallel, self.world = source, settings, parallel, world
        self.dtype = compute_dtype(parallel.precision, world.device)
        if world.device.type == "cpu":
            keep_freed_memory()

    @contextmanager
    def rounding(self) -> Iterator[None]:
        """Apply `parallel.precision = "mixed"` inside the block. torch's setting holds for the whole process."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("medium" if self.parallel.precision == "mixed" else before)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def units(self, trees: Sequence[Tree]) -> Sequence[Tree]:
        """The groups of samples that packing keeps together: trees, or single samples if prefixes are not shared."""
        return trees if self.model.shares_prefixes else [[sample] for tree in trees for sample in tree]

    def own_places(self, sizes: Sequence[int]) -> list[int]:
        """Deal out items of these sizes evenly, and return the places of those that this rank's context group gets."""
        context = self.parallel.context
        return divide(sizes, self.world.size // context, sum(sizes) + 1)[self.world.rank // context][0]

    def micro_batches(self, trees: Sequence[Tree]) -> list[list[Sample]]:
        """This rank's micro-batches, of a global batch or of its own trees. A context group gets the same ones."""
        units, context = self.units(trees), self.parallel.context
        sizes, budget = list(map(shared_size, units)), self.parallel.micro_batch_tokens
        if isinstance(trees, OwnTrees):
            (batches,) = divide(sizes, 1, budget, trees.passes)
        else:
            batches = divide(sizes, self.world.size // context, budget)[self.world.rank // context]
        return [[sample for index in batch for sample in units[index]] for batch in batches]

    def score(self, samples: Sequence[Sample], temperature: float) -> Scores:
        return self.model.score(samples, temperature)

    @torch.no_grad()
    def logprobs(self, trees: Sequence[Tree], temperature: float) -> list[Sequence[Tensor]]:
        """For each tree, the log-probs of each sample's targets, on the CPU. Of a global batch, every rank gets all."""
        places = {sample: (index, place) for index, tree in enumerate(trees) for place, sample in enumerate(tree)}
        own: dict[tuple[int, int], Tensor] = {}
        for samples in self.micro_batches(trees):
            logprobs = self.score(samples or IDLE, temperature).logprobs.cpu()
            if samples:
                pieces = logprobs.split([sample.targets for sample in samples])
                own |= {places[sample]: piece.clone() for sample, piece in zip(samples, pieces, strict=True)}
        parts = [own] if isinstance(trees, OwnTrees) else self.world.gather(own)
        merged = {place: piece for part in parts for place, piece in part.items()}
        return [[merged[places[sample]] for sample in tree] for tree in trees]

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradient, which is a sum over micro-batches and ranks. `last` marks an update's final one."""

    @abstractmethod
    def step(self, rate: float) -> float:
        """Clip the gradient, apply it and clear it. Returns its norm; if that is not finite, nothing is applied."""

    @abstractmethod
    def sampling(self) -> AbstractContextManager[None]:
        """Keep the weights gathered and cast inside the block, for the many small passes of decoding."""

    @abstractmethod
    def pieces(self) -> Iterator[Piece]:
        """This rank's share of a checkpoint: trained weights and optimiser state."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None: ...


def count_tokens(trees: Sequence[Tree]) -> int:
    return sum(len(sample.tokens) for tree in trees for sample in tree)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def keep_freed_memory() -> None:
    """Make glibc reuse large freed blocks.

    By default it returns them to the kernel, which must zero the pages again for the next tensor.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 28)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def divide(sizes: Sequence[int], ranks: int, budget: int, at_least: int = 1) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `sizes`: `at_least` that many.

    Every forward pass is a collective, so all ranks get the same number of micro-batches, some perhaps empty. Ranks
    wait for each other at every layer, so the passes that run at the same time are alike in size. A micro-batch
    holds at most `budget` tokens, unless one tree alone is larger.
    """
    largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    rounds = max(at_least, -(-sum(min(size, budget) for size in sizes) // (ranks * budget)))
    while True:
        bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(rounds * ranks)]
        for index in largest_first:
            load, number, members = bins[0]
            if members and load + sizes[index] > budget:
                break
            heapq.heapreplace(bins, (load + sizes[index], number, [*members, index]))
        else:
            break
        rounds += 1
    batches = [sorted(members) for _, _, members in sorted(bins, reverse=True)]
    # Alternate the direction in each round, so that no rank always gets the largest micro-batch.
    dealt = [
        batches[start : start + ranks][:: -1 if start // ranks % 2 else 1] for start in range(0, len(batches), ranks)
    ]
    return [list(batches) for batches in zip(*dealt, strict=True)]
