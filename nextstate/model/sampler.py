"""Sampling with continuous batching. Prompts are read as a forest, so a group's prompt is read once and forked."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nextstate.model import drafting
from nextstate.model.cache_size import CPU_TOKENS, MAX_PREFILL, MAX_ROWS, CacheCosts, Room, free_bytes, usable
from nextstate.model.completion import Completion, Request, draw, logprobs_of
from nextstate.model.decoding import closing_gaps
from nextstate.model.forest import common_prefix
from nextstate.model.fused import decoding_batch
from nextstate.model.hybrid import HybridModel
from nextstate.model.language_model import LanguageModel
from nextstate.model.prefix_cache import PrefixCache
from nextstate.model.state import State, extend

_PADDED_ROWS, _PADDED_TOKENS = 64, 32_768
_SHARED_PREFIX = 64  # a prefix that two prompts share is cached by itself if it saves this many tokens


class Batcher(ABC):
    """Takes requests at any time, and works on them a forward pass at a time."""

    def __init__(self) -> None:
        self._rows: list[Completion] = []
        self._waiting: deque[Completion] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._waiting)

    def add(self, request: Request, index: int = 0) -> Completion:
        """Queue a request. Its tokens arrive in the result as `tick` is called."""
        self._waiting.append(Completion(index, request))
        return self._waiting[-1]

    def go_on(self, request: Request, begun: Completion) -> Completion:
        """Queue a request that another sampler had begun. It keeps its tokens, and draws the same random numbers."""
        row = self.add(replace(request, prompt=[*request.prompt, *begun.tokens], cue=None) if begun.tokens else request)
        row.tokens, row.logprobs = begun.tokens, begun.logprobs
        return row

    def generate(self, requests: Iterable[Request], anyone: Callable[[bool], bool] = bool) -> Iterator[Completion]:
        """Yield completions as they finish.

        Every pass through a sharded model is a collective. Give it `anyone`, the logical or over all ranks.
        """
        for index, request in enumerate(requests):
            self.add(request, index)
        while anyone(self.busy):
            yield from self.tick()

    def _draw(self, logits: Tensor, stop_tokens: Collection[int]) -> tuple[Tensor, list[Completion]]:
        """Give every row its next token. Return the tokens, and the rows that they finished."""
        drawn = draw(logits, self._rows)
        each = zip(self._rows, drawn.tolist(), logprobs_of(logits, drawn, self._rows), strict=True)
        return drawn, [row for row, token, logprob in each if row.take(token, logprob, stop_tokens)]

    @abstractmethod
    def tick(self) -> list[Completion]:
        """Work for one forward pass, and return the completions that finished. A sharded model never skips it."""


class Sampler(Batcher):
    def __init__(
        self,
        model: HybridModel,
        stop_tokens: Collection[int],
        max_rows: int = MAX_ROWS,
        max_tokens: int | None = None,
        max_prefill: int = MAX_PREFILL,
        cache: PrefixCache | None = None,
        max_bytes: int | None = None,
    ):
        """Requests run together as far as `max_bytes` allows, which by default follows the device's free memory.

        Each is counted at its longest answer, so none can run out of memory later. One that does not fit runs alone.
        `max_tokens` also bounds the prompts held at once, with padding. `max_prefill` bounds the tokens read in one
        pass; a longer prompt takes several.
        """
        super().__init__()
        self.model, self.stop_tokens = model, stop_tokens
        on_cpu = model.device.type == "cpu"
        self.max_rows, self.max_tokens = max_rows, max_tokens or (CPU_TOKENS if on_cpu else math.inf)
        self.max_prefill, self.max_bytes = max_prefill, max_bytes
        self.reserves_answers = not on_cpu
        """Allocate each row's longest answer at once. On a CPU that would touch pages that most rows never use."""
        self._batch, self._cache = decoding_batch(model), cache or PrefixCache(0)
        self._costs = CacheCosts.of(model.config, model.compute_dtype)
        self._budget, self._prefill_tokens = 0, max_prefill
        self._blocked = False  # the first waiting request did not fit, and no row has left since
        self._gathered = not model.sharded
        self._latest: State | None = None  # held for the next turn, even if it is too large for the prefix cache

    def tick(self) -> list[Completion]:
        if not self._gathered:  # free memory is known only once a pass has gathered the weights
            extend(self.model, [None], [[0]])
            self._gathered = True
            return []
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if fitting := self._make_room():
            self._read_ahead() if self._is_long(self._waiting[0]) else self._prefill(self._admit(fitting))
            return []
        drawn, finished = self._draw(self._batch.logits, self.stop_tokens) if self._rows else (torch.empty(0), [])
        tokens = drawn.tolist()
        live = [place for place, row in enumerate(self._rows) if not row.finished]
        if len(live) < len(self._rows):
            self._batch.keep(live := closing_gaps(live))
            self._blocked = False
            self._rows, tokens = [self._rows[place] for place in live], [tokens[place] for place in live]
        if not self._rows:
            if self.model.sharded:
                extend(self.model, [None], [[0]])  # keeps step with the other ranks
        elif drafts := self._drafts():
            finished += self._verify(tokens, drafts)
        else:
            self._batch.step(torch.tensor(tokens, device=drawn.device))
        return finished

    def _drafts(self) -> list[list[int]]:
        """One for each row, cut to a common length, or none."""
        if len(self._rows) > drafting.MOST_ROWS:
            return []
        drafts = [row.draft() for row in self._rows]
        if (length := drafting.common_length(drafts)) > 0:
            room = self._batch.room
            spare = self._budget - self._costs.peak(room, 0) - len(drafts) * self._costs.state
            length = min(length, min(self.max_rows, spare // self._costs.query(room)) // len(drafts) - 1)
        return [draft[:length] for draft in drafts] if length > 0 else []

    def _verify(self, tokens: list[int], drafts: list[list[int]]) -> list[Completion]:
        """Read each row's token and its draft, and keep what it would have drawn. The next tick draws the miss."""
        length = max(map(len, drafts))
        read = [[token, *draft, *[0] * (length - len(draft))] for token, draft in zip(tokens, drafts, strict=True)]
        logits = self._batch.trial(torch.tensor(read, device=self.model.device))
        draws = draw(flat := logits[:, :-1].flatten(0, 1), self._rows)
        logprobs = np.reshape(logprobs_of(flat, draws, self._rows), (len(read), -1)).tolist()
        finished, counts = [], []
        for row, draft, drawn, own in zip(
            self._rows, drafts, draws.view(len(read), -1).tolist(), logprobs, strict=True
        ):
            agreed = draft[: common_prefix(np.array(draft), np.array(drawn))]
            counts.append(1 + len(agreed))
            finished += [row for pair in zip(agreed, own, strict=False) if row.take(*pair, self.stop_tokens)]
        self._batch.accept(counts)
        return finished

    def _is_long(self, row: Completion) -> bool:
        """Whether it takes several passes. A cue is read whole, since the state before it is to be kept."""
        request = self._resumed(row) if len(row.request.prompt) > self._prefill_tokens else row.request
        return len(request.prompt) > max(self._prefill_tokens, request.cue or 0)

    def _resumed(self, row: Completion) -> Request:
        """Move a waiting request on to the longest cached state that its prompt continues."""
        request = row.request
        if request.cue is not None:
            read = request.state.tokens if request.state else np.empty(0, np.int64)
            state, row.shared = self._cache.find(np.append(read, request.prompt[: -max(1, request.cue)]))
            if state and (saved := state.length - len(read)) > 0:
                row.request, row.cached = (
                    replace(request, state=state, prompt=request.prompt[saved:]),
                    row.cached + saved,
                )
        return row.request

    def _prefill(self, rows: list[Completion]) -> None:
        """Read the prompts in one pass, which also gives the states that the cache is to keep."""
        reads = [(row.request.state, row.request.prompt) for row in rows]
        snapshots = {}
        for row in rows:
            request, row.snapshot = row.request, row.request.state
            if request.cue is not None and (lasting := len(request.prompt) - request.cue) > 0:
                if _SHARED_PREFIX <= (shared := row.shared - (request.state.length if request.state else 0)) < lasting:
                    reads.append((request.state, request.prompt[:shared]))  # such as a system prompt
                snapshots[len(reads)] = row
                reads.append((request.state, request.prompt[:lasting]))
        states = extend(self.model, *zip(*reads, strict=True))
        for place in range(len(rows), len(reads)):
            kept = self._cache.add(states[place])
            if place in snapshots:
                snapshots[place].snapshot = self._latest = kept
        self._batch.join(states[: len(rows)])
        self._rows += rows

    def _read_ahead(self) -> None:
        """Read the next piece of the first waiting prompt, for every request that begins with that piece."""
        first = self._waiting[0].request
        size, self._latest = min(self._prefill_tokens, len(first.prompt) - (first.cue or 0)), None
        (state,) = extend(self.model, [first.state], [first.prompt[:size]])
        for row in self._waiting:
            request = row.request
            if (
                request.state is first.state
                and len(request.prompt) > size <= len(request.prompt) - (request.cue or 0)
                and request.prompt[:size] == first.prompt[:size]
            ):
                row.request = replace(request, state=state, prompt=request.prompt[size:])

    def _make_room(self) -> int:
        """Return how many waiting requests fit beside the running ones, and size the cache for all of them.

        Small passes are slow, so prompts wait until half of the batch is free.
        """
        if not self._waiting or self._blocked or 2 * len(self._rows) > self.max_rows:
            return 0
        room = self._batch.used
        if self._rows and 2 * room.prompts * room.longest > self.max_tokens:
            return 0
        self._measure()
        room = room.widened(Room(added=max((_added(row.request) for row in self._rows), default=0)))
        fitting, held, previous = 0, 0, None
        for row in islice(self._waiting, self.max_rows - len(self._rows)):
            request, grown = row.request, room._replace(rows=room.rows + 1)
            if not (previous and _same_prompt(previous, request)):
                grown = grown._replace(prompts=room.prompts + 1)
            length = len(request.prompt) + (request.state.length if request.state else 0)
            grown = grown.widened(Room(added=_added(request), longest=length))
            if room.rows and not self._fits(grown):
                # Memory is full. Laying the cache out anew must then gain a third more rows.
                if 4 * (len(self._rows) + held) >= 3 * room.rows:
                    self._blocked = not held
                    return held
                break
            room, fitting, previous = grown, fitting + 1, request
            held += self._batch.room.holds(room if self.reserves_answers else room._replace(added=0))
        self._blocked = not fitting
        if fitting:
            self._reserve(room)
        return fitting

    def _measure(self) -> None:
        free = free_bytes(self.model.device) + self._costs.cache(self._batch.room)
        self._budget = self.max_bytes or usable(free, self.model.device.type, self._cache.max_bytes - self._cache.bytes)
        self._prefill_tokens = min(self.max_prefill, self._costs.prefill(self._budget))

    def _fits(self, room: Room) -> bool:
        padded = room.prompts == 1 or room.prompts * room.longest <= self.max_tokens
        return padded and self._costs.peak(room, self._prefill_tokens) <= self._budget

    def _reserve(self, needed: Room) -> None:
        """Keep the cache if it is large enough. If not, leave space for later arrivals where memory allows."""
        present, added = self._batch.room, needed.added
        if not self.reserves_answers:
            needed = needed._replace(added=present.added if self._rows else 0)
        if present.holds(needed):
            return
        roomy = needed
        if self._rows or len(self._waiting) > needed.rows:
            twice = (min(self.max_rows, 2 * count) for count in (needed.rows, needed.prompts))
            roomy = Room(next(twice), needed.added, next(twice), needed.longest * 5 // 4)
        sizes = (roomy.widened(present), needed.widened(present))
        self._batch.reserve(next((size for size in sizes if self._fits(size.widened(Room(added=added)))), needed))

    def _admit(self, fitting: int) -> list[Completion]:
        """Take as many of the first `fitting` requests as one pass can read."""
        admitted: list[Completion] = []
        unread = 0
        while len(admitted) < fitting:
            request = self._resumed(self._waiting[0])
            previous = admitted[-1].request if admitted else None
            if not (previous and _same_prompt(previous, request)):
                unread += len(request.prompt)
                if previous is not None and previous.state is request.state:
                    unread -= common_prefix(np.asarray(previous.prompt), np.asarray(request.prompt))
                if admitted and unread > self._prefill_tokens:
                    break
            admitted.append(self._waiting.popleft())
        return admitted


def _same_prompt(one: Request, other: Request) -> bool:
    return (one.state, one.prompt) == (other.state, other.prompt)


def _added(request: Request) -> int:
    """The most tokens that a row can write to the cache: its answer, and a draft that runs past the end."""
    return request.max_new_tokens + drafting.LONGEST


class PaddedSampler(Batcher):
    """For a model of another architecture: one padded batch at a time, with no state kept between requests."""

    def __init__(self, model: LanguageModel, stop_tokens: Collection[int]):
        super().__init__()
        self.model, self.stop_tokens = model, stop_tokens
        self._passes: Any = None
        self._drawn: Tensor | None = None

    def tick(self) -> list[Completion]:
        if not self._rows:
            self._rows = self._admit()
            # With no rows, a pass still keeps step with the other ranks.
            self._passes, self._drawn = self.model.decode([row.request.prompt for row in self._rows] or [[0]]), None  # type: ignore[operator]
        logits, finished = self._passes.send(self._drawn), list[Completion]()
        if self._rows:
            self._drawn, finished = self._draw(logits, self.stop_tokens)
        if all(row.finished for row in self._rows):
            self._rows, self._passes = [], None
        return finished

    def _admit(self) -> list[Completion]:
        """Prompts of like length go together, since all are padded to the longest."""
        self._waiting = waiting = deque(sorted(self._waiting, key=lambda row: len(row.request.prompt)))
        batch: list[Completion] = []
        while waiting and len(batch) < _PADDED_ROWS:
            if batch and (len(batch) + 1) * len(waiting[0].request.prompt) > _PADDED_TOKENS:
                break
            batch.append(waiting.popleft())
        return batch


def sampler_for(
    model: LanguageModel, stop_tokens: Collection[int], cache: PrefixCache | None = None, max_prefill: int = MAX_PREFILL
) -> Batcher:
    if isinstance(model, HybridModel):
        return Sampler(model, stop_tokens, max_prefill=max_prefill, cache=cache)
    return PaddedSampler(model, stop_tokens)
