"""The order of CPT documents: corpora interleaved by Megatron's weighted blending, each reshuffled when it runs out."""

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Protocol

import numpy as np

from nextstate.data.token_store import Document, megatron_interleave
from nextstate.progress import notice

LARGE_EPOCH = 500_000
"""From about this many documents on, importing megatron-core takes less time than interleaving in Python."""


class Corpus(Protocol):
    tokens: int

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Document: ...

    def length(self, index: int) -> int:
        """A document's tokens, without reading them."""


def interleave_reference(sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each place, the corpus that lags its share the most, and how many documents that corpus gave before."""
    total = sum(sizes)
    shares, given = [size / total for size in sizes], [0] * len(sizes)
    unspent = list(range(len(sizes)))
    corpora, counts = np.empty(total, np.int16), np.empty(total, np.int64)
    for place in range(total):
        lags = [shares[corpus] * max(place, 1) - given[corpus] for corpus in unspent]
        corpus = unspent[lags.index(max(lags))]
        corpora[place], counts[place] = corpus, given[corpus]
        given[corpus] += 1
        if given[corpus] == sizes[corpus]:
            unspent.remove(corpus)
    return corpora, counts


class Blend:
    """`[i]` is the i-th document of an endless stream, and depends on nothing but the corpora, the seed and `i`."""

    def __init__(self, corpora: Sequence[Corpus], weights: Sequence[float], seed: int):
        self._corpora, self._seed = corpora, seed
        self._sizes = [max(1, round(weight * len(corpus))) for corpus, weight in zip(corpora, weights, strict=True)]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self.epoch = sum(self._sizes)
        """Documents in one epoch."""
        self.tokens = sum(c.tokens * size // len(c) for c, size in zip(corpora, self._sizes, strict=True))
        """Tokens in one epoch: exact if the weights are whole numbers, and otherwise the mean."""

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self._sizes) == 1:
            return np.zeros(self.epoch, np.int16), np.arange(self.epoch)
        if self.epoch >= LARGE_EPOCH:
            if find_spec("megatron"):
                return megatron_interleave(self._sizes)
            notice(f"Blending {self.epoch:,} documents in Python. The extra `megatron` gives the same order faster.")
        return interleave_reference(self._sizes)

    def __getitem__(self, index: int) -> Document:
        corpus, place = self.locate(index)
        return corpus[place]

    def locate(self, index: int) -> tuple[Corpus, int]:
        """The corpus of the i-th document, and its place there."""
        if index < 0:
            raise IndexError("the stream of documents has no end to count from")
        epoch, place = divmod(index, self.epoch)
        which, count = (int(column[place]) for column in self._places)
        corpus = self._corpora[which]
        lap, position = divmod(epoch * self._sizes[which] + count, len(corpus))
        if self._orders.get(which, (None,))[0] != lap:
            # Unlike Generator, RandomState gives the same numbers in every release of NumPy.
            random = np.random.RandomState([self._seed % 2**32, which, lap % 2**32])
            self._orders[which] = lap, random.permutation(len(corpus))
        return corpus, int(self._orders[which][1][position])
