"""Batches that no rank holds whole: each context group reads its own trees, one step ahead of training.

All ranks know which records a step takes, and how large they are on disk, so they deal them out alike without talking.
Each then reads and tokenises its own. One gather tells them the global batch's size, by which the loss is divided.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from nextstate.engine.engine import BatchSize, Engine, OwnTrees, Tree, divide
from nextstate.engine.metrics import batch_size
from nextstate.engine.stage import NextToken, Stage, Update
from nextstate.model.forest import shared_size


class _Measured(NamedTuple):
    passes: int
    size: BatchSize


def _measure(engine: Engine, trees: Sequence[Tree]) -> _Measured:
    (batches,) = divide(list(map(shared_size, engine.units(trees))), 1, engine.parallel.micro_batch_tokens)
    return _Measured(len(batches), batch_size(engine, trees))


def _agreed(trees: Sequence[Tree], groups: Sequence[_Measured]) -> OwnTrees:
    own = OwnTrees(trees)
    own.passes = max(group.passes for group in groups)
    own.whole = BatchSize(*map(sum, zip(*(group.size for group in groups), strict=True)))
    return own


def own_trees(engine: Engine, trees: Sequence[Tree]) -> OwnTrees:
    """Declare `trees` this context group's part of a batch. Every rank must call this."""
    return _agreed(trees, engine.world.gather(_measure(engine, trees))[:: engine.parallel.context])


class _Read(NamedTuple):
    update: NextToken
    measured: _Measured
    position: int


class NextTokenStage(Stage):
    def __init__(self, steps: int, length_discount: float):
        self._steps, self._discount = steps, length_discount
        self._thread = ThreadPoolExecutor(1, "reader")
        self._ahead: dict[tuple[int, int], Future[_Read]] = {}

    @abstractmethod
    def read(self, step: int, position: int, engine: Engine) -> tuple[Sequence[Tree], int]:
        """The step's trees at `engine.own_places`, and the position after the global batch.

        This runs on another thread, so it must make no collective.
        """

    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        reading = self._ahead.pop((step, self.position), None) or self._start(step, engine)
        # A damaged record that one rank has read stops them all.
        groups = engine.world.together(lambda: (reading.result().measured, reading.result().update.total))
        measured, totals = zip(*groups[:: engine.parallel.context], strict=True)
        update, _, self.position = reading.result()
        update.trees, update.total = _agreed(update.trees, measured), sum(totals)
        if step < self._steps:
            self._ahead = {(step + 1, self.position): self._start(step + 1, engine)}
        yield update

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._ahead = {}

    def _start(self, step: int, engine: Engine) -> Future[_Read]:
        def read(position: int) -> _Read:
            trees, position = self.read(step, position, engine)
            return _Read(NextToken(trees, self._discount), _measure(engine, trees), position)

        return self._thread.submit(read, self.position)
