"""Saving while training goes on.

A rank copies its pieces to host memory, which is all that the loop waits for. A thread then writes them, and meets the
other ranks' threads in a gloo group of their own. Saves finish in the order in which they began.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from nextstate.engine.engine import Engine
from nextstate.engine.saving import Describe, Piece, save_checkpoint
from nextstate.engine.world import Ranks
from nextstate.machine import free_memory
from nextstate.model.checkpoint import Progress
from nextstate.progress import notice

_COPIED_BYTES = 16
"""For each trained parameter: a checkpoint with AdamW's moments, and the best weights of the same step."""


class Saver:
    """Every rank must make the same calls."""

    def __init__(self, engine: Engine, describe: Describe | None, background: tuple[ThreadPoolExecutor, Ranks] | None):
        self._engine, self._describe, self._background = engine, describe, background
        self._pending: Future[None] | None = None
        self._step = 0

    def save(
        self, folder: Path, pieces: Iterable[Piece], progress: Progress, then: Callable[[], None], wait: bool = False
    ) -> None:
        """Save a checkpoint, and run `then` on the first rank once it is complete. `wait` returns only then."""
        engine, progress = self._engine, progress.model_copy(deep=True)
        if wait or progress.step > self._step:  # so that only one step's copies are held
            self.wait()

        def write(pieces: Iterable[Piece], world: Ranks, earlier: Future[None] | None = None) -> None:
            if earlier:
                earlier.result()  # a checkpoint must not appear without the best weights that it names
            save_checkpoint(folder, pieces, engine.source, engine.shapes, progress, world, self._describe)
            world.once(then)

        if wait or not self._background:
            return write(pieces, engine.world)
        thread, world = self._background
        copies = [(name, start, tensor.to("cpu", copy=True)) for name, start, tensor in pieces]
        self._pending, self._step = thread.submit(write, copies, world, self._pending), progress.step

    def wait(self) -> None:
        """Wait for the saves that are under way. One that failed raises here, on every rank."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def check(self) -> None:
        """Raise if a save has failed. It does not wait for one that is under way."""
        if self._pending and not self._engine.world.anyone(not self._pending.done()):
            self.wait()


@contextmanager
def open_saver(engine: Engine, describe: Describe | None) -> Iterator[Saver]:
    """However the block ends, the saves that it began are finished."""
    if not (engine.parallel.background_saves and _has_room(engine)):
        yield Saver(engine, describe, None)
        return
    with engine.world.on_host() as world, ThreadPoolExecutor(1, "saver") as thread:
        yield (saver := Saver(engine, describe, (thread, world)))
        saver.wait()


def _has_room(engine: Engine) -> bool:
    """Whether the copies of a node's ranks would take at most half of its free memory."""
    trained = sum(
        math.prod(engine.shapes[name]) for name, each in engine.model.named_parameters() if each.requires_grad
    )
    holders = engine.parallel.shard or engine.world.size
    needed = _COPIED_BYTES * trained * min(holders, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) / holders
    short = engine.world.anyone(2 * needed > free_memory())
    if short and engine.world.first:
        notice(f"Training waits for each checkpoint, as a node cannot spare {needed / 2**30:.1f} GiB for a copy")
    return not short
