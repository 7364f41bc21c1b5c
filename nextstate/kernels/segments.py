"""The structure of a forest as kernels see it: segments of tokens, each with its parent."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Plan = TypeVar("Plan")
Indices = NDArray[np.int64]


def spans(starts: Sequence[int] | Indices, lengths: Sequence[int] | Indices) -> Indices:
    """`arange(start, start + length)` for each pair, concatenated."""
    starts, lengths = np.asarray(starts, dtype=np.int64), np.asarray(lengths, dtype=np.int64)
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


class Segments:
    """Non-empty runs of tokens, laid end to end. Each continues an earlier one, or is a root (parent -1).

    At inference a root may continue a cached state: `past` then gives the tokens before each root.
    """

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], past: Sequence[int] | None = None):
        if any(length < 1 for length in lengths) or any(parent >= index for index, parent in enumerate(parents)):
            raise ValueError("a segment needs at least one token, and must come after its parent")
        self.lengths = list(lengths)
        self.parents = list(parents)
        *self.starts, self.tokens = accumulate(lengths, initial=0)
        self.roots = [index for index, parent in enumerate(parents) if parent < 0]
        self.past = [0] * len(self.roots) if past is None else list(past)
        self._plans: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each segment, its ancestors from the root down, then itself."""
        paths: list[list[int]] = []
        for index, parent in enumerate(self.parents):
            paths.append([*paths[parent], index] if parent >= 0 else [index])
        return paths

    @cached_property
    def trees(self) -> list[int]:
        """For each segment, the place of its root in `roots`."""
        place = {root: number for number, root in enumerate(self.roots)}
        return [place[path[0]] for path in self.paths]

    @cached_property
    def positions(self) -> Indices:
        """[T] The position of each token in any sequence that holds it."""
        first: list[int] = []
        for tree, parent in zip(self.trees, self.parents, strict=True):
            first.append(first[parent] + self.lengths[parent] if parent >= 0 else self.past[tree])
        return spans(first, self.lengths)

    @cached_property
    def previous(self) -> Indices:
        """[T] The index of the token before each token, or -1 at the start of a root."""
        previous = np.arange(-1, self.tokens - 1)
        previous[self.starts] = [self.last(parent) if parent >= 0 else -1 for parent in self.parents]
        return previous

    def windows(self, width: int) -> tuple[Indices, NDArray[np.bool_]]:
        """Return the inputs [T, K] of each output of a causal convolution, oldest first, and which are displaced.

        An index -1-i means row i of the flattened tails. An input is displaced if a convolution that took all the
        tokens for one sequence would read another row there.
        """
        before_root = -1 - (np.repeat(self.trees, self.lengths) * (width - 1) + width - 2)
        previous = np.where(self.previous >= 0, self.previous, before_root)
        columns = [np.arange(self.tokens)]
        for _ in range(width - 1):
            newer = columns[0]
            columns.insert(0, np.where(newer >= 0, previous[newer.clip(0)], newer + 1))
        sources = np.stack(columns, axis=1)
        return sources, sources != sources[:, -1:] + np.arange(1 - width, 1)

    def last(self, segment: int) -> int:
        return self.starts[segment] + self.lengths[segment] - 1

    def indices(self, segments: Sequence[int]) -> Indices:
        """The indices of these segments' tokens, in order."""
        return spans([self.starts[index] for index in segments], [self.lengths[index] for index in segments])

    def plan(self, build: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """Return `build(self, *arguments)`, cached, since every layer and its backward pass need the same indices."""
        key = (build, *arguments)
        if key not in self._plans:
            self._plans[key] = build(self, *arguments)
        return self._plans[key]
