"""What a stage gives the loop, and the next-token loss that CPT and SFT share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nextstate.errors import UserError
from nextstate.model.forest import Sample
from nextstate.model.language_model import Scores

if TYPE_CHECKING:
    from nextstate.engine.engine import Engine

Tree = Sequence[Sample]
"""Samples with a common prefix. They are never split between micro-batches."""


class Update(Protocol):
    """The global batch of one optimiser update. Every rank holds all of it, and computes its own part."""

    trees: Sequence[Tree]
    temperature: float

    def loss(self, samples: Sequence[Any], scores: Scores) -> dict[str, Tensor]:
        """A micro-batch's share of `loss` and of any other figure. The shares of an update add up to its value."""


class Stalled(UserError):
    """A step cannot go on, as when its judge is dead. It is raised on every rank, before the step's first update."""


class Stage(ABC):
    position = 0
    """How far into its data the stage is. With the seed and the step, that decides all that it does next."""

    @abstractmethod
    def updates(self, step: int, engine: "Engine", metrics: dict[str, float]) -> Iterator[Update]:
        """The updates of one step; each is applied before the next is asked for. May add figures to `metrics`."""

    def begin(self, engine: "Engine") -> None:  # noqa: B027
        """Called on every start, while the engine has the stage's first weights: before a checkpoint is restored."""

    def saved(self) -> None:  # noqa: B027
        """Called on the first rank when a step has been finished and saved."""

    def close(self) -> None:  # noqa: B027
        """Let go of servers and threads."""


class NextToken:
    """Cross-entropy, averaged over all targets of the global batch.

    A target in an unbroken run of n, which is one turn's answer, has the weight n ** -length_discount.
    """

    temperature = 1.0

    def __init__(self, trees: Sequence[Tree], length_discount: float = 0.0):
        self.trees, self._discount = trees, length_discount
        self._total = sum(float(self._weights(sample).sum()) for tree in trees for sample in tree) or 1.0

    def loss(self, samples: Sequence[Sample], scores: Scores) -> dict[str, Tensor]:
        weights = scores.logprobs.new_tensor(np.concatenate([self._weights(sample) for sample in samples]))
        return {"loss": -(weights * scores.logprobs).sum() / self._total}

    def _weights(self, sample: Sample) -> NDArray[np.float64]:
        edges = np.flatnonzero(np.diff(sample.supervised[1:], prepend=False, append=False))
        lengths = edges[1::2] - edges[::2]
        return np.repeat(lengths.astype(np.float64) ** -self._discount, lengths)
