"""`Stage` and `Update`, which a stage implements; the next-token loss; and running one optimiser update."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextstate.engine.engine import IDLE, Engine, OwnTrees, Tree, count_tokens
from nextstate.engine.metrics import batch_size
from nextstate.errors import UserError
from nextstate.model.checkpoint import Progress
from nextstate.model.forest import Sample
from nextstate.model.language_model import Scores
from nextstate.model.moe import balance_loss


class Update(Protocol):
    """One optimiser update. `trees` is the global batch, of which each rank computes a part, or `OwnTrees`."""

    trees: Sequence[Tree]
    temperature: float

    def loss(self, samples: Sequence[Any], scores: Scores) -> dict[str, Tensor]:
        """A micro-batch's share of `loss` and of any other figure. The shares of an update add up to its value."""


class Stalled(UserError):
    """A step cannot finish, for example because the judge is down. Every rank raises it before the first update."""


class Stage(ABC):
    position = 0
    """The offset into the stage's data. With the seed and the step number, it determines all later batches."""
    backlog: dict[str, Any] | None = None
    """What it has read before that offset and not yet trained on, as JSON. Checkpoints keep it."""
    signalled: Callable[[], bool] = bool
    """Whether this rank has been told to stop. A step that then raises `Stalled` is given up, with no error."""

    @abstractmethod
    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        """The updates of one step; each is applied before the next is asked for. May add figures to `metrics`."""

    def begin(self, engine: Engine) -> None:  # noqa: B027
        """Called on every start, while the engine has the stage's first weights: before a checkpoint is restored."""

    def saving(self) -> Callable[[], None] | None:
        """Called on the first rank when a finished step is to be saved.

        The result is called once the checkpoint is on disk: perhaps on another thread, while later steps run.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Close connections and stop threads."""


class NextToken:
    """Cross-entropy, averaged over all targets of the global batch.

    A target in an unbroken run of n, which is one turn's answer, has the weight n ** -length_discount.
    """

    temperature = 1.0

    def __init__(self, trees: Sequence[Tree], length_discount: float = 0.0):
        self.trees, self._discount = trees, length_discount
        self.total = sum(float(self._weights(sample).sum()) for tree in trees for sample in tree)
        """The weight of all targets. Whoever divides a batch between ranks must sum it over them."""

    def loss(self, samples: Sequence[Sample], scores: Scores) -> dict[str, Tensor]:
        weights = scores.logprobs.new_tensor(np.concatenate([self._weights(sample) for sample in samples]))
        return {"loss": -(weights * scores.logprobs).sum() / (self.total or 1.0)}

    def _weights(self, sample: Sample) -> NDArray[np.float64]:
        edges = np.flatnonzero(np.diff(sample.supervised[1:], prepend=False, append=False))
        lengths = edges[1::2] - edges[::2]
        return np.repeat(lengths.astype(np.float64) ** -self._discount, lengths)


def accumulate(
    engine: Engine, update: Update, previous_load: Tensor | None, balance_weight: float
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Run forward and backward on all micro-batches. Returns this rank's share of the metrics and expert loads."""
    trees = update.trees
    tokens = trees.whole.tokens if isinstance(trees, OwnTrees) else count_tokens(trees)
    figures: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=engine.world.device))
    load = None
    batches = engine.micro_batches(trees)
    for number, samples in enumerate(batches, 1):
        scores = engine.score(samples or IDLE, update.temperature)
        shares = update.loss(samples, scores) if samples else {"loss": 0 * scores.logprobs.sum()}
        loss = shares["loss"]
        for key, share in shares.items():  # every rank of a context group has computed the same share
            figures[key] += share.detach() / engine.parallel.context
        if scores.routing is not None:
            importance, counts = (part * bool(samples) for part in scores.routing)
            load = counts / tokens if load is None else load + counts / tokens
            if previous_load is not None and balance_weight:
                balance = balance_loss(importance, previous_load, tokens)
                figures["balance_loss"] += balance.detach()
                loss = loss + balance_weight * balance
        engine.backward(loss, last=number == len(batches))
    return figures, load


def run_update(
    engine: Engine, update: Update, progress: Progress, rate: float, balance_weight: float
) -> dict[str, float]:
    """Apply the update, record it in `progress`, and return its figures."""
    world = engine.world
    previous = None if progress.expert_load is None else torch.tensor(progress.expert_load, device=world.device)
    shares, load = accumulate(engine, update, previous, balance_weight)
    figures: dict[str, float] = defaultdict(float, grad_norm=engine.step(rate))
    for part in world.gather({key: share.item() for key, share in shares.items()}):
        for key, share in part.items():
            figures[key] += share
    size = update.trees.whole if isinstance(update.trees, OwnTrees) else batch_size(engine, update.trees)
    figures["tokens"], figures["flops"] = size.computed, size.flops
    if not math.isfinite(figures["grad_norm"]):
        progress.skipped += 1
        progress.skipped_in_a_row += 1
        return figures
    progress.updates += 1
    progress.skipped_in_a_row = 0
    if load is not None:
        load = world.sum(load)
        progress.expert_load = load.tolist()
        figures["expert_load_max"] = (load.amax(1) / load.mean(1)).mean().item()
        figures["experts_idle"] = (load == 0).float().mean().item()
    return figures
