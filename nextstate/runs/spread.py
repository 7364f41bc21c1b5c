"""Evaluation on all ranks. The first runs the report as one process would, and the others answer its queries.

Each rank loads the whole model, and answers whole trajectories on a thread. The first rank collects what is ready about
once a second, so no rank waits for another, and a stopped run keeps its answers in the journal.
"""

import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Literal

import torch

from nextstate.engine.engine import divide
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.inference.world_model import Answer, Query, WorldModel

Load = Callable[[Path], WorldModel]
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class _Share:
    folder: Path
    queries: dict[int, Query]
    temperature: float
    max_new_tokens: int | None


_Order = _Share | Literal["poll", "stop"]
_Reply = tuple[list[tuple[int, Answer] | Exception], bool]
"""A rank's new answers, and whether it has finished its share."""


class _Answerer:
    def __init__(self, load: Load, device: torch.device):
        self._load, self._device, self._done = load, device, True
        self._ready = SimpleQueue[tuple[int, Answer] | Exception | None]()
        self.stopped = Event()

    def obey(self, order: _Order) -> _Reply:
        if isinstance(order, _Share) and order.queries:
            self._done = False
            Thread(target=self._answer, args=(order,), daemon=True).start()
        found, deadline = [], time.monotonic() + _POLL_SECONDS
        with suppress(Empty):
            while not self._done:
                if (item := self._ready.get(timeout=max(0, deadline - time.monotonic()))) is None:
                    self._done = True
                else:
                    found.append(item)
        return found, self._done

    def _answer(self, share: _Share) -> None:
        places, queries = list(share.queries), list(share.queries.values())
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # each thread has its own
            with closing(self._load(share.folder)) as model:
                for index, answer in model.predict(queries, share.temperature, share.max_new_tokens):
                    self._ready.put((places[index], answer.stored()))
                    if self.stopped.is_set():
                        break
        except (UserError, OSError) as error:
            self._ready.put(error)
        except Exception:  # not every error can be pickled
            self._ready.put(RuntimeError(traceback.format_exc()))
        self._ready.put(None)


class _SpreadModel(WorldModel):
    def __init__(self, folder: Path, own: _Answerer, hosts: Ranks):
        self.name, self._folder, self._own, self._hosts = str(folder), folder, own, hosts

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        hosts, by_trajectory = self._hosts, defaultdict[int, list[int]](list)
        for index, query in enumerate(queries):
            by_trajectory[id(query.trajectory)].append(index)
        groups = list(by_trajectory.values())
        orders: list[_Order] = [
            _Share(
                self._folder, {at: queries[at] for group in own for at in groups[group]}, temperature, max_new_tokens
            )
            for (own,) in divide(list(map(len, groups)), hosts.size, len(queries) + 1)
        ]
        while True:
            replies = hosts.collect(self._own.obey(hosts.scatter(orders)))
            for item in (item for found, _ in replies for item in found):
                if isinstance(item, Exception):
                    raise item
                yield item
            if all(done for _, done in replies):
                return
            orders = ["poll"] * hosts.size


def with_all_ranks(world: Ranks, load: Load, work: Callable[[Load], object]) -> None:
    """Run `work` on the first rank, with a `load` whose models answer on every rank. Every rank must call this."""
    if world.size == 1:
        work(load)
        return
    own = _Answerer(load, world.device)

    def lead_or_follow() -> None:
        try:
            if hosts.first:
                work(lambda folder: _SpreadModel(folder, own, hosts))
            else:
                while (order := hosts.scatter(list[_Order]())) != "stop":
                    hosts.collect(own.obey(order))
        finally:
            own.stopped.set()
            if hosts.first:
                hosts.scatter(["stop"] * hosts.size)

    with world.on_host() as hosts:
        hosts.together(lead_or_follow)
